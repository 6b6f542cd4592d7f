"""Our scorer and our top-k on a GPU, as a list of launches that is worked out once for a layout.

Knowing both kernels allows two things that `Chunks` cannot do. A repeated call only fills in
addresses. And on Hopper, scores are packed and cut into chunks by the lengths on the device
(kernels/chunks), so that a page table as wide as the model's context costs almost nothing.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.indexer.batch import Batch, Rules
from dsa_runtime.indexer.chunks import Chunks, query_floats, query_views, scratch_floats
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import ByLayout, Launch, layout_of
from dsa_runtime.kernels.chunks.launcher import (
    packing_bytes,
    prepare_later_chunks,
    prepare_planning,
)
from dsa_runtime.kernels.common.chunk import UNPACKED
from dsa_runtime.kernels.expansion.launcher import (
    Expanding,
    launch_expansion,
    prepare_group_selection,
)
from dsa_runtime.kernels.scoring.launcher import (
    ScoringSettings,
    ScoringTensors,
    describe_cache,
    has_wgmma,
    launch_scoring,
)
from dsa_runtime.kernels.topk.launcher import launch_topk
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.overlap import span
from dsa_runtime.topk.request import check_selection

# If this many of the widest rows fit the scratch, chunks that the host cuts are few and fill the
# GPU. They then beat packing, whose later chunks select with one block on each multiprocessor.
_FULL_CHUNK_ROWS = 512


_OUT = 5  # its place among a call's addresses. Those of an expansion follow.


class Outputs(NamedTuple):
    out: Tensor
    maps: bool
    """`out` gets cache slots. Otherwise it gets positions."""
    expanding: Expanding | None = None
    """Those positions are also expanded so."""


class _Packed(NamedTuple):
    """What a batch needs whose widest windows would not fit the scratch."""

    plan: Launch
    later_chunks: Launch
    expand: Launch | None
    starts_at: int
    plan_at: int


class _Prepared(NamedTuple):
    """The scratch holds the scores, the quantised queries, their weights and the `Packing`."""

    floats: int
    queries_at: int
    """In bytes, like the other places."""
    weights_at: int
    quantise: Launch | None
    score: Launch
    select: Launch
    packed: _Packed | None
    input_bytes: list[tuple[int, int]]
    """Each input's place among the addresses, and the bytes that it spans."""
    output_bytes: list[tuple[int, int]]


class NativeLaunches:
    def __init__(self, chunks: Chunks, device: torch.device) -> None:
        self._budget, self._kernels, self._device = chunks.budget, chunks.kernels, device
        self._prepared = ByLayout[_Prepared]()
        self._caches = ByLayout[Sequence[int]]()

    def repeat(self, batch: Batch, rules: Rules, backend: NativeBackend, outputs: Outputs) -> bool:
        """Select, if a call like this one has been prepared. `batch` need not be checked."""
        try:
            key, addresses = self._identify(batch, rules, backend, outputs)
            prepared = self._prepared.get(key)
        except (AttributeError, TypeError, RuntimeError):
            return False  # the checks will name the argument
        if prepared is None:
            return False
        pages = batch.cache.data
        where = first, count, stride = pages.data_ptr(), pages.shape[0], pages.stride(0)
        for written, out_bytes in prepared.output_bytes:
            start = addresses[written]
            for place, size in prepared.input_bytes:
                if -size < addresses[place] - start < out_bytes:
                    return False
            if -count * stride < first - start < out_bytes:
                return False
        words = self._caches.get(where) or self._caches.remember(
            where, describe_cache(pages, batch.cache.key_format, self._kernels)
        )
        self._launch(prepared, addresses, words)
        return True

    def select(self, batch: Batch, rules: Rules, backend: NativeBackend, outputs: Outputs) -> bool:
        """Select from a checked batch. False if it is one that `Chunks` must take."""
        if batch.queries.shape[1] not in batch.cache.key_format.head_counts:
            return False
        if not batch.is_quantised:
            batch = batch._replace(weights=batch.weights.float())
        if self.repeat(batch, rules, backend, outputs):
            return True
        if (prepared := self._prepare(batch, rules, backend, outputs)) is None:
            return False
        self._prepared.remember(self._identify(batch, rules, backend, outputs)[0], prepared)
        return self.repeat(batch, rules, backend, outputs)

    def _identify(
        self, batch: Batch, rules: Rules, backend: NativeBackend, outputs: Outputs
    ) -> tuple[Hashable, list[int]]:
        queries, weights, cache, windows = batch
        if not (isinstance(cache, PagedKeyCache) and isinstance(windows, Windows)):
            raise TypeError
        table, lengths, owners, longest = windows
        # 8.0 and True equal integers but are refused, so types count.
        types = type(rules.keep_first), type(rules.keep_last), type(longest)
        keys = cache.key_format, cache.quantisation, cache.data.get_device()
        out, maps, expanding = outputs
        expanded, how = expanding or ((), None)
        others = [rules, longest, types, keys, weights.data_ptr() & 15, maps, backend, how]
        return layout_of((queries, weights, table, lengths, owners, out, *expanded), others)

    def _launch(self, prepared: _Prepared, addresses: list[int], cache: Sequence[int]) -> Tensor:
        """Returns the scratch."""
        queries, weights, table, lengths, owners, out, *expanded = addresses
        scratch = torch.empty(prepared.floats, dtype=torch.float32, device=self._device)
        scores = scratch.data_ptr()
        if prepared.quantise is not None:
            quantised = scores + prepared.queries_at, scores + prepared.weights_at
            prepared.quantise((queries, weights, *quantised))
            queries, weights = quantised
        scoring = queries, weights, scores, table, lengths, owners
        selecting = scores, lengths, 0, out, table, owners, 0
        if (packed := prepared.packed) is None:
            prepared.score((*scoring, *UNPACKED, *cache))
            prepared.select((*selecting, *expanded))
            return scratch
        packing = scores + packed.plan_at, scores + packed.starts_at
        packed.plan((lengths, owners, *packing))
        prepared.score((*scoring, *packing, *cache))
        prepared.select((*selecting, *packing))
        packed.later_chunks((*scoring, *packing, *cache, *selecting, *packing))
        if packed.expand is not None:
            packed.expand((*expanded, out))
        return scratch

    def _prepare(
        self, batch: Batch, rules: Rules, backend: NativeBackend, outputs: Outputs
    ) -> _Prepared | None:
        (queries, weights, cache, windows), (out, maps, expanding) = batch, outputs
        gpu = describe_gpu(out.get_device(), self._kernels)
        rows, columns = queries.shape[0], pages_for(windows.width) * PAGE_TOKENS
        for_queries = 0 if batch.is_quantised else rows * query_floats(batch)
        floats = scratch_floats(self._budget, rows * columns + for_queries)
        packs = floats < rows * columns + for_queries
        starts_bytes, plan_bytes = packing_bytes(rows) if packs else (0, 0)
        room = (
            (floats - for_queries - (starts_bytes + plan_bytes) // 4) // PAGE_TOKENS * PAGE_TOKENS
        )
        fits = room >= max(columns, floats // 4)
        if (
            windows.width <= out.shape[1]  # nothing is scored
            or (packs and not (has_wgmma(gpu) and fits and room < _FULL_CHUNK_ROWS * columns))
            or (batch.is_quantised and not batch.is_dense)
        ):
            return None
        scratch = torch.empty(floats, dtype=torch.float32, device=self._device)
        scores = scratch.as_strided((rows, columns), (0 if packs else columns, 1))
        request = rules.selection(scores[:, : windows.width], windows, out.shape[1], maps)
        request = check_selection(request)

        quantise, into = None, (queries, weights)
        if not batch.is_quantised:
            into = query_views(batch, scratch, room)
            quantise = cache.key_format.prepare_queries(
                queries, weights, into, cache.quantisation, self._kernels
            )
        score = (
            ScoringTensors(into[0], into[1], scores, *windows[:3]),
            ScoringSettings(cache.key_format, request.k, batch.rows_each, self._kernels, packs),
        )
        select: Any = request.tensors(out), backend.kernel_settings(request)._replace(packed=packs)
        packed, starts_at = None, 4 * (room + for_queries)
        if packs:
            launches = prepare_planning(gpu, *score, room), prepare_later_chunks(gpu, score, select)
            expand = expanding and launch_expansion.prepare((*expanding[0], out), expanding[1])
            packed = _Packed(*launches, expand, starts_at, starts_at + starts_bytes)
        if expanding and not packs:
            selection = prepare_group_selection(select, expanding)
        else:
            selection = launch_topk.prepare(*select)
        inputs = queries, weights, *windows[:3]
        written = (out, expanding[0].out) if expanding else (out,)
        return _Prepared(
            floats=floats,
            queries_at=4 * room,
            weights_at=4 * room + into[0].nbytes,
            quantise=quantise,
            score=launch_scoring.prepare(*score),
            select=selection,
            packed=packed,
            input_bytes=[(i, span(each)) for i, each in enumerate(inputs) if each is not None],
            output_bytes=[(i, span(each)) for i, each in enumerate(written, _OUT)],
        )
