"""What the commands share for reading flags and printing results."""

import argparse
import re
from collections.abc import Sequence


def token_count(text: str) -> int:
    """An argparse type for a count as people write it: 131072, 131,072, 128K or 1M."""
    if not (found := re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d+) ?([km]?)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"expected a number such as 131072 or 128K, got {text!r}")
    return int(found[1].replace(",", "")) << {"": 0, "k": 10, "m": 20}[found[2]]


def format_table(rows: Sequence[Sequence[str]], numbers_last: bool = False) -> str:
    """Align the columns to the left, or with `numbers_last`, the last column to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([*map(str.ljust, row, widths), last.rjust(widths[-1] * numbers_last)]).rstrip()
        for *row, last in rows
    )
