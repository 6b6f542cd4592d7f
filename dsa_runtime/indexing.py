"""`Indexer`: queries, weights and a key cache in; indices out, on every rank of a group."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dsa_runtime.arguments import check_integer
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.batch import check_batch
from dsa_runtime.indexer.history import History
from dsa_runtime.indexer.key_blocks import KeyBlocks
from dsa_runtime.indexer.planner import Planner, score_in_chunks
from dsa_runtime.indexer.request import Output, Request
from dsa_runtime.indexer.scorers.registry import create_scorer
from dsa_runtime.indexer.step import IndexerStep, OutputWriter, Selected
from dsa_runtime.recordings.recorder import Recorder, Replay
from dsa_runtime.reuse import LayerReuse
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.topk.request import Rules, check_rules
from dsa_runtime.tracing import between_graphs


class Indexer:
    """Scores cached keys against each query row, and selects the best `k` through a runtime.

    Args:
        runtime: its group, sync mode, backend and device are used. It stays yours to close.
        k: from 1 to 8,192.
        memory_budget: the most bytes of scratch that a call takes. It never changes a result.
        reuse: the layers that take an earlier layer's selection. By default every layer selects.
        scorer: "native", or "deep_gemm" for that library's kernels.
        tie_break, keep_first, keep_last: as in `select_topk`.
        grouping: for keys that stand for several tokens. Windows then count tokens, while `k` and
            forced keys count keys. By default each token has its own key.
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
        self._budget = check_integer("memory_budget", memory_budget, 1, 2**62)
        self.runtime, self.k, self.reuse = runtime, k, reuse or LayerReuse()
        config = runtime.config
        tie_break = config.tie_break if tie_break is None else tie_break
        self._rules = Rules(k, tie_break, keep_first, keep_last)
        self._scorer = create_scorer(scorer, runtime.device, config.kernels)
        self._planner = Planner(runtime.context, config, self._scorer, self._budget)
        self._history = History(self.reuse, runtime.device)
        communicates = runtime.context.mode.communicates or runtime.auto is not None
        self._may_send_slots = config.shared_page_table and communicates
        self._expands, self._has_tail = self.grouping.expands, self.grouping.longest_tail > 0

    @property
    def kept(self) -> Tensor | None:
        """The positions that the next layer reuses, if it does. A pipeline stage sends them on."""
        return self._history.kept.positions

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
                If None, every head has the weight 1.
            cache: holds every key of the windows, the rows' own too.
            windows: from the cache, or your own.
            layer: needed to reuse, record or replay.
            k, keep_first, keep_last: for this call only.
            rows: the number of rows, for a rank or a layer that scores nothing. That one may then
                pass None for the queries, the weights, the cache and the windows.
            slots: return cache slots, through this rank's `windows`, instead of token positions.
            out: int32 `[rows, k]` to write into.
            phase: as in `TopKRuntime.select`.
            reused: for a reusing layer whose source ran elsewhere, that indexer's `kept`.
            slot_table, slot_page_size: with `slots`, the attention's page table, if it is not that
                of `windows`. It has the same rows. Expanded pooled keys need it.
            publish: also write each row's best blocks of keys to this object. Every rank passes it.
            within: select only among the keys of these blocks. Every rank passes it.

        Returns:
            int32 `[rows, k]`, as from `select_topk`; or `grouping.result_width(k)` columns.
        """
        if publish is not None and layer is not None and self.reuse.reuses(layer):
            raise ArgumentError(f"layer {layer} reuses a selection, so it has no blocks to publish")
        tokens = windows.lengths if self._has_tail and isinstance(windows, Windows) else None
        output = Output(out, slots, slot_table, slot_page_size, self._expands, tokens)
        batch = queries, weights, cache, self.grouping.key_windows(windows)
        rules = self._rules_of_call(k, keep_first, keep_last)
        request = Request(*batch, rules, self.grouping, output, rows, phase, publish, within)
        return self._select(request, self.runtime.context.mode, layer, reused)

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
        grouping, group = self.grouping, self.runtime.group
        request = Request(
            *(queries, weights, my_cache, my_windows),
            self._rules_of_call(k, keep_first, keep_last),
            grouping,
            Output(out, expands=self._expands, tokens=lengths if self._has_tail else None),
            phase=phase,
            whole_lengths=grouping.key_lengths(lengths),
            interleave=interleave,
        )
        mode = ContextParallel(group.size, group.rank_in_group, None, interleave)
        return self._select(request, mode, layer, reused)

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
            lengths = windows.mapping.cut(windows.lengths)
            for rows, scores in score_in_chunks(batch, self._scorer, self._budget, 0):
                result[rows].copy_(scores).masked_fill_(columns >= lengths[rows, None], -torch.inf)
        return result

    @contextmanager
    def recording(self, recorder: Recorder) -> Iterator[Recorder]:
        """Inside this block, `select` also appends its positions to `recorder`."""
        self._check_attached("recorder", recorder, Recorder)
        history = self._history
        before, history.recorder = history.recorder, recorder
        try:
            yield recorder
        finally:
            history.recorder = before

    @contextmanager
    def replaying(self, replay: Replay) -> Iterator[Replay]:
        """Inside this block, `select` returns recorded positions.

        It neither scores nor communicates, unless `replay` was made with `overlap=True`.
        """
        self._check_attached("replay", replay, Replay)
        history = self._history
        history.kept.drop()
        before, history.replay = history.replay, replay
        try:
            with replay.expecting_use(history.reuse.source):
                yield replay
        finally:
            history.replay = before

    def _select(
        self, request: Request, mode: SyncMode, layer: int | None, reused: Tensor | None
    ) -> Tensor:
        history = self._history
        if layer is not None and self._may_send_slots:
            # Some ranks may be recording, and all must send the same thing, so all send positions.
            request = request._replace(output=request.output._replace(keeps_positions=True))
        if (layer := history.check_layer(layer, reused)) is None:
            return self._run(request, mode).result
        if history.provides(layer):
            own, replay = None, history.replay
            if replay is not None and replay.measures_overlap and not history.reuse.reuses(layer):
                own = self._own_positions(request, mode)
            writer = OutputWriter(self._planner, request)  # checked before a replay moves on
            positions = history.recall(layer, request, reused, own)
            result = writer.write(positions)
        else:
            history.kept.drop()  # so that no layer reuses an older selection if this call fails
            if history.needs_positions(layer):
                request = request._replace(output=request.output._replace(keeps_positions=True))
            result, positions = self._run(request, mode)
        history.remember(layer, positions, request)
        return result

    def _own_positions(self, request: Request, mode: SyncMode) -> Tensor:
        """What a replayed layer would have selected."""
        try:
            return self._run(request.for_positions(), mode).result
        except ArgumentError as error:
            raise ArgumentError(f"the replay has overlap=True, so it scores: {error}") from None

    def _run(self, request: Request, mode: SyncMode) -> Selected:
        """Select across the group.

        Ranks exchange positions of keys. If this rank's result is made from them in a tensor of its
        own, that is a second call, so that a mistake in it does not spoil the other ranks' results.
        """
        if not mode.communicates and self.runtime.auto is not None:
            mode = self.runtime.auto.choose(request)
        if not (mode.communicates and request.has_own_output):
            return self.runtime.run(IndexerStep(self._planner, mode, request))
        positions, _ = self.runtime.run(IndexerStep(self._planner, mode, request.for_positions()))
        return Selected(OutputWriter(self._planner, request).write(positions), positions)

    def _rules_of_call(self, k: int | None, keep_first: int | None, keep_last: int | None) -> Rules:
        own = self._rules
        if k is None and keep_first is None and keep_last is None and self.k == own.k:
            return own
        return Rules(
            self.k if k is None else k,
            own.tie_break,
            own.keep_first if keep_first is None else keep_first,
            own.keep_last if keep_last is None else keep_last,
        )

    def _check_attached(self, name: str, given: Recorder | Replay, kind: type) -> None:
        if not isinstance(given, kind):
            raise ArgumentError(f"{name} must be a {kind.__name__}, got {type(given).__name__}")
        if given.device != self.runtime.device:
            raise ArgumentError(
                f"{name} is on {given.device}, but the indexer is on {self.runtime.device}"
            )
