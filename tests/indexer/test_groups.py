"""The indexer in a group: the same indices in every mode, from only the scores that a rank owes."""

from unittest import mock

import pytest
import torch

from dsa_runtime import (
    DSAError,
    Indexer,
    LayerReuse,
    PagedKeyCache,
    PeerError,
    RuntimeConfig,
    TopKRuntime,
)
from dsa_runtime.indexer.scorers import registry
from dsa_runtime.indexer.scorers.native import NativeScorer
from dsa_runtime.reference import reference_topk
from tests.indexer.cases import normal, queries_and_weights
from tests.ranks import run_ranks

ROWS = 11


def _batch(rank, device):
    cache = PagedKeyCache(16, device)
    cache.append("moves this rank's pages", normal(0, 64 * rank, 128, device=device))
    cache.append({0: 300, 1: 150}, normal(1, 450, 128, device=device))
    return *queries_and_weights(2, ROWS, 16, device), cache, cache.windows({0: 7, 1: 4})


class Counting(NativeScorer):
    """A subclass is always called, where the planner would launch our own scorer's kernel."""

    rows = 0

    def __call__(self, request, scratch):
        Counting.rows += int(request.windows.lengths.count_nonzero())
        return super().__call__(request, scratch)


def _scored_rows(indexer, batch):
    queries, weights, cache, windows = batch
    scores, lengths = indexer.scores(*batch), windows.lengths
    if not indexer.runtime.needs_scores:
        queries = weights = cache = None
    counting = mock.patch.object(registry, "SCORERS", [Counting])
    with counting, mock.patch.object(Counting, "rows", 0):
        own = queries, weights, cache, windows if cache else None
        positions = Indexer(indexer.runtime, 40).select(*own, rows=ROWS)
        scored = Counting.rows
    assert torch.equal(indexer.select(*own, rows=ROWS), positions)
    assert torch.equal(positions.cpu(), reference_topk(scores, lengths, 40))
    slots = reference_topk(scores, lengths, 40, **windows.mapping._asdict())
    assert torch.equal(indexer.select(queries, weights, cache, windows, slots=True).cpu(), slots)
    one = indexer.select(batch[0][:1], batch[1][:1], batch[2], windows.take(slice(1)))
    assert torch.equal(one, positions[:1])
    return scored


def _every_mode(rank, device):
    counts = {}
    with TopKRuntime(RuntimeConfig(tp=3, device=device)) as job:
        batch = _batch(rank, job.device)
        for sync in ("broadcast", "sharded", "replicated"):
            with TopKRuntime(RuntimeConfig(sync=sync, device=device), job.group) as runtime:
                counts[sync] = _scored_rows(Indexer(runtime, 40, memory_budget=8000), batch)
    return counts


def test_every_mode_selects_alike_and_scores_only_its_share(device):
    counts = run_ranks(3, _every_mode, device)
    assert [own["broadcast"] for own in counts] == [ROWS, 0, 0]
    assert [own["sharded"] for own in counts] == [4, 4, 3]
    assert [own["replicated"] for own in counts] == [ROWS] * 3


def _failing_leader(rank, sync):
    with TopKRuntime(RuntimeConfig(tp=2, sync=sync, device="cpu", timeout=20)) as runtime:
        indexer, batch = Indexer(runtime, 40), _batch(rank, "cpu")
        expected = indexer.select(*batch)
        with pytest.raises(PeerError if rank else DSAError, match="float64"):
            indexer.select(batch[0] if rank else batch[0].double(), *batch[1:])
        failure = mock.patch.object(NativeScorer, "__call__", side_effect=MemoryError("no room"))
        if rank == 0:
            with failure, pytest.raises(MemoryError):
                indexer.select(*batch)
        else:
            with pytest.raises(PeerError, match="no room"):
                indexer.select(*batch)
        same = torch.equal(indexer.select(*batch), expected)
    config = RuntimeConfig(tp=2, sync=sync, device="cpu", timeout=20, check_calls=True)
    with TopKRuntime(config) as runtime:
        # A rank that cannot tell the result's shape still answers the others.
        indexer = Indexer(runtime, 40, reuse=LayerReuse(pattern="FS"))
        with pytest.raises(DSAError, match="rows"):
            indexer.select(*([None] * 4 if rank else batch), layer=0)
        with pytest.raises(DSAError, match="k must be"):
            indexer.select(*batch, k=0 if rank else 40, layer=0)
        return same and torch.equal(indexer.select(*batch, layer=0), expected)


@pytest.mark.parametrize("sync", ["broadcast", "sharded"])
def test_the_group_goes_on_after_the_leader_fails(sync):
    assert run_ranks(2, _failing_leader, sync) == [True, True]
