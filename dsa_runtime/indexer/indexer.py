"""`Indexer`: queries, weights and a key cache in; indices out, on every rank of a group."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.batch import Chunks, check_batch
from dsa_runtime.indexer.reuse import MAX_LAYER, LayerReuse
from dsa_runtime.indexer.scorers.deep_gemm import DeepGemmScorer
from dsa_runtime.indexer.scorers.native import NativeScorer, Scorer
from dsa_runtime.indexer.selecting import Refuse, ScoreAndSelect
from dsa_runtime.indexer.tape import SelectionSink, SelectionSource
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.settings.limits import MAX_K, MAX_ROWS
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import Selection, check_selection, prepare_output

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
        no_scores = torch.empty(0, 0, dtype=torch.float32, device="cpu")
        check_selection(Selection(no_scores, None, k, None, tie_break, keep_first, keep_last))
        check_integer("memory_budget", memory_budget, 1, 2**62)
        self.runtime, self.k, self.reuse = runtime, k, reuse or LayerReuse()
        self._chunks = Chunks(_scorer(scorer, runtime), memory_budget, runtime.config.kernels)
        self._rules = {"tie_break": tie_break, "keep_first": keep_first, "keep_last": keep_last}
        self._kept: tuple[int, Tensor] | None = None  # a layer and its positions, for reuse
        self._recorder: SelectionSink | None = None
        self._replay: SelectionSource | None = None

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
    ) -> Tensor:
        """The best `k` tokens of each row's window. A collective, unless it reuses or replays.

        On a GPU it never waits for the device and can be captured, unless it replays.

        Args:
            queries: `[rows, heads, 128]` after RoPE, with 16, 32 or 64 heads. Floats are quantised
                as the cache's keys are. FP8 e4m3 is used as it is.
            weights: `[rows, heads]`. With FP8 queries, they include the queries' scales.
            cache: holds every key of the windows, the rows' own too.
            windows: from the cache, or your own.
            layer: needed to reuse, record or replay.
            k: for this call only.
            rows: a rank or layer that scores nothing may pass None for the four above, and this.
            slots: return cache slots, through this rank's `windows`, instead of token positions.
            out: int32 `[rows, k]` to write into.
            phase: as in `TopKRuntime.select`.

        Returns:
            int32 `[rows, k]`, as from `select_topk`.
        """
        k = self.k if k is None else k
        given = queries, weights, cache, windows
        if not (self.reuse.shares or self._recorder or self._replay):
            return self._compute(given, rows, k, slots, out, phase)
        if layer is None:
            raise ArgumentError("pass layer: this indexer reuses, records or replays by layer")
        check_integer("layer", layer, 0, MAX_LAYER)
        device = self.runtime.device
        if self._replay is not None or self.reuse.reuses(layer):
            rows = _count_rows(rows, queries, windows, out)
            check_integer("k", k, 1, MAX_K)
            out = prepare_output(out, rows, k, device)
            if slots or (self._replay is not None and windows is not None):
                check_windows(windows, rows, device, None)  # before a replay moves on
            out.copy_(self._recall(layer, rows, k, windows))
        else:
            self._kept = None
            out = self._compute(given, rows, k, False, out, phase)
            if self.reuse.is_reused(layer):
                self._kept = layer, out.clone()
            if slots:
                check_windows(windows, len(out), device, None)
        if self._recorder is not None:
            self._recorder.record(layer, out)
        if slots and windows is not None:
            map_positions(out, windows.mapping, self.runtime.config.kernels)
        return out

    def scores(
        self, queries: Tensor, weights: Tensor, cache: PagedKeyCache, windows: Windows
    ) -> Tensor:
        """The float32 `[rows, windows.width]` scores that `select` uses, -inf past each window.

        For inspection: the result is outside the memory budget, and no other rank takes part.
        """
        device = self.runtime.device
        batch = check_batch(queries, weights, cache, windows, device)
        result = torch.empty(len(queries), windows.width, dtype=torch.float32, device=device)
        if result.numel():
            columns = torch.arange(windows.width, device=device)
            for rows, part, scores in self._chunks.score(batch, self._chunks.allocate(batch), 0):
                outside = columns >= part.lengths[:, None]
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

    def _compute(
        self,
        given: tuple[Tensor | None, Tensor | None, PagedKeyCache | None, Windows | None],
        rows: int | None,
        k: int,
        slots: bool,
        out: Tensor | None,
        phase: str | None,
    ) -> Tensor:
        runtime, device = self.runtime, self.runtime.device
        try:
            rows = _count_rows(rows, given[0], given[3], out)
        except ArgumentError:
            with suppress(ArgumentError):  # it cannot tell the shape either, and tells the group
                runtime.select(None, None, k, rows=rows)
            raise
        own = runtime.own_rows(rows)
        scores = lengths = None
        backend: ScoreAndSelect | None = None
        options: dict[str, Any] = {"rows": rows, "out": out, "phase": phase, **self._rules}
        try:
            if range(rows)[own]:
                batch = check_batch(*given, device)
                if len(batch.queries) != rows:
                    raise ArgumentError(f"rows is {rows}, but queries has {len(batch.queries)}")
                selector = runtime._backends.pick(phase, None)
                backend = ScoreAndSelect(selector, self._chunks, batch.take(own))
                scores, lengths = backend.stand_in(rows), batch.windows.lengths
            if slots:
                options |= check_windows(given[3], rows, device, None).mapping._asdict()
        except Exception as error:  # the others are in the collective, so join it before raising
            stand_in = torch.empty(rows, 0, dtype=torch.float32, device=device)
            runtime.select(stand_in, None, k, backend=Refuse(runtime.config, error), **options)
            raise
        return runtime.select(scores, lengths, k, backend=backend, **options)

    def _recall(self, layer: int, rows: int, k: int, windows: Windows | None) -> Tensor:
        if self._replay is not None:
            return self._replay.next(layer, rows, k, None if windows is None else windows.lengths)
        source = self.reuse.source(layer)
        if self._kept is None or self._kept[0] != source:
            raise ArgumentError(
                f"layer {layer} reuses the selection of layer {source}, "
                "which is not the last that was made; run the layers in order"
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


def _scorer(name: str, runtime: TopKRuntime) -> Scorer:
    if name == "native":
        return NativeScorer(runtime.config.kernels)
    if name == "deep_gemm":
        return DeepGemmScorer(runtime.device)
    raise ConfigError(f"scorer must be 'native' or 'deep_gemm', got {name!r}")


def _count_rows(rows: int | None, queries: object, windows: object, out: object) -> int:
    if rows is not None:
        check_integer("rows", rows, 0, MAX_ROWS)
        return rows
    lengths = windows.lengths if isinstance(windows, Windows) else None
    for values, dimensions in ((lengths, 1), (queries, 3), (out, 2)):
        if isinstance(values, Tensor) and values.dim() == dimensions:
            return len(values)
    raise ArgumentError(
        "pass windows (a Windows with lengths of shape [rows]), or rows if nothing is scored here"
    )
