"""`sync="auto"` in real groups: over gloo, and in CUDA graphs over NCCL."""

import contextlib
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch

from dsa_comm import Broadcaster
from dsa_runtime import Grouping, Indexer, PeerError, RuntimeConfig, TopKRuntime, select_topk
from dsa_runtime.auto.calibration import Calibration
from dsa_runtime.auto.costs import Costs, Load
from dsa_runtime.errors import ArgumentError, GroupError
from dsa_runtime.indexer.stages import output
from tests.auto.test_costs import NVLINK
from tests.comm.engine import PyNccl, coordinator, engine_group
from tests.indexer.test_divided_groups import _alone
from tests.indexer.tied_batches import TiedBatch, draw_case
from tests.ranks import run_ranks
from tests.sync.inputs import batch, page_table
from tests.sync.test_nccl import capture

K = 32
# With these, a call divides if its rows have some thousands of keys in all.
COSTS = Costs(0, 0, 1.0, 0.25, 0, 0, 0, latency=1500, send_byte=0)
SMALL, LARGE = [(100, 2)], [(3000, 5), (900, 2)]


def auto(size, device="cpu", **settings):
    return TopKRuntime(RuntimeConfig(tp=size, sync="auto", device=device, timeout=60, **settings))


@contextlib.contextmanager
def counting_collectives():
    real = Broadcaster._collective
    with mock.patch.object(Broadcaster, "_collective", autospec=True, side_effect=real) as sent:
        yield sent


def _switching(rank, size):
    """Each rank's own timings are far from the others', and would make it choose otherwise."""
    own_costs = COSTS._replace(latency=COSTS.latency * 8.0 ** (rank % 3 - 1))
    with mock.patch.multiple(Calibration, run=Calibration.measure, _own_costs=lambda _: own_costs):
        runtime = auto(size, audit=size == 3)
    divided = []
    with runtime, counting_collectives() as sent:
        for seed in range(10):
            case, rules = draw_case(seed + 10 * size, "cpu")
            if seed % 3 == 0:
                case = TiedBatch(seed, SMALL, "cpu")
            own, before, pooled = case.on_rank(rank), sent.call_count, seed % 4 == 1
            options = rules | ({"grouping": Grouping(4, "groups and tail")} if pooled else {})
            found = Indexer(runtime, **options).select(*own, slots=not pooled)
            assert torch.equal(found, _alone("cpu", **options).select(*own, slots=not pooled))
            divided.append(sent.call_count - before)
        for seed in range(6):
            rows, cols = random.Random(seed).randint(1, 9), (60, 9000)[seed % 2]
            given, before = (*batch(seed, rows + 8 * (seed % 2), cols), K), sent.call_count
            table = page_table(rank, len(given[0]), cols)
            found = runtime.select(*given, page_table=table)
            assert torch.equal(found, select_topk(*given, page_table=table))
            divided.append(sent.call_count - before)
        assert size != 3 or runtime.audit() == len(divided)
        return divided, runtime.describe()


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_every_rank_gets_one_process_bytes_as_the_mode_switches(size):
    (divided, described), *others = run_ranks(size, _switching, size)
    assert all(each == (divided, described) for each in others)
    assert set(divided[:10]) == set(divided[10:]) == {0, 1}


def _mistakes(rank):
    state = torch.random.get_rng_state()
    with auto(2) as runtime:
        assert torch.equal(state, torch.random.get_rng_state())
        measured, described = runtime.auto.model.costs, runtime.describe()
        runtime.auto.model = runtime.auto.model._replace(costs=COSTS)
        indexer, guilty = Indexer(runtime, K), int(rank == 1)
        for sequences in (SMALL, LARGE):
            *given, windows = own = TiedBatch(0, sequences, "cpu").on_rank(rank)
            for lengths in (windows.lengths - guilty, windows.lengths // (1 + 99 * guilty)):
                with pytest.raises(PeerError, match="the ranks passed different lengths"):
                    indexer.select(*given, windows._replace(lengths=lengths))
            with pytest.raises(PeerError, match=r"rank 1 called select\(rows=\d, k=33\)"):
                indexer.select(*own, k=K + guilty)
            spoilt = pytest.raises(PeerError) if sequences is LARGE else contextlib.nullcontext()
            with pytest.raises(ArgumentError, match="float64") if guilty else spoilt:
                indexer.select(own[0].double() if guilty else own[0], *own[1:])
            assert torch.equal(indexer.select(*own), _alone("cpu").select(*own))
        with pytest.raises(PeerError, match="the ranks passed different lengths"):
            runtime.select(torch.zeros(2, 50 + rank), None, K)
        if guilty:
            os._exit(1)
        with pytest.raises(GroupError, match="rank 1"):
            indexer.select(*own)
    return measured, described


def test_measured_costs_and_ranks_that_differ_fail_or_die():
    costs, described = run_ranks(2, _mistakes, lost=[1])[0]
    # The other costs are differences of two times, which a busy machine can bring down to 0.
    assert min(costs.select_score, costs.latency, costs.send_byte) > 0
    assert "sync auto" in described
    assert f"auto: a collective takes {costs.latency:,.1f} us" in described


def _costs_from_a_perfect_clock(rank, true):
    def time_call(_, load, mode):
        return true.work(load) + (true.call if load.heads else 0)

    def time_link(_, received_bytes):
        return true.latency + received_bytes * true.send_byte

    with mock.patch.multiple(Calibration, _time_call=time_call, _time_link=time_link):
        runtime = auto(2)
    with runtime:
        return runtime.auto.model.costs


def test_start_up_finds_the_costs_that_made_its_timings():
    true = Costs(5.0, 1e-2, 0.5, 1e-2, 0, 0, 0, latency=900.0, send_byte=1e-2)
    found = run_ranks(2, _costs_from_a_perfect_clock, true)[0]
    # The small call's own work counts as overhead. On the CPU that is up to a third of the others'.
    for name in ("read_byte", "score_pair", "select_score", "latency", "send_byte"):
        assert getattr(found, name) == pytest.approx(getattr(true, name), rel=0.4), name


def _failed_trial(rank, fault):
    def merge(_, frame):
        if fault == "raises":
            raise MemoryError("no room")
        frame.buffers.positions.zero_()
        return frame

    with mock.patch.object(output.Merge, "run", merge if rank else output.Merge.run):
        runtime = auto(2)
    with runtime, counting_collectives() as sent:
        own = TiedBatch(0, LARGE, "cpu").on_rank(rank)
        assert torch.equal(Indexer(runtime, K).select(*own), _alone("cpu").select(*own))
        assert not sent.called
        return runtime.describe()


@pytest.mark.parametrize(("fault", "why"), [("raises", "no room"), ("is wrong", "rows differ")])
def test_a_group_whose_trial_fails_replicates_and_says_why(fault, why):
    for described in run_ranks(2, _failed_trial, fault):
        assert "every call is replicated, because the trial failed on rank 1" in described
        assert why in described


def _over_nccl(rank, transport):
    group = engine_group(rank, "nccl", [(0, 1, 2, 3)]) if transport == "pynccl" else None
    config = RuntimeConfig(tp=4, sync="auto", transport=transport, timeout=120)
    with TopKRuntime(config, group and coordinator(group, PyNccl(group))) as runtime:
        assert runtime.auto.model is not None, runtime.describe()
        print(runtime.describe(), runtime.auto.model.costs)
        # Ranks that share a GPU have a slow link, and these caches are small.
        fast = NVLINK._replace(read_byte=1e-3, score_pair=1e-3, send_byte=1 / 200e3)
        model = runtime.auto.model = runtime.auto.model._replace(costs=fast)
        assert len({type(model.for_graph(Load(n, 512, 1e4, n))) for n in (3, 448, 2000)}) == 3
        _replay_each_mode(runtime, rank)
        runtime.group.exchange(None)


def _replay_each_mode(runtime, rank):
    ours, alone = Indexer(runtime, 512), _alone(str(runtime.device), 512)
    layouts = [(9000, 1)] * 3, [(9000, 224)] * 2, [(9000, 1000)] * 2
    batches = [TiedBatch(0, each, runtime.device, distinct=3000, heads=64) for each in layouts]
    calls = [each.on_rank(rank) for each in batches]

    def select(indexer):
        return [indexer.select(*own, slots=True) for own in calls]

    with counting_collectives() as sent:
        assert all(map(torch.equal, select(ours), select(alone)))
        assert sent.call_count == 1, "with no lengths on the host, only many rows divide"
        runtime.auto.scheduled = np.array([9000] * 3)
        assert torch.equal(ours.select(*calls[0]), alone.select(*calls[0]))
        assert sent.call_count == 2
        graph, results = capture(lambda: select(ours), "thread_local")
        assert sent.call_count == 4, "the largest call would lose too much on short rows"
    for divisor in (1, 3, 40):
        for each, own in zip(batches, calls, strict=True):
            own[3].lengths.copy_(each.lengths // torch.where(each.owners == 1, 1, divisor))
        graph.replay()
        runtime.synchronize()
        assert all(map(torch.equal, results, select(alone)))
    calls[1][3].lengths.sub_(int(rank == 2))
    graph.replay()
    with pytest.raises(PeerError, match="ranks 0 and 2 passed different lengths"):
        runtime.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["auto", "pynccl"])
def test_four_nccl_ranks_measure_and_replay_a_graph_of_every_mode(transport):
    run_ranks(4, _over_nccl, transport, seconds=240)
