"""`TopKRuntime`: one selection, held by every rank of a group."""

from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from dsa_comm import CommError
from dsa_comm.agreement import compare_calls
from dsa_comm.topology import describe_group
from dsa_runtime.arguments import as_tensor, check_integer
from dsa_runtime.auto.chooser import AutoSync
from dsa_runtime.config.limits import MAX_ROWS
from dsa_runtime.config.settings import RuntimeConfig, as_config
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.sync.context_parallel import ContextParallel
from dsa_runtime.sync.errors import translate
from dsa_runtime.sync.runner import StepRunner
from dsa_runtime.sync.scores_step import ScoresStep, SlicedScoresStep
from dsa_runtime.sync.startup import Startup
from dsa_runtime.sync.step import Result, Step, StepContext
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.request import numbers_of
from dsa_runtime.topk.run import repeat_selection
from dsa_runtime.tracing import between_graphs, mark_written


class TopKRuntime:
    """Selects once for a group of ranks, so that all of them hold the same indices.

    Creating it and its selecting, broadcasting and auditing methods are collectives: the ranks of
    a group call them in the same order, from one thread at a time.

    Args:
        config: the settings. By default they are `RuntimeConfig.from_environment()`.
        group: a `ProcessGroup`, an engine's coordinator or another runtime's `group`; only its
            members take part, and it is never destroyed. By default, torchrun's job is split by
            `config.tp` and `config.dp`, and torch.distributed is started on gloo if need be.
            Outside torchrun, the default is a group of one.
        relay_errors: an error that spoils the other ranks' results raises `PeerError` on them.
            Pass False only if you tell them yourself: they then just get rows of -1.
    """

    def __init__(
        self, config: RuntimeConfig | None = None, group: Any = None, *, relay_errors: bool = True
    ) -> None:
        config = RuntimeConfig.from_environment() if config is None else as_config(config)
        self.config = config
        with ExitStack() as cleanup:
            startup = Startup(config, cleanup)
            try:
                placement = startup.form_groups() if group is None else startup.adopt(group)
                self.topology, self.group_index, self.group, self._shares_gpu = placement
                self.context = context = StepContext(config, self.group, startup.backends)
                self._runner = StepRunner(config, self.group, context.mismatch, relay_errors)
                self.auto: AutoSync | None = None
                if config.sync == "auto" and self.group.size > 1:
                    self.auto = AutoSync(config, self.group, context, self._runner)
            except CommError as error:
                raise translate(error) from error
            self._cleanup = cleanup.pop_all()
        self.rank_in_group = self.group.rank_in_group
        self.rank = self.group.ranks[self.rank_in_group]
        self.is_leader = self.rank_in_group == 0
        self.device = self.group.device
        self._embedded, self._closed = group is not None, False
        checked = config.max_length is not None or (config.check_calls and self.group.size > 1)
        self._is_plain = context.maps_in(context.mode) and not (context.audits or checked)

    @property
    def needs_scores(self) -> bool:
        """Whether this rank reads scores: all do but the followers under `broadcast`."""
        return self.context.mode.needs_scores

    def own_rows(self, rows: int) -> slice:
        """The rows, of a batch of `rows`, whose scores this rank reads."""
        return self.context.mode.own_rows(check_integer("rows", rows, 0, MAX_ROWS))

    def run(self, step: Step[Result]) -> Result:
        """Run one of dsa-runtime's own steps, such as the indexer's, across the group."""
        try:
            self._check_open()
            return self._runner.run(step)
        except CommError as error:
            raise translate(error) from error

    @between_graphs
    def select(
        self,
        scores: Tensor | None,
        lengths: Tensor | None,
        k: int,
        *,
        rows: int | None = None,
        phase: str | None = None,
        row_starts: Tensor | None = None,
        tie_break: str | None = None,
        backend: str | Backend | None = None,
        out: Tensor | None = None,
        keep_first: int = 0,
        keep_last: int = 0,
        page_table: Tensor | None = None,
        page_size: int = 64,
        table_rows: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """`select_topk` for the whole group, mapped with this rank's own table or offsets.

        With `rows`, the size of the whole batch, `scores` may hold just `own_rows(rows)`, or be
        None if there are none. The other tensors always cover the whole batch. `phase`
        ("prefill", "decode" or "speculative") picks that phase's backend.
        """
        tie_break = self.config.tie_break if tie_break is None else tie_break
        tensors = scores, lengths, row_starts, out, page_table, table_rows, offsets
        numbers = numbers_of(k, tie_break, keep_first, keep_last, page_size, True)
        context, mode = self.context, self.context.mode
        if self.auto is not None:
            mode = self.auto.choose(ScoresStep(context, mode, tensors, numbers, rows))
        # With nothing to exchange or compare, a call of a known layout is only its launch.
        if self._is_plain and not mode.communicates and backend is None and rows is None:
            self.check()
            if (done := repeat_selection(context.backend_for(phase), tensors, numbers)) is not None:
                if out is not None:
                    mark_written(done)
                return done
        return self.run(ScoresStep(context, mode, tensors, numbers, rows, phase, backend))

    @between_graphs
    def select_context_parallel(
        self,
        scores: Tensor,
        lengths: Tensor,
        k: int,
        *,
        first_column: int | None = None,
        interleave: int | None = None,
        phase: str | None = None,
        row_starts: Tensor | None = None,
        tie_break: str | None = None,
        out: Tensor | None = None,
        keep_first: int = 0,
        keep_last: int = 0,
        page_table: Tensor | None = None,
        page_size: int = 64,
        table_rows: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """Select over whole rows when `scores` is this rank's slice of their columns.

        Pass `first_column` if the slice is one run that starts there, or `interleave` if blocks of
        that many columns are given to the ranks in turn. Everything else, the result included,
        refers to the whole row and is as in `select`. The sync mode plays no part.
        """
        tie_break = self.config.tie_break if tie_break is None else tie_break
        tensors = scores, lengths, row_starts, out, page_table, table_rows, offsets
        numbers = numbers_of(k, tie_break, keep_first, keep_last, page_size, True)
        mode = ContextParallel(self.group.size, self.rank_in_group, first_column, interleave)
        return self.run(SlicedScoresStep(self.context, mode, tensors, numbers, phase=phase))

    @between_graphs
    def broadcast(self, indices: Tensor) -> Tensor:
        """Overwrite `indices` with the leader's, in place and in any sync mode, and return it."""
        try:
            self._check_open()
            try:
                indices = as_tensor("indices", indices, written=True)
                if not (indices.device == self.device or indices.is_cpu):
                    raise ArgumentError(
                        f"indices must be a tensor on {self.device}, got {indices.device}"
                    )
            except ArgumentError as error:
                self._runner.report_absence("broadcast", error)
                raise
            if self._runner.compares_calls():
                kind = f"{indices.dtype} on {indices.device.type}"
                compare_calls(self.group, f"broadcast(shape={list(indices.shape)}, {kind})", None)
            self.group.broadcast(indices)
            self.context.mismatch.raise_if_set()
            self.group.raise_reports()
        except CommError as failure:
            raise translate(failure) from failure
        return indices

    @between_graphs
    def audit(self) -> int:
        """Compare the group's selections since the last audit, replays included; return how many.

        Waits for the current stream. Raises `DivergenceError` on every rank if they differ.
        """
        if self._runner.audit is None:
            raise ConfigError("audit() needs a runtime with RuntimeConfig(audit=True)")
        try:
            self._check_open()
            return self._runner.audit.compare()
        except CommError as error:
            raise translate(error) from error

    @between_graphs
    def watch(self) -> None:
        """Call after a graph replay to put it under the timeout, as eager calls always are."""
        self.group.watch()

    @between_graphs
    def synchronize(self) -> None:
        """Wait for the current stream, replays included, for at most the timeout; then `check`."""
        try:
            self.group.synchronize()
        except CommError as error:
            raise translate(error) from error
        self.check()

    def check(self) -> None:
        """Raise `GroupError` if the group is lost, or a call failed or differed on another rank.

        It never waits, so on a GPU it knows only of calls that have run.
        """
        try:
            self._check_open()
            self.context.mismatch.raise_if_set()
            self.group.raise_reports()
        except CommError as error:
            raise translate(error) from error

    def describe(self) -> str:
        """The device, the groups, the sync mode, and the transport with the reason for it.

        Under "auto", it also gives the measured costs, and from where on the group divides a call.
        """
        device = str(self.device)
        if self.device.type == "cuda":
            sharing = ", shared between ranks" if self._shares_gpu else ""
            device += f" ({torch.cuda.get_device_name(self.device)}{sharing})"
        elif self.config.device == "auto":
            device += " (no GPU found)"
        groups = describe_group(self.group.ranks) if self._embedded else self.topology.describe()
        costs = "" if self.auto is None else f"\nauto: {self.auto.describe()}"
        return (
            f"device {device}; groups {groups}; backend {self.config.backend}; "
            f"sync {self.config.sync}\ntransport {self.group.describe()}{costs}"
        )

    def close(self) -> None:
        """Free what this runtime created, and nothing else. It is safe to call this again."""
        self._closed = True
        self._cleanup.close()

    def __enter__(self) -> "TopKRuntime":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Close the runtime. A failure of the last calls, which no call has raised, is raised."""
        try:
            if kind is None and not self._closed:
                self.group.check_last_calls()
                self.context.mismatch.raise_if_set()
        except CommError as failure:
            raise translate(failure) from failure
        finally:
            self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise CommError("the runtime is closed")
        self.group.check_alive()
