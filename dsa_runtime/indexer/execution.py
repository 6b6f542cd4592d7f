"""Runs the work of a plan: stage by stage, or as launches that were bound once for its layout."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.indexer.plan import Plan, Stages, Work
from dsa_runtime.indexer.request import PAGES_PLACE
from dsa_runtime.indexer.scorers.native import locate_cache
from dsa_runtime.indexer.stages.base import UNUSED, Buffers, Frame, KernelStage, Stage
from dsa_runtime.jit.launch import ByLayout, Launch, Tensors
from dsa_runtime.topk.overlap import span

_Apply = Callable[[Stage, Frame], Frame]


def allocate(plan: Plan, out: Tensor | None, device: torch.device) -> Buffers:
    """Take a call's buffers from torch's allocator. `out` is the caller's, if the plan uses it."""
    work, result, positions, part = plan.work, plan.result, plan.positions, plan.part
    scratch, row_places, own_work = work.scratch, work.row_places, work.own_work
    # torch takes 2 us longer to parse a shape that is not passed as `size`.
    if result is not None or out is None:
        out = torch.empty(size=result or (), dtype=torch.int32, device=device)
    selection = out if positions is None else out.new_empty(size=positions)
    return Buffers(
        out,
        selection,
        selection if part is None else out.new_empty(size=part),
        UNUSED if row_places is None else out.new_empty(size=row_places),
        UNUSED if own_work is None else out.new_empty(size=own_work),
        torch.empty(scratch.size, dtype=torch.float32, device=device) if scratch.size else UNUSED,
    )


def run_stage(stage: Stage, frame: Frame) -> Frame:
    return stage.run(frame)


def run_stages(stages: Stages, frame: Frame, apply: _Apply = run_stage) -> Frame:
    for stage in stages:
        frame = apply(stage, frame)
    return frame


def run_work(work: Work, frame: Frame, apply: _Apply = run_stage) -> Frame:
    """Run everything that comes before the collective, on this rank's rows."""
    frame = run_stages(work.once, frame, apply)
    for chunk in chunks_of(frame) if work.each_chunk else ():
        run_stages(work.each_chunk, chunk, apply)
    return frame


def chunks_of(frame: Frame) -> Iterator[Frame]:
    """Yield a frame for each chunk of the batch. They all keep their scores in the same scratch."""
    scratch, rows = frame.context.scratch, frame.batch.queries.shape[0]
    for first in range(0, rows, scratch.chunk_rows):
        own = slice(first, min(first + scratch.chunk_rows, rows))
        scores = scratch.scores(frame.buffers.scratch, own.stop - first)
        yield frame._replace(batch=frame.batch.take(own), rows=own, scores=scores)


class BoundWork(NamedTuple):
    """The launches of a work that is only launches, ready for any call of the same layout.

    Every address that a launch takes lies at a fixed offset from one of the request's tensors or
    from one of the buffers. `bind_work` finds those offsets once, from the first call's tensors.
    A later call then builds no views and no kernel arguments, and only adds up addresses.
    """

    offsets: list[tuple[int, int]]
    """Each address that is not a tensor's own, as the index of that tensor's and an offset."""
    launches: list[tuple[Launch, Callable[[list[int]], Sequence[int]]]]
    """Each launch, and the function that picks its words from all the addresses."""
    locate_cache: Callable[[Tensor], Sequence[int]] | None
    cache_words: ByLayout[Sequence[int]]
    """What `locate_cache` returned for each address. A model's layers differ only in this."""

    def run(self, addresses: list[int], buffers: Buffers, cache: PagedKeyCache) -> None:
        """Queue the launches. `addresses` are those of the request's tensors, and are used up."""
        offsets, launches, locate, known = self
        addresses += map(Tensor.data_ptr, buffers)
        addresses.append(0)
        addresses += [addresses[base] + offset for base, offset in offsets]
        if locate is not None:
            where = addresses[PAGES_PLACE]
            addresses += known.get(where) or known.remember(where, locate(cache.data))
        for launch, pick in launches:
            launch(pick(addresses))


def bind_work(work: Work, frame: Frame) -> BoundWork:
    """Bind every stage of `work` to the tensors of `frame`, without launching any."""
    inputs = frame.request.arguments()[0]
    bases, zero = [*inputs, *frame.buffers], len(inputs) + len(frame.buffers)
    bound = BoundWork([], [], None, ByLayout())
    # A buffer is known by its addresses. Inputs may overlap each other, so they go by identity.
    spans = [
        (place, range(each.data_ptr(), each.data_ptr() + span(each)))
        for place, each in enumerate(frame.buffers, len(inputs))
        if each is not UNUSED
    ]
    by_identity = _first_places(inputs)

    def place_of(tensor: Tensor | None, known: dict[int, int]) -> int:
        if tensor is None or not (address := tensor.data_ptr()):
            return zero
        within = [place for place, addresses in spans if address in addresses]
        base = bases[place := within[0] if within else known[id(tensor)]]
        if base is None or address == base.data_ptr():
            return place
        bound.offsets.append((place, address - base.data_ptr()))
        return zero + len(bound.offsets)

    def bind(stage: Stage, frame: Frame) -> Frame:
        nonlocal bound
        assert isinstance(stage, KernelStage)
        queries, weights, cache, (table, lengths, table_rows, _) = frame.batch
        chunk = queries, weights, table, lengths, table_rows  # in the order of the request's
        (launch, tensors, cache_words), after = stage.bind(frame)
        if cache_words:
            how = cache.key_format, queries.shape[1], frame.context.config
            bound = bound._replace(locate_cache=lambda pages: locate_cache(pages, *how))
        known = by_identity | _first_places(chunk)
        places = [place_of(each, known) for each in tensors] + [*range(-len(cache_words), 0)]
        bound.launches.append((launch, itemgetter(*places)))
        return after

    run_work(work, frame, bind)
    return bound


def _first_places(tensors: Tensors) -> dict[int, int]:
    """Map each tensor's `id` to the first index at which it appears."""
    return {id(tensors[place]): place for place in reversed(range(len(tensors)))}
