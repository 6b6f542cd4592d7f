"""Divided keys in real groups: over gloo with every check, and in a CUDA graph over NCCL."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dsa_comm import Broadcaster
from dsa_runtime import (
    Grouping,
    Indexer,
    KeyBlocks,
    LayerReuse,
    PeerError,
    Recorder,
    Replay,
    RuntimeConfig,
    TopKRuntime,
)
from dsa_runtime.errors import ArgumentError, GroupError
from tests.comm.engine import PyNccl, coordinator, engine_group
from tests.indexer.tied_batches import TiedBatch
from tests.ranks import run_ranks
from tests.sync.test_nccl import capture

K = 32
# A batch for each collective: gathered candidates, a sum, and whole rows.
BATCHES = [(1500, 2), (20, 1)], [(90, 17), (2000, 4), (0, 1), (700, 4)], [(300, 260), (270, 255)]


def _alone(device, k=K, **options):
    """An indexer with no group, inside a rank of a job."""
    runtime = TopKRuntime(RuntimeConfig(device=device), SimpleNamespace(world_size=1))
    return Indexer(runtime, k, **options)


@contextlib.contextmanager
def _indexer(job, reuse=None, relay_errors=True, **settings):
    config = RuntimeConfig(sync="sharded", device="cpu", **settings)
    with TopKRuntime(config, job.group, relay_errors=relay_errors) as runtime:
        yield Indexer(runtime, K, reuse=reuse)


def _checks_and_recording(job, batch, own, positions, slots):
    rank, reuse = job.rank_in_group, LayerReuse(pattern="FS")
    sliced = batch.slice_of(rank, job.group.size, 64)
    real = Broadcaster._collective
    with (
        _indexer(job, reuse, audit=True, check_calls=True) as indexer,
        indexer.recording(Recorder(2 * len(positions), 2, K)) as recorder,
        mock.patch.object(Broadcaster, "_collective", autospec=True, side_effect=real) as sent,
    ):
        for layer in range(2):
            assert torch.equal(indexer.select(*own, layer=layer, slots=True), slots)
        for layer in range(2):
            assert torch.equal(indexer.select_context_parallel(*sliced, layer=layer), positions)
        assert sent.call_count == indexer.runtime.audit() == 2
    recording = recorder.take()
    assert torch.equal(recording.indices, positions.repeat(2, 1)[:, None].expand(-1, 2, -1))
    with _indexer(job) as indexer, indexer.replaying(Replay(recording)):
        assert torch.equal(indexer.select_context_parallel(*sliced, layer=1), positions)
    with _indexer(job) as indexer, indexer.replaying(Replay(recording, overlap=True)) as replay:
        assert torch.equal(indexer.select(*own, layer=0, slots=True), slots)
        assert torch.equal(indexer.select_context_parallel(*sliced, layer=0), positions)
    assert (replay.report.replayed_rows, replay.report.overlap) == (2 * len(positions), 1)


def _faults(job, own, positions):
    guilty, (queries, weights, cache, windows) = job.rank_in_group == 1, own
    wrong = queries.double() if guilty else queries, weights, cache, windows
    shorter = queries, weights, cache, windows._replace(lengths=windows.lengths // (1 + guilty))
    with _indexer(job) as indexer:
        with pytest.raises(ArgumentError if guilty else PeerError, match="float64"):
            indexer.select(*wrong)
        with pytest.raises(ArgumentError if guilty else PeerError, match="phase must be"):
            indexer.select(*own, phase="warm-up" if guilty else None)
        with pytest.raises(PeerError, match="ranks 0 and 1 passed different lengths"):
            indexer.select(*shorter)
        assert torch.equal(indexer.select(*own), positions)
    with (
        _indexer(job, check_calls=True) as indexer,
        pytest.raises(PeerError, match=r"ranks 0, 2 called .* tokens in lengths.*rank 1 called"),
    ):
        indexer.select(*shorter)
    with _indexer(job, relay_errors=False) as indexer, contextlib.suppress(ArgumentError):
        result = indexer.select(*wrong)
        empty = (result == -1).all(1)
        assert empty.any()
        assert torch.equal(result[~empty], positions[~empty])


def _over_gloo(rank):
    alone = _alone("cpu")
    with TopKRuntime(RuntimeConfig(tp=3, device="cpu", timeout=30)) as job:
        for sequences in BATCHES:
            batch = TiedBatch(0, sequences, "cpu")
            own = batch.on_rank(rank)
            positions, slots = alone.select(*own), alone.select(*own, slots=True)
            _checks_and_recording(job, batch, own, positions, slots)
            _faults(job, own, positions)
            with _indexer(job, shared_page_table=True) as indexer:
                same = batch.on_rank(0)
                assert torch.equal(
                    indexer.select(*same, slots=True), alone.select(*same, slots=True)
                )
        batch = TiedBatch(0, BATCHES[1], "cpu", distinct=3000)
        own, sliced = batch.on_rank(rank), batch.slice_of(rank, 3, 64)
        with _indexer(job, decode_backend="torch") as indexer:  # it keeps whole rows
            scores, found = alone.scores(*own), indexer.select(*own, phase="decode").long()
            best = [
                scores.gather(1, each.clamp(min=0)) for each in (found, alone.select(*own).long())
            ]
            assert torch.equal(best[0].sort().values, best[1].sort().values)
            with pytest.raises(
                ArgumentError, match=r"interleave=16 gives rank . of 3 \d+ keys, but"
            ):
                indexer.select_context_parallel(*sliced, interleave=16)
            with pytest.raises(ArgumentError, match="lengths has 25, but queries has 26"):
                indexer.select_context_parallel(*sliced[:4], sliced[4][1:])


def test_over_gloo_with_the_audit_check_calls_reuse_recording_and_faults():
    run_ranks(3, _over_gloo)


def _with_a_death(rank, sequences):
    own = TiedBatch(0, sequences, "cpu").on_rank(rank)
    with TopKRuntime(RuntimeConfig(tp=2, sync="sharded", device="cpu", timeout=30)) as runtime:
        indexer = Indexer(runtime, K)
        indexer.select(*own)
        runtime.group.exchange(None)
        if rank == 1:
            os._exit(1)
        with pytest.raises(GroupError, match="rank 1"):
            indexer.select(*own)


def test_a_rank_that_dies_before_the_sum_is_named():
    run_ranks(2, _with_a_death, BATCHES[1], lost=[1])


def _replays(runtime, rank):
    """One graph holds a call of each kind, and is captured while every row is empty."""
    device, grouping = runtime.device, Grouping(4, "groups and tail")
    ours = Indexer(runtime, 2048), Indexer(runtime, 512, grouping=grouping)
    alone = _alone(str(device), 2048), _alone(str(device), 512, grouping=grouping)
    layouts = [(65536, 1)] * 3, [(65536, 2)] * 14, [(16384, 300)] * 2
    batches = [TiedBatch(0, each, device, distinct=3000, heads=64) for each in layouts]
    calls = [batch.on_rank(rank) for batch in batches]
    sliced = batches[0].slice_of(rank, 4, 64)

    def select(indexer, pooled):
        blocks = KeyBlocks.empty(3, 512, 8, device)
        return (
            *(indexer.select(*own, slots=True) for own in calls),
            pooled.select(*calls[1]),
            indexer.select(*calls[0], publish=blocks),
            indexer.select(calls[0][0].roll(1, 2), *calls[0][1:], within=blocks, slots=True),
            blocks.blocks,
        )

    def step():
        return *select(*ours), ours[0].select_context_parallel(*sliced)

    def set_lengths(change):
        for batch, own in zip(batches, calls, strict=True):
            own[3].lengths.copy_(change(batch.lengths, batch.owners))
        lengths = sliced[4].copy_(calls[0][3].lengths).clamp(min=0)
        sliced[3].lengths.copy_(lengths // 256 * 64 + (lengths % 256 - 64 * rank).clamp(0, 64))

    set_lengths(lambda lengths, _: 0 * lengths)
    step()
    graph, results = capture(step, "thread_local")
    for change in (
        lambda lengths, _: lengths,
        lambda lengths, owners: torch.where(owners == 1, lengths, lengths // 25),
        lambda lengths, owners: lengths * (owners == 0) - 1,
        lambda lengths, _: 0 * lengths,
        lambda lengths, owners: lengths // (1 + owners % 5),
    ):
        set_lengths(change)
        graph.replay()
        runtime.synchronize()
        expected = *select(*alone), alone[0].select(*calls[0])
        assert all(map(torch.equal, results, expected))
    assert all(map(torch.equal, step(), expected))
    if rank == 2:  # inside a replay too, ranks whose lengths differ get empty rows and an error
        for own in calls:
            own[3].lengths.sub_(1)
    graph.replay()
    with pytest.raises(PeerError, match="ranks 0 and 2 passed different lengths"):
        runtime.synchronize()
    assert all((each == -1).all() for each in results[:3])
    return runtime.group.transport(capturing=True)


def _over_nccl(rank, transport):
    engine = transport == "pynccl"
    group = engine_group(rank, "nccl", [(0, 1, 2, 3)]) if engine else None
    config = RuntimeConfig(tp=4, sync="sharded", transport=transport, timeout=60)
    with TopKRuntime(config, coordinator(group, PyNccl(group)) if engine else None) as runtime:
        used = _replays(runtime, rank)
        runtime.group.exchange(None)  # a rank that exits at once can cut off what NCCL has to send
        return used


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["cupy", "process-group", "pynccl"])
def test_four_nccl_ranks_replay_one_graph_from_even_to_skewed_to_empty(transport):
    assert run_ranks(4, _over_nccl, transport) == [transport] * 4
