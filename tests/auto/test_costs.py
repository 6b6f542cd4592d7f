"""The choices that follow from an H200's kernels and a modelled link."""

import pytest

from dsa_runtime.auto.costs import CostModel, Costs, Load
from dsa_runtime.indexer.division.modes import ShardedByRows
from dsa_runtime.sync.gathered_rows import Sharded
from dsa_runtime.sync.modes import Replicated

K = 1024
NVLINK = Costs(8, 2.6e-7, 1.3e-5, 1.3e-6, 4, 4, 4e-6, 9, 1 / 300e3)
SOCKETS = NVLINK._replace(latency=90, send_byte=1 / 3e3)


def model(costs):
    return CostModel(costs, ranks=8, rank=3, position_bound=256 * K)


def decode(rows, length):
    return Load(rows, 2048, length, rows)


@pytest.mark.parametrize(
    ("load", "fast", "slow"),
    [
        (decode(0, 0), Replicated, Replicated),
        (decode(1, 60 * K), Replicated, Replicated),
        (decode(32, 3 * K), Replicated, Replicated),
        (decode(128, 30 * K), Sharded, Replicated),
        (Load(128, 2048, 3 * K, sequences=1), Replicated, Replicated),
        (Load(8192, 2048, 0, sequences=8), Replicated, Replicated),
        (Load(8192, 2048, 16 * K, sequences=1), Sharded, Replicated),
        (Load(8192, 2048, 200 * K, sequences=1), Sharded, Sharded),
        (Load(4096, 2048, 8 * K, heads=0), Replicated, Replicated),
        (Load(4096, 2048, 128 * K, heads=0), Sharded, Replicated),
    ],
)
def test_known_lengths_get_the_cheaper_mode(load, fast, slow):
    assert model(NVLINK).for_known_lengths(load) == fast(8, 3)
    assert model(SOCKETS).for_known_lengths(load) == slow(8, 3)


def test_a_call_that_the_host_bounds_is_not_divided():
    eager = model(NVLINK._replace(host=35, divided_host=130))
    assert model(NVLINK).for_known_lengths(decode(64, 32 * K)).communicates
    assert not eager.for_known_lengths(decode(64, 32 * K)).communicates
    assert eager.for_known_lengths(decode(64, 128 * K)).communicates


@pytest.mark.parametrize(
    ("rows", "cache", "kind"),
    [
        (16, 4096 * K, Sharded),
        (128, 4096 * K, ShardedByRows),
        (128, 900 * K, Replicated),  # too little to gain
        (1, 160 * K, Replicated),
        (512, 4096 * K, Replicated),  # too much to lose
        (8192, 1 << 30, Replicated),
    ],
)
def test_a_graph_divides_only_if_little_can_be_lost(rows, cache, kind):
    assert type(model(NVLINK).for_graph(decode(rows, cache / rows))) is kind
    assert type(model(SOCKETS).for_graph(decode(rows, cache / rows))) is Replicated


def test_the_description_says_from_where_on_the_group_divides():
    fast, slow = (model(each).describe(2048, 128 * K, captures=True) for each in (NVLINK, SOCKETS))
    assert "a collective takes 9.0 us and 3.3 us a MB" in fast
    first = int(fast.split("64 decode rows from ")[1].split()[0].replace(",", ""))
    assert model(NVLINK).for_known_lengths(decode(64, first)).communicates
    assert not model(NVLINK).for_known_lengths(decode(64, first - 1)).communicates
    assert "64 decode rows never (the link is too slow)" in slow
    assert slow.endswith("in a CUDA graph nothing")
