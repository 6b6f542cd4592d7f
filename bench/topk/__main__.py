"""`python -m bench.topk` times our top-k kernel (`native`) beside other libraries' kernels."""

import argparse
import json
import sys
from pathlib import Path

import torch

from bench.case_options import add_case_options
from bench.topk.cases import all_cases
from bench.topk.contenders import CONTENDERS, OURS
from bench.topk.host_cost import measure_host_cost
from bench.topk.measure import measure_case, time_again
from bench.topk.report import CHARTS, draw_chart, markdown


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.topk", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench-results"),
        help="the folder for topk.json, topk.md and the charts",
    )
    add_case_options(parser, (case.group for case in all_cases()))
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=list(CONTENDERS),
        default=list(CONTENDERS),
        help="the kernels to time beside ours (default: all that are installed)",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")

    names = list(dict.fromkeys([OURS, *options.peers]))
    measured = {}
    for case in all_cases(options.seed):
        if case.group in options.groups:  # a peer may take a minute to compile for a new case
            print(f"{case.group}: {case.name}", file=sys.stderr, flush=True)
            measured[case] = measure_case(case, names)
    host = measure_host_cost()
    for case, results in measured.items():
        time_again(case, results)
    cases = [{"group": c.group, "name": c.name, "results": r} for c, r in measured.items()]
    device = torch.cuda.get_device_name()
    run = {"version": 1, "device": device, "torch": torch.__version__, "cases": cases}
    run["host"] = host

    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "topk.json").write_text(json.dumps(run, indent=1), encoding="utf-8")
    (options.output / "topk.md").write_text(tables := markdown(run), encoding="utf-8")
    for name, shown in CHARTS.items():
        if set(shown) & set(options.groups):
            draw_chart(run, shown, options.output / name)
    print(tables)
    ours = [results[OURS] for results in measured.values()]
    return 0 if all(result.get("contract") and result["repeats"] for result in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
