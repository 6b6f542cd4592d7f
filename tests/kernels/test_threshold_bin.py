"""Rows in which a chosen number of scores share the histogram's bin with the k-th best."""

import itertools

import pytest
import torch

from dsa_runtime.reference import reference_topk
from tests.kernels.paths import DIRECT_RADIX, DIRECT_RANKED, FILTERED_RANKED, select_copies

pytestmark = pytest.mark.gpu
K, MOST_EQUAL, MOST_LISTED = 1024, 384, 2048


def crowded_row(width, inside, need, distinct, sign, generator):
    """`inside` scores have `distinct` values in the bin of 65 or -65, and `need` of them win."""
    row = torch.randn(width, generator=generator) - 200
    places = torch.randperm(width, generator=generator)
    values = torch.randint(distinct, (inside,), generator=generator) / distinct
    row[places[:inside]] = sign * (65 + values)
    row[places[inside : inside + K - need]] = 300
    return row


@pytest.mark.parametrize("tie_break", ["small", "large"])
@pytest.mark.parametrize(
    ("copies", "width", "portable"),
    [
        *((copies, 8000, False) for copies in (1, 50, 90)),
        *((copies, 16_000, False) for copies in (1, 90)),
        *((copies, 32_000, False) for copies in (1, 50)),
        *((copies, 160_000, False) for copies in (1, 2, 8, 20, 70)),
        (1, 8000, True),
        (1, 40_000, True),
    ],
)
def test_a_crowded_bin_is_exact_and_is_ranked_if_it_fits(copies, width, portable, tie_break):
    generator = torch.manual_seed(width + copies)
    sizes = 96, 97, MOST_EQUAL, MOST_EQUAL + 1, 1001, MOST_LISTED, MOST_LISTED + 1
    for inside, distinct in itertools.product(sizes, (1, 3, 2**16)):
        kinds = zip((1, inside // 2, inside // 3, min(inside, K)), (1, 1, -1, -1), strict=True)
        rows = [crowded_row(width, inside, n, distinct, sign, generator) for n, sign in kinds]
        scores, lengths = torch.stack(rows), torch.full((4,), width, dtype=torch.int32)
        out, paths = select_copies(scores, lengths, K, copies, tie_break, portable)
        expected = reference_topk(scores, lengths, K, tie_break=tie_break)
        assert torch.equal(out, expected.repeat(copies, 1)), (inside, distinct)
        if inside <= MOST_EQUAL:
            assert set(paths) <= {DIRECT_RANKED, FILTERED_RANKED}, (inside, distinct)
        elif inside <= MOST_LISTED and distinct > 3:
            assert DIRECT_RADIX not in paths, inside
