"""The command-line options with which the top-k and indexer benchmarks choose their cases."""

import argparse
from collections.abc import Iterable


def add_case_options(parser: argparse.ArgumentParser, case_groups: Iterable[str]) -> None:
    """Add `--groups` and `--seed`. `case_groups` has each case's group, in the cases' order."""
    groups = list(dict.fromkeys(case_groups))
    parser.add_argument(
        "--groups",
        nargs="+",
        choices=groups,
        default=groups,
        help="the sets of cases to time (default: all)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="draws the traffic batches' lengths (default: 0)"
    )
