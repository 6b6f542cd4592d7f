"""`Indexer`: queries, weights and a key cache in; indices out, on every rank of a group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, check_tensor
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.batch import Rules, check_batch
from dsa_runtime.indexer.chunks import Chunks
from dsa_runtime.indexer.division.choice import ShardedIndexer
from dsa_runtime.indexer.native_launches import NativeLaunches
from dsa_runtime.indexer.reuse import MAX_LAYER, LayerReuse
from dsa_runtime.indexer.scorers.native import NativeScorer
from dsa_runtime.indexer.scorers.registry import create_scorer
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.indexer.tape import SelectionSink, SelectionSource
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.topk.host_checks import check_inside
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import (
    UNMAPPED,
    check_rules,
    prepare_output,
)
from dsa_runtime.tracing import between_graphs

_Sink = TypeVar("_Sink", bound=SelectionSink)
_Source = TypeVar("_Source", bound=SelectionSource)


class Indexer:
    """Scores cached keys against each query row, and selects the best `k` through a runtime.

    Args:
        runtime: its group, sync mode, backend and device are used. It stays yours to close.
        k: from 1 to 8,192.
        memory_budget: the most bytes of scratch that a call takes. It never changes a result.
        reuse: the layers that take an earlier layer's selection. None: all select.
        scorer: "native", or "deep_gemm" for that library's kernels.
        tie_break, keep_first, keep_last: as in `select_topk`.
    """

    def __init__(
        self,
        runtime: TopKRuntime,
        k: int = 2048,
        *,
        memory_budget: int = 512_000_000,
        reuse: LayerReuse | None = None,
        scorer: str = "native",
        tie_break: str | None = None,
        keep_first: int = 0,
        keep_last: int = 0,
    ) -> None:
        if not isinstance(runtime, TopKRuntime):
            raise ConfigError(
                f"runtime must be a TopKRuntime, got {type(runtime).__name__}; "
                "outside torchrun, TopKRuntime() is a group of one"
            )
        if not isinstance(reuse, LayerReuse | None):
            raise ConfigError(f"reuse must be a LayerReuse or None, got {type(reuse).__name__}")
        k, keep_first, keep_last = check_rules(k, tie_break, keep_first, keep_last)
        budget = check_integer("memory_budget", memory_budget, 1, 2**62)
        self.runtime, self.k, self.reuse = runtime, k, reuse or LayerReuse()
        kernels = runtime.config.kernels
        self._chunks = Chunks(create_scorer(scorer, runtime.device, kernels), budget, kernels)
        ours = isinstance(self._chunks.scorer, NativeScorer) and runtime.device.type == "cuda"
        self._launches = NativeLaunches(self._chunks, runtime.device) if ours else None
        self._mode: ShardedIndexer | None = None  # None: the runtime's own
        if runtime.config.sync == "sharded" and runtime.group.size > 1:
            self._mode = ShardedIndexer(runtime.group, runtime.config, self._chunks)
        self._tie_break = runtime.config.tie_break if tie_break is None else tie_break
        self._keep_first, self._keep_last = keep_first, keep_last
        self._kept: tuple[int, Tensor] | None = None  # a layer and its positions, for reuse
        self._recorder: SelectionSink | None = None
        self._replay: SelectionSource | None = None

    @property
    def kept(self) -> Tensor | None:
        """The positions that the next layer reuses, if it does. A pipeline stage sends them on."""
        return None if self._kept is None else self._kept[1]

    @between_graphs
    def select(
        self,
        queries: Tensor | None,
        weights: Tensor | None,
        cache: PagedKeyCache | None,
        windows: Windows | None,
        *,
        layer: int | None = None,
        k: int | None = None,
        rows: int | None = None,
        slots: bool = False,
        out: Tensor | None = None,
        phase: str | None = None,
        keep_first: int | None = None,
        keep_last: int | None = None,
        reused: Tensor | None = None,
    ) -> Tensor:
        """The best `k` tokens of each row's window. A collective, unless it reuses or replays.

        On a GPU it never waits for the device and can be captured, unless it replays.

        Args:
            queries: `[rows, heads, head size]` after RoPE, with 4, 8, 16, 32 or 64 heads. Floats
                are quantised as the cache's keys are. FP8 e4m3 is used as it is, beside FP8 keys.
            weights: `[rows, heads]`. With FP8 queries, they include the queries' scales.
                None: every head counts once.
            cache: holds every key of the windows, the rows' own too.
            windows: from the cache, or your own.
            layer: needed to reuse, record or replay.
            k, keep_first, keep_last: for this call only.
            rows: a rank or layer that scores nothing may pass None for the four above, and this.
            slots: return cache slots, through this rank's `windows`, instead of token positions.
            out: int32 `[rows, k]` to write into.
            phase: as in `TopKRuntime.select`.
            reused: for a reusing layer whose source ran elsewhere, that indexer's `kept`.

        Returns:
            int32 `[rows, k]`, as from `select_topk`.
        """
        by_layer = self.reuse.shares or self._recorder or self._replay or reused is not None
        # What is kept or recorded is positions, so then the mapping comes after the step.
        given = queries, weights, cache, windows, self._rules(k, keep_first, keep_last)
        step = IndexerStep(
            self._chunks, self._launches, *given, rows, slots and not by_layer, phase
        )
        if not by_layer:
            return self.runtime.run(step, out, self._mode)
        return self._select_by_layer(step, self._mode, layer, slots, out, reused)

    @between_graphs
    def select_context_parallel(
        self,
        queries: Tensor,
        weights: Tensor | None,
        my_cache: PagedKeyCache,
        my_windows: Windows,
        lengths: Tensor,
        interleave: int = 64,
        *,
        layer: int | None = None,
        k: int | None = None,
        out: Tensor | None = None,
        phase: str | None = None,
        keep_first: int | None = None,
        keep_last: int | None = None,
        reused: Tensor | None = None,
    ) -> Tensor:
        """`select` for ranks that each store a slice of the keys. The sync mode plays no part.

        Block `b` of `interleave` tokens of every sequence is on rank `b % n` of the group, whose
        cache holds its blocks end to end. Every rank passes the same queries and weights.

        Args:
            my_cache: this rank's keys.
            my_windows: how many of them each row sees, which may be 0.
            lengths: `[rows]`, of the whole rows.

        Returns:
            int32 `[rows, k]` positions in the whole rows: the bytes of `select` over all the keys.
        """
        given = queries, weights, my_cache, my_windows, self._rules(k, keep_first, keep_last)
        step = IndexerStep(self._chunks, self._launches, *given, None, False, phase, lengths)
        mode = ContextParallel(self.runtime.group, None, interleave)
        if self.reuse.shares or self._recorder or self._replay or reused is not None:
            return self._select_by_layer(step, mode, layer, False, out, reused)
        return self.runtime.run(step, out, mode)

    @between_graphs
    def scores(
        self, queries: Tensor, weights: Tensor | None, cache: PagedKeyCache, windows: Windows
    ) -> Tensor:
        """The float32 `[rows, windows.width]` scores that `select` uses, -inf past each window.

        For inspection: the result is outside the memory budget, and no other rank takes part.
        """
        device = self.runtime.device
        batch = check_batch(queries, weights, cache, windows, device)
        windows = batch.windows
        result = torch.empty(len(batch.queries), windows.width, dtype=torch.float32, device=device)
        if result.numel():
            columns = torch.arange(windows.width, device=device)
            for rows, part, scores in self._chunks.score(batch, 0):
                outside = columns >= part.mapping.cut(part.lengths)[:, None]
                result[rows].copy_(scores).masked_fill_(outside, -torch.inf)
        return result

    @contextmanager
    def recording(self, recorder: _Sink) -> Iterator[_Sink]:
        """Inside, `select` also appends its token positions to `recorder`."""
        self._check_tape("recorder", recorder, SelectionSink)
        before, self._recorder = self._recorder, recorder
        try:
            yield recorder
        finally:
            self._recorder = before

    @contextmanager
    def replaying(self, replay: _Source) -> Iterator[_Source]:
        """Inside, `select` returns recorded positions, and neither scores nor communicates."""
        self._check_tape("replay", replay, SelectionSource)
        before, self._replay, self._kept = self._replay, replay, None
        try:
            yield replay
        finally:
            self._replay = before

    def _rules(self, k: int | None, keep_first: int | None, keep_last: int | None) -> Rules:
        return Rules(
            self.k if k is None else k,
            self._tie_break,
            self._keep_first if keep_first is None else keep_first,
            self._keep_last if keep_last is None else keep_last,
        )

    def _select_by_layer(
        self,
        step: IndexerStep,
        mode: SyncMode[Any] | None,
        layer: int | None,
        slots: bool,
        out: Tensor | None,
        reused: Tensor | None,
    ) -> Tensor:
        """Run the step, or reuse or replay a selection; then keep, record and map it."""
        if layer is None:
            raise ArgumentError("pass layer: this indexer reuses, records or replays by layer")
        layer, device = check_integer("layer", layer, 0, MAX_LAYER), self.runtime.device
        windows = step.windows
        if reused is not None:
            self._hand_in(layer, reused, step)
        if self._replay is not None or self.reuse.reuses(layer):
            rows, k = step.result_shape(out)
            out = prepare_output(out, rows, k, device)
            if slots:
                windows = check_windows(windows, rows, device, None)  # before a replay moves on
            positions = self._recall(layer, rows, k, step)
        else:
            self._kept = None
            positions = self.runtime.run(step, None if slots else out, mode)
            rows, k = positions.shape
            out = prepare_output(out, rows, k, device) if slots and out is not None else positions
            if self.reuse.is_reused(layer):
                self._kept = layer, positions.clone() if positions is out else positions
            if slots:
                windows = check_windows(windows, rows, device, None)
        if self._recorder is not None:
            self._recorder.record(layer, positions)
        mapping = windows.mapping.apart_from(out) if slots and windows is not None else UNMAPPED
        if positions is not out:
            out.copy_(positions)
        map_positions(out, mapping, self.runtime.config.kernels)
        return out

    def _hand_in(self, layer: int, reused: Tensor, step: IndexerStep) -> None:
        if not self.reuse.reuses(layer):
            raise ArgumentError(f"reused is given, but layer {layer} makes its own selection")
        device = self.runtime.device
        positions = check_tensor("reused", reused, (torch.int32,), ["rows", "k"], device)
        shape = step.result_shape(positions)
        check_tensor("reused", positions, (torch.int32,), shape, device)
        if positions.is_cpu and (lengths := step.check_lengths(shape[0], device)) is not None:
            check_inside("reused holds", positions, lengths)
        self._kept = self.reuse.source(layer), positions.clone()

    def _recall(self, layer: int, rows: int, k: int, step: IndexerStep) -> Tensor:
        if self._replay is not None:
            return self._replay.next(layer, rows, k, step.check_lengths(rows, self.runtime.device))
        source = self.reuse.source(layer)
        if self._kept is None or self._kept[0] != source:
            raise ArgumentError(
                f"layer {layer} reuses the selection of layer {source}, "
                "which is not the last that was made; run the layers in order, or pass reused="
            )
        if (positions := self._kept[1]).shape != (rows, k):
            raise ArgumentError(
                f"layer {layer} asks for shape [{rows}, {k}], but reuses the selection of "
                f"layer {source}, which has shape {list(positions.shape)}"
            )
        return positions

    def _check_tape(self, name: str, tape: Any, kind: Any) -> None:
        if not isinstance(tape, kind):
            raise ArgumentError(f"{name} must be a {name.title()}, got {type(tape).__name__}")
        if tape.device != self.runtime.device:
            raise ArgumentError(
                f"{name} is on {tape.device}, but the indexer's runtime is on {self.runtime.device}"
            )
