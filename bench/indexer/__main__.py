"""`python -m bench.indexer` times our indexer beside DeepGEMM followed by the fastest top-k."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from bench.case_options import add_case_options
from bench.indexer.cases import TOP_K, all_cases
from bench.indexer.measure import measure_case
from bench.indexer.own_figures import own_figures
from bench.indexer.peers import SELECTORS
from dsa_runtime import Indexer, RuntimeConfig, TopKRuntime

_COLUMNS = ("ours", "ours from bf16", "our scores", "DeepGEMM scores")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--top-k",
        nargs="+",
        choices=SELECTORS,
        default=list(SELECTORS),
        help="the top-k kernels to try after DeepGEMM (default: all)",
    )
    parser.add_argument(
        "--memory-budget",
        type=int,
        default=512_000_000,
        metavar="BYTES",
        help="the limit on our scratch memory (default: %(default)s)",
    )
    add_case_options(parser, (case.group for case in all_cases()))
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    with TopKRuntime(RuntimeConfig(device="cuda")) as runtime:
        indexer = Indexer(runtime, TOP_K, memory_budget=arguments.memory_budget)
        print(f"{torch.cuda.get_device_name()}, microseconds\n")
        print(f"| shape | ratio | DeepGEMM and top-k | {' | '.join(_COLUMNS)} |")
        print("|---" * (3 + len(_COLUMNS)) + "|")
        results = []
        for case in all_cases(arguments.seed):
            if case.group in arguments.groups:
                results.append(measure_case(indexer, case, arguments.top_k))
                print(_row(results[-1]), flush=True)
        _summarise(results)
        figures = own_figures(indexer)
        print("", *(f"{name}: {value:,}" for name, value in figures.items()), sep="\n")
    if arguments.json:
        report = {"gpu": torch.cuda.get_device_name(), "cases": results, "own": figures}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0 if all(result["exact"] for result in results) else 1


def _ratio(result: dict[str, Any]) -> float:
    return float(min(result["peers"].values()) / result["ours"])


def _row(result: dict[str, Any]) -> str:
    peer = min(result["peers"], key=result["peers"].get)
    cells = [result["case"], f"{_ratio(result):.2f}", f"{result['peers'][peer]} ({peer})"]
    cells += [str(result[column]) for column in _COLUMNS]
    return f"| {' | '.join(cells)} |" + ("" if result["exact"] else " WRONG INDICES")


def _summarise(results: list[dict[str, Any]]) -> None:
    print()
    for group in dict.fromkeys(result["group"] for result in results):
        ratios = [_ratio(result) for result in results if result["group"] == group]
        mean = statistics.geometric_mean(ratios)
        print(f"{group} batches: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    difference = max(result["difference"] for result in results)
    print(f"scores differ from DeepGEMM's by at most {difference:.1e} of the largest")


if __name__ == "__main__":
    sys.exit(main())
