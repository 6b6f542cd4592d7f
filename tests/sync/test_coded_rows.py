"""Large selections travel in the Elias-Fano code, and arrive with the bytes of one process."""

import random
from functools import partial

import pytest
import torch

from bench.collectives.lone_rank import deliver, lone_ranks
from dsa_runtime import Indexer, RuntimeConfig, TopKRuntime, select_topk
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.kernels.elias_fano.launcher import RowCode, launch_decoding
from dsa_runtime.sync import elias_fano
from dsa_runtime.topk.request import UNMAPPED
from tests.indexer.tied_batches import TiedBatch
from tests.ranks import run_ranks
from tests.sync.inputs import assert_noticed, batch, page_table

ROWS, K = 257, 2048
SYNCS = "broadcast", "sharded"


def ascending_rows(dice, k, bound):
    """Rows that are spread out, bunched at either end, short and empty."""
    most = min(k, bound)
    rows = [range(most), range(bound - most, bound), [], [0], [bound - 1]]
    rows += [sorted(dice.sample(range(bound), count)) for count in (most, dice.randint(0, most))]
    return torch.tensor([[*row] + [-1] * (k - len(row)) for row in rows], dtype=torch.int32)


def encoded(code, positions):
    coded = positions.new_zeros(len(positions), code.row_words)
    elias_fano.encode(code, positions, coded, KernelConfig())
    return coded


def decoded(code, coded):
    out = coded.new_empty(len(coded), code.k)
    if coded.is_cuda:
        launch_decoding(code, out, UNMAPPED, KernelConfig(), coded, None, None)
    else:
        elias_fano.decode_on_cpu(code, coded, out)
    return out


@pytest.mark.parametrize("k", [1, 7, 250, 512, 2048, 2051, 8191, 8192])
def test_every_width_of_the_code_is_lossless_and_the_same_on_each_device(device, k):
    dice = random.Random(k)
    for low_bits in range(1, 16) if device == "cpu" or k == K else dice.sample(range(1, 16), 3):
        code = RowCode(k, low_bits)
        positions = ascending_rows(dice, k, min(k << low_bits, MAX_COLUMNS))
        coded = encoded(code, positions.to(device))
        assert torch.equal(coded.cpu(), encoded(code, positions))
        assert torch.equal(decoded(code, coded).cpu(), positions)


def test_a_spare_row_of_anything_leaves_its_neighbours_alone(device):
    code, positions = RowCode(K, 7), ascending_rows(random.Random(0), K, K << 7)
    positions[1] = torch.randint(-(2**31), 2**31, (K,), generator=torch.Generator().manual_seed(0))
    positions[3] = (K << 7) - 1
    kept = [0, 2, 4, 5, 6]
    assert torch.equal(
        decoded(code, encoded(code, positions.to(device))).cpu()[kept], positions[kept]
    )


def sent_words(runtimes, calls):
    deliver(runtimes, calls)
    return runtimes[0].group.sent.numel() * (len(runtimes) if runtimes[1].needs_scores else 1)


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize(("max_length", "share"), [(None, 1 / 2), (256 * 1024, 1 / 3)])
def test_ranks_send_less_and_map_with_their_own_tables(device, sync, max_length, share):
    scores, lengths = batch(0, ROWS, 2600, device)
    runtimes = lone_ranks(3, RuntimeConfig(device=device, max_length=max_length), sync)
    wide = torch.zeros(ROWS, 2 * K, dtype=torch.int32, device=device)
    options = [{}, {"page_table": page_table(1, ROWS, 2600, device=device)}, {"offsets": lengths}]
    calls = [
        partial(runtime.select, scores, lengths, K, out=wide[:, ::2], keep_last=3, **each)
        for runtime, each in zip(runtimes, options, strict=True)
    ]
    assert sent_words(runtimes, calls) < share * ROWS * K
    for call, each in zip(calls, options, strict=True):
        assert torch.equal(call(), select_topk(scores, lengths, K, keep_last=3, **each))
    assert not wide[:, 1::2].any()


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("audit", [False, True])
def test_an_indexer_sends_less_and_writes_its_own_slots(device, sync, audit):
    tied, k = TiedBatch(0, [(1300, 300), (1100, 230)], device), 1024
    runtimes = lone_ranks(2, RuntimeConfig(device=device, audit=audit, max_length=4096), sync)
    alone = Indexer(TopKRuntime(RuntimeConfig(device=device)), k)
    calls = [
        partial(Indexer(runtime, k).select, *tied.on_rank(rank), slots=True)
        for rank, runtime in enumerate(runtimes)
    ]
    assert sent_words(runtimes, calls) < 530 * k / 3
    for rank, call in enumerate(calls):
        assert torch.equal(call(), alone.select(*tied.on_rank(rank), slots=True))


@pytest.mark.parametrize(
    ("settings", "options", "rows"),
    [
        ({}, {}, 255),
        ({}, {"backend": "torch"}, ROWS),
        ({"prefill_backend": "torch"}, {}, ROWS),
        ({"shared_page_table": True}, {}, ROWS),
    ],
)
def test_small_calls_and_rows_that_may_not_ascend_are_sent_as_they_are(settings, options, rows):
    runtimes = lone_ranks(2, RuntimeConfig(device="cpu", **settings), "broadcast")
    calls = [partial(each.select, *batch(0, rows, 9), K, **options) for each in runtimes]
    assert sent_words(runtimes, calls) == rows * K


def test_ranks_whose_lengths_differ_notice(device):
    scores, lengths = batch(0, ROWS, 99, device)
    runtimes = lone_ranks(2, RuntimeConfig(device=device))
    out = torch.zeros(ROWS, K, dtype=torch.int32, device=device)
    calls = [
        partial(runtime.select, scores, lengths - rank, K, out=out)
        for rank, runtime in enumerate(runtimes)
    ]
    assert_noticed(runtimes, calls, out)


def test_a_call_wider_than_max_length_is_refused(device):
    runtime, (scores, lengths) = (
        TopKRuntime(RuntimeConfig(device=device, max_length=99)),
        batch(0, 2, 100, device),
    )
    select_topk(scores, lengths, 8)
    with pytest.raises(ArgumentError, match=r"scores can hold 100 keys.*max_length is 99"):
        runtime.select(scores, lengths, 8)
    with pytest.raises(ArgumentError, match=r"windows can hold .*max_length is 99"):
        Indexer(runtime, 8).select(*TiedBatch(0, [(300, 2)], device).on_rank(0))


def _one_rank_fails(rank):
    scores, lengths = batch(0, ROWS, 2100)
    expected = select_topk(scores, lengths, K)
    for sync in SYNCS:
        with TopKRuntime(
            RuntimeConfig(tp=2, device="cpu", sync=sync), relay_errors=False
        ) as runtime:
            if rank == 0:
                with pytest.raises(ArgumentError, match="keep_first"):
                    runtime.select(scores, lengths, K, keep_first=-1)
            else:
                result = runtime.select(scores, lengths, K)
                assert (result[:: 2 if sync == "sharded" else 1] == -1).all()
            own = scores[runtime.own_rows(ROWS)] if runtime.needs_scores else None
            assert torch.equal(runtime.select(own, lengths, K, rows=ROWS), expected)


def test_real_ranks_stay_matched_after_one_has_failed():
    run_ranks(2, _one_rank_fails)
