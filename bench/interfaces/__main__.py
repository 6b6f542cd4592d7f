"""`python -m bench.interfaces [SECTION ...]` times eager calls on a small and a large batch."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import torch

from bench.collectives.table import Row, print_table
from bench.interfaces import library, models, processes
from bench.interfaces.case import LARGE, SMALL, Case, Setting, burst_seconds, microseconds
from dsa_runtime import TopKRuntime

Section = Callable[[Setting], Iterator[Case]]
SECTIONS: dict[str, Section] = {
    section.__name__: section
    for section in (
        *(library.from_scores, library.indexer, library.compiled),
        *(models.cache, models.front_ends, models.compiled_front_end, models.in_transformers),
        *(processes.client, processes.commands),
    )
}


def warm_cases(section: Section, stack: ExitStack) -> list[tuple[str, Case]]:
    """A section's cases, each with the name of its size. Every call has run once."""
    runtime, cases = stack.enter_context(TopKRuntime()), []
    for size, batch in (("small", SMALL), ("large", LARGE)):
        for case in section(Setting(runtime, batch, stack)):
            burst_seconds(case.call), burst_seconds(case.reference)
            cases.append((size, case))
    return cases


def timed(cases: Iterable[tuple[str, Case]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for size, case in cases:
        row = rows.setdefault(case.name, {"call": case.name, "beside": case.beside})
        row[size] = "{:,.0f}; {:,.0f}".format(*microseconds(case))
    return list(rows.values())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
    elif names != ["commands"]:
        parser.error("every section but commands needs a CUDA device")
    print("Each cell has the call's microseconds, and then those of its floor or peer.")
    for name in names:
        with ExitStack() as stack:
            print_table(name, timed(warm_cases(SECTIONS[name], stack)))


if __name__ == "__main__":
    main()
