"""Inputs that broke other implementations, on both devices."""

import pytest
import torch

from bench.distributions import DISTRIBUTIONS
from dsa_runtime import select_topk
from tests.selection_checks import assert_matches, ints, noise, seeded

K, LONG = 2048, 131072
NAN, INF = float("nan"), float("inf")
tie_breaks = pytest.mark.parametrize("tie_break", ["small", "large"])


def test_more_ties_than_any_buffer_holds(device):
    scores = noise(1, LONG)
    tied = torch.randperm(LONG, generator=seeded(1))[:8192].sort().values
    scores[0, tied] = 9.0
    assert assert_matches(device, scores, None, K)[0].tolist() == tied[:K].tolist()
    large = assert_matches(device, scores, None, K, tie_break="large")
    assert large[0].tolist() == tied[-K:].tolist()


def test_plateau_of_signed_zeros(device):
    scores = noise(1, LONG) * 0
    positive = torch.randperm(LONG, generator=seeded(2))[:500]
    scores[0, positive] = 1 + noise(1, 500).abs()
    zeros = (scores[0] == 0).nonzero().flatten()
    expected = torch.cat([positive, zeros[:1548]]).sort().values
    assert assert_matches(device, scores, None, K)[0].tolist() == expected.tolist()


def test_many_values_in_one_coarse_bin(device):
    scores = -noise(2, LONG).abs()
    crowd = torch.randperm(LONG, generator=seeded(3))[:20000]
    scores[:, crowd] = 1 + 0.245 * torch.rand(2, 20000, generator=seeded(4))
    assert_matches(device, scores, None, K)


@tie_breaks
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(device, name, tie_break):
    scores = DISTRIBUTIONS[name](noise(3, LONG))
    assert_matches(device, scores, ints(LONG, 30001, 8000), K, tie_break=tie_break)


def test_monotonic_rows(device):
    rising = torch.arange(LONG, dtype=torch.float32)
    result = assert_matches(device, torch.stack([rising, rising.flip(0)]), None, K)
    assert result.tolist() == [list(range(LONG - K, LONG)), list(range(K))]


@pytest.mark.parametrize("period", [4, 64, 256, 512])
def test_periodic_rows(device, period):
    scores = noise(2, LONG)
    scores[0, ::period] += 20
    scores[1, ::period] -= 20
    assert_matches(device, scores, None, K)


@pytest.mark.parametrize("cols", [5000, LONG])
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_row_of_one_special_value_between_ordinary_rows(device, cols, value):
    scores = noise(3, cols)
    scores[1] = value
    assert assert_matches(device, scores, None, K)[1].tolist() == list(range(K))


@tie_breaks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_ends_of_the_format(device, dtype, tie_break):
    limits = torch.finfo(dtype)
    denormal = limits.smallest_normal * limits.eps
    magnitudes = [0, denormal, 2 * denormal, limits.smallest_normal, 1, 65504, 7e4, limits.max, INF]
    values = torch.tensor([*magnitudes, NAN], dtype=torch.float64).to(dtype)
    bits = values.view(torch.int32 if dtype == torch.float32 else torch.int16)
    other_nan = bits[-1:] + 1
    values = torch.cat([bits, bits | torch.iinfo(bits.dtype).min, other_nan]).view(dtype)
    scores = values[torch.randint(len(values), (1, 6300), generator=seeded(5))]
    for k in range(150, 6300, 300):  # the threshold visits every value
        assert_matches(device, scores, None, k, tie_break=tie_break)


@pytest.mark.parametrize("cols", [6001, 40001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unaligned_windows_ignore_what_lies_outside(device, cols, dtype):
    scores = noise(8, cols + 2).to(dtype)[:, 1:-1]
    starts, lengths = ints(0, 1, 2, 3, 4, 5, 515, 7), ints(*range(cols - 530, cols - 522))
    clean = assert_matches(device, scores, lengths, K, row_starts=starts)
    for row in range(8):
        scores[row, : starts[row]] = NAN if row % 2 else INF
        scores[row, starts[row] + lengths[row] :] = INF if row % 2 else NAN
    assert torch.equal(assert_matches(device, scores, lengths, K, row_starts=starts), clean)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lengths_at_the_edges(device, dtype):
    lengths = ints(0, -1, 1, K - 1, K, K + 1).to(dtype)
    result = assert_matches(device, noise(6, 4096), lengths, K)
    assert (result >= 0).sum(1).tolist() == [0, 0, 1, K - 1, K, K]


@pytest.mark.parametrize("k", [1, 100, 2051, 4096, 8192])
def test_any_k(device, k):
    assert_matches(device, noise(3, 70000), ints(70000, 9000, 5000), k)


def test_no_rows_and_no_columns(device):
    assert select_topk(torch.empty(0, 4096, device=device), None, K).shape == (0, K)
    assert select_topk(torch.empty(2, 0, device=device), None, 3).tolist() == [[-1] * 3] * 2


@pytest.mark.parametrize("page_size", [1, 16, 48, 64, 256])
def test_page_sizes(device, page_size):
    table = torch.randperm(18000, generator=seeded(6), dtype=torch.int32).view(2, 9000)
    options = {"page_table": table, "page_size": page_size, "table_rows": ints(1, 0, 1)}
    assert_matches(device, noise(3, 9000), ints(9000, 100, 4000), K, **options)


@pytest.mark.parametrize(("first", "last"), [(16, 1024), (0, 5), (1024, 1024), (2047, 0)])
def test_forced_tokens(device, first, last):
    lengths = ints(40000, 3000, K + 1, 1030, 0)
    result = assert_matches(device, noise(5, 40000), lengths, K, keep_first=first, keep_last=last)
    assert result[0, :first].tolist() == list(range(first))
    assert result[0, K - last :].tolist() == list(range(40000 - last, 40000))
