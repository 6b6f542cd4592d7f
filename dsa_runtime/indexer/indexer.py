"""`Indexer`: queries, weights and a key cache in; indices out, on every rank of a group."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer, check_tensor
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.batch import Rules, check_batch
from dsa_runtime.indexer.blocks.key_blocks import KeyBlocks
from dsa_runtime.indexer.blocks.publishing import PublishingStep
from dsa_runtime.indexer.blocks.within import WithinStep
from dsa_runtime.indexer.chunks import Chunks
from dsa_runtime.indexer.division.choice import ShardedIndexer
from dsa_runtime.indexer.finishing import Finishing
from dsa_runtime.indexer.native_launches import NativeLaunches
from dsa_runtime.indexer.scorers.native import NativeScorer
from dsa_runtime.indexer.scorers.registry import create_scorer
from dsa_runtime.indexer.step import IndexerStep
from dsa_runtime.recordings.tape import SelectionSink, SelectionSource
from dsa_runtime.reuse import MAX_LAYER, LayerReuse
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.topk.host_checks import check_inside
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import (
    UNMAPPED,
    check_rules,
    prepare_output,
)
from dsa_runtime.tracing import between_graphs, mark_written

_Sink = TypeVar("_Sink", bound=SelectionSink)
_Source = TypeVar("_Source", bound=SelectionSource)
_Run = Callable[[Tensor | None], Tensor]
"""Selects, into the given tensor or a new one."""


class Indexer:
    """Scores cached keys against each query row, and selects the best `k` through a runtime.

    Args:
        runtime: its group, sync mode, backend and device are used. It stays yours to close.
        k: from 1 to 8,192.
        memory_budget: the most bytes of scratch that a call takes. It never changes a result.
        reuse: the layers that take an earlier layer's selection. None: all select.
        scorer: "native", or "deep_gemm" for that library's kernels.
        tie_break, keep_first, keep_last: as in `select_topk`.
        grouping: for keys that stand for several tokens. Windows then count tokens, while `k` and
            forced keys count keys. None: a key for each token.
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
        grouping: Grouping | None = None,
    ) -> None:
        if not isinstance(runtime, TopKRuntime):
            raise ConfigError(
                f"runtime must be a TopKRuntime, got {type(runtime).__name__}; "
                "outside torchrun, TopKRuntime() is a group of one"
            )
        if not isinstance(reuse, LayerReuse | None):
            raise ConfigError(f"reuse must be a LayerReuse or None, got {type(reuse).__name__}")
        if not isinstance(grouping, Grouping | None):
            raise ConfigError(f"grouping must be a Grouping or None, got {type(grouping).__name__}")
        self.grouping = grouping or Grouping()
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
        slot_table: Tensor | None = None,
        slot_page_size: int = 64,
        publish: KeyBlocks | None = None,
        within: KeyBlocks | None = None,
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
            slot_table, slot_page_size: with `slots`, the attention's page table, if it is not that
                of `windows`. It has the same rows. Groups that expand to tokens need it.
            publish: also write each row's best blocks of keys to this. Every rank passes it.
            within: select only among the keys of these blocks. Every rank passes it.

        Returns:
            int32 `[rows, k]`, as from `select_topk`; or `grouping.result_width(k)` columns.
        """
        grouping, two_levels = self.grouping, publish is not None or within is not None
        by_layer = self._goes_by_layer(reused)
        finishes = grouping.expands or slot_table is not None or two_levels
        keys = grouping.key_windows(windows)
        given = queries, weights, cache, keys, self._rules(k, keep_first, keep_last)
        # What is kept, recorded or expanded is positions, so then the mapping comes after the step.
        maps = slots and not (by_layer or finishes)
        step = IndexerStep(self._chunks, self._launches, *given, rows, maps, phase, None, grouping)
        if not (by_layer or finishes):
            return self.runtime.run(step, out, self._mode)
        run: _Run = partial(self._run, step)
        if two_levels:
            run = self._in_two_levels(step, layer, publish, within)
        if not finishes:
            return self._select_by_layer(step, run, layer, slots, out, reused)
        tokens = windows.lengths if isinstance(windows, Windows) else None
        finishing = Finishing(grouping, tokens, out, keys, slots, slot_table, slot_page_size)
        plain = self._mode is None and not two_levels
        return self._select_and_finish(step, run, layer, reused, finishing, may_fuse=plain)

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
            lengths: `[rows]`, of the whole rows. With a `grouping`, only these count tokens:
                `my_windows` and `interleave` count keys.

        Returns:
            int32 `[rows, k]` positions in the whole rows: the bytes of `select` over all the keys.
        """
        given = queries, weights, my_cache, my_windows, self._rules(k, keep_first, keep_last)
        grouping, seen = self.grouping, self.grouping.key_lengths(lengths)
        step = IndexerStep(self._chunks, self._launches, *given, None, False, phase, seen, grouping)
        mode = ContextParallel(self.runtime.group, None, interleave)
        run = partial(self.runtime.run, step, mode=mode)
        if grouping.expands:
            finishing = Finishing(grouping, lengths, out)
            return self._select_and_finish(step, run, layer, reused, finishing)
        if self._goes_by_layer(reused):
            return self._select_by_layer(step, run, layer, False, out, reused)
        return run(out)

    @between_graphs
    def scores(
        self, queries: Tensor, weights: Tensor | None, cache: PagedKeyCache, windows: Windows
    ) -> Tensor:
        """The float32 `[rows, windows.width]` scores that `select` uses, -inf past each window.

        For inspection: the result is outside the memory budget, and no other rank takes part.
        With a `grouping`, there is a column for each key.
        """
        device = self.runtime.device
        batch = check_batch(queries, weights, cache, self.grouping.key_windows(windows), device)
        self.grouping.check_cache(cache)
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
        """Inside, `select` also appends its positions to `recorder`."""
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

    def _goes_by_layer(self, reused: Tensor | None) -> bool:
        return bool(self.reuse.shares or self._recorder or self._replay or reused is not None)

    def _run(self, step: IndexerStep, out: Tensor | None) -> Tensor:
        return self.runtime.run(step, out, self._mode)

    def _in_two_levels(
        self,
        step: IndexerStep,
        layer: int | None,
        publish: KeyBlocks | None,
        within: KeyBlocks | None,
    ) -> _Run:
        """Under `sharded`, the ranks take rows in turn."""
        if publish is None:
            return partial(self.runtime.run, WithinStep(step, within))
        if within is not None:
            raise ArgumentError("pass publish or within, not both: blocks come from whole rows")
        if layer is not None and self.reuse.reuses(layer):
            raise ArgumentError(f"layer {layer} reuses a selection, so it has no blocks to publish")
        return partial(PublishingStep(step, publish, self.runtime.device).run, self.runtime)

    def _select_and_finish(
        self,
        step: IndexerStep,
        run: _Run,
        layer: int | None,
        reused: Tensor | None,
        finishing: Finishing,
        may_fuse: bool = False,
    ) -> Tensor:
        """Keys travel, and are kept and recorded. Each rank expands and maps for itself.

        Args:
            may_fuse: the step runs as it is, so its selecting kernel can do that.
        """
        by_layer, checked = self._goes_by_layer(reused), None
        try:
            rows, k = step.result_shape(finishing.out)
            if not finishing.changes_nothing:
                checked = finishing.check(rows, k, self.runtime.device)
        except ArgumentError:
            recalls = self._replay is not None or (layer is not None and self.reuse.reuses(layer))
            if not recalls:
                run(None)  # the other ranks are waiting
            raise
        step.rows, kernels = rows, self.runtime.config.kernels
        if fuses := may_fuse and checked is not None:
            step.expanding = checked and checked.for_kernels(kernels)
        keys = (
            self._select_by_layer(step, run, layer, False, None, reused) if by_layer else run(None)
        )
        if checked is None:
            return keys
        if fuses and step.expanding is None:
            mark_written(checked.out)
            return checked.out
        return checked.write(keys, kernels)

    def _select_by_layer(
        self,
        step: IndexerStep,
        run: _Run,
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
            positions = run(None if slots else out)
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
