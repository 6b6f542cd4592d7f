"""A wrong argument is refused by name and value, and `out` is left as it was."""

import re

import pytest
import torch

from dsa_runtime import DSAError, select_topk
from dsa_runtime.reference import reference_topk
from tests.selection_checks import ints, noise

TABLE = torch.zeros(2, 2, dtype=torch.int32)
REFUSALS = [
    ({"scores": [[1.0]]}, "scores must be a tensor, got list"),
    ({"scores": torch.zeros(100)}, "scores must have shape [rows, cols], got [100]"),
    ({"scores": torch.zeros(2, 100).double()}, "got torch.float64"),
    ({"scores": torch.zeros(100, 2).T}, "got strides (1, 2)"),
    ({"scores": torch.zeros(2, 100, device="meta")}, "got meta"),
    ({"scores": torch.zeros(1, 1).expand(2, 2**24 + 1)}, "at most 16777216 columns, got 16777217"),
    ({"k": 0}, "k must be from 1 to 8192, got 0"),
    ({"k": 8193}, "k must be from 1 to 8192, got 8193"),
    ({"k": 8.0}, "k must be an int, got 8.0"),
    ({"k": True}, "k must be an int, got True"),
    ({"lengths": [1, 2]}, "lengths must be a tensor, got list"),
    ({"lengths": torch.ones(2)}, "lengths must be int32 or int64, got torch.float32"),
    ({"lengths": ints(1, 2, 3)}, "lengths must have shape [2], one entry a row, got [3]"),
    ({"lengths": ints(1, 2).to("meta")}, "lengths is on meta"),
    ({"lengths": ints(5, 101)}, "lengths[1] = 101"),
    ({"lengths": torch.tensor([2**63 - 1, 1]), "row_starts": ints(1, 1)}, "lengths[0] = 92233"),
    ({"lengths": ints(5, 60), "row_starts": ints(0, 50)}, "lengths[1] = 60 from column 50"),
    ({"row_starts": ints(0, -1)}, "row_starts[1] = -1"),
    ({"row_starts": ints(101, 0)}, "row_starts[0] = 101"),
    ({"tie_break": "first"}, "tie_break must be 'small', 'large' or None, got 'first'"),
    ({"backend": "nativ"}, "'nativ'"),
    ({"keep_first": -1}, "keep_first must be from 0"),
    ({"keep_first": 5, "keep_last": 4}, "keep_first=5 and keep_last=4 count within k, but k=8"),
    ({"out": torch.zeros(2, 8).long()}, "out must be int32, got torch.int64"),
    ({"out": torch.zeros(2, 9).int()}, "out must have shape [2, 8], got [2, 9]"),
    ({"out": torch.zeros(1, 8).int().expand(2, 8)}, "out has strides (0, 1)"),
    ({"page_table": TABLE, "offsets": ints(0, 0)}, "exclude each other"),
    ({"page_table": TABLE[0]}, "page_table must have shape [tables, pages], got [2]"),
    ({"page_table": TABLE[:1]}, "page_table has shape [1, 2], too few rows"),
    ({"page_table": TABLE, "page_size": 0}, "page_size must be from 1"),
    ({"page_table": TABLE, "page_size": 16}, "runs past page_table's 2 pages of page_size=16"),
    ({"page_table": TABLE, "table_rows": ints(0, 2)}, "table_rows[1] = 2"),
    ({"page_table": TABLE - 1}, "page_table[0, 0] = -1"),
    ({"page_table": TABLE + 2**25}, "page_table[0, 0] = 33554432"),
    ({"table_rows": ints(0, 0)}, "page_table is None"),
    ({"offsets": ints(0, -3)}, "offsets[1] = -3"),
    ({"offsets": ints(2**31 - 50, 0)}, "offsets[0] = 2147483598"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
def test_refused(change, message):
    out = torch.full((2, 8), -7, dtype=torch.int32)
    with pytest.raises(DSAError, match=re.escape(message)):
        select_topk(**{"scores": noise(2, 100), "lengths": None, "k": 8, "out": out, **change})
    assert (out == -7).all()


def test_empty_rows_and_unused_pages_may_hold_anything():
    scores, lengths = noise(2, 100), ints(0, 60)
    options = {
        "row_starts": ints(-9, 0),
        "page_table": ints(3, -1).view(1, 2),
        "table_rows": ints(77, 0),
    }
    assert torch.equal(
        select_topk(scores, lengths, 8, **options), reference_topk(scores, lengths, 8, **options)
    )


def test_the_reference_on_a_worked_example():
    scores = torch.tensor([[9.0, 1, float("nan"), 5, 5, -0.0, 0.0, 5, float("-inf")]])

    def best(k, **options):
        return reference_topk(scores, None, k, ints(1), **options)[0].tolist()

    assert best(3) == [1, 2, 3]
    assert best(3, tie_break="large") == [1, 3, 6]
    assert best(6) == [0, 1, 2, 3, 4, 6]
    assert best(9) == [0, 1, 2, 3, 4, 5, 6, 7, -1]
    assert best(3, keep_first=1, keep_last=1) == [0, 1, 7]
    assert best(3, page_table=ints(7, 2, 0, 0).view(1, 4), page_size=2) == [15, 4, 5]
    assert best(3, offsets=ints(100)) == [101, 102, 103]
