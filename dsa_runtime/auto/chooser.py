"""`AutoSync`: chooses each call's mode, from nothing but what all the ranks are sure to agree on.

call                               its size comes from
on the CPU                         its lengths, which the hosts compare
eager, in an engine's step         the lengths that the engine's scheduler gave to every rank
eager, of many rows                its width, which the hosts exchange
eager, of few rows                 nowhere: it replicates, as an exchange takes longer than the call
captured                           its width and its cache's size, which the hosts exchange once
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from dsa_comm import Broadcaster, CommError
from dsa_comm.topology import name_ranks, ranks_by_value
from dsa_runtime.auto.calibration import Calibration, TrialError
from dsa_runtime.auto.costs import CostModel, Costs, Load
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.config.settings import KernelConfig, RuntimeConfig
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexer.request import Request, check_request
from dsa_runtime.kernels.division.shapes import MAX_DIVIDED_ROWS
from dsa_runtime.sync.describing import describe_lengths
from dsa_runtime.sync.errors import PeerError, translate
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.runner import StepRunner
from dsa_runtime.sync.scores_step import ScoresStep
from dsa_runtime.sync.step import StepContext

# `describe` speaks of this k and of rows up to this length, unless the config gives its own.
_USUAL_K, _USUAL_LONGEST = 2048, 1 << 20
# Runtimes that share a group share its measurement.
_CALIBRATED: WeakKeyDictionary[Broadcaster, Costs | str] = WeakKeyDictionary()
_log = logging.getLogger(__name__)


class _Call(NamedTuple):
    most: Load
    """The largest that the call can be, going by the shapes of its arguments."""
    lengths: Tensor


class AutoSync:
    """Creating it is a collective, and so is a choice for which the hosts exchange anything."""

    scheduled: np.ndarray | None = None
    """The lengths of the next call's rows, if one scheduler gave them to all the ranks. They are
    not compared, so ranks that set different ones may wait for each other until the timeout."""

    def __init__(
        self, config: RuntimeConfig, group: Broadcaster, context: StepContext, runner: StepRunner
    ) -> None:
        self._config, self._group, self._runner = config, group, runner
        self._replicated = context.mode
        self.scheduled_mode = context.mode
        """The mode of the latest call that had `scheduled` lengths."""
        self._last_call: tuple[np.ndarray | None, tuple[int, int]] = None, (0, 0)
        self._on_cpu = group.device.type == "cpu"
        if (found := _CALIBRATED.get(group)) is None:
            found = _CALIBRATED[group] = _calibrate(group, config.kernels)
        self.model: CostModel | None = None
        """None if the trial failed, and every call is replicated."""
        if isinstance(found, Costs):
            self.model = CostModel(found, group.size, group.rank_in_group, context.position_bound)
        else:
            self._failure = f"every call is replicated, because the trial failed on {found}"
        level = logging.WARNING if self.model is None else logging.INFO
        _log.log(level, "sync 'auto': %s", self.describe())

    def describe(self) -> str:
        """The costs, and from where on the group divides; or why it never does."""
        if self.model is None:
            return self._failure
        config = self._config
        k, longest = config.topk or _USUAL_K, config.max_length or _USUAL_LONGEST
        return self.model.describe(k, longest, captures=self._group.can_capture())

    def choose(self, call: Request | ScoresStep) -> SyncMode:
        """Return the mode for an indexer's or a runtime's call, which need not be checked."""
        try:
            if isinstance(call, Request):
                return self._choose(call.shape, partial(self._indexer_call, call), scores=False)
            return self._choose(call.result_shape, partial(self._scores_call, call), scores=True)
        except CommError as error:
            raise translate(error) from error

    def _choose(
        self, shape: Callable[[], tuple[int, int]], read: Callable[[], _Call], scores: bool
    ) -> SyncMode:
        model, scheduled = self.model, self.scheduled
        if self._on_cpu and scheduled is None:  # the lengths are compared even if the trial failed
            load = self._agreed_load(read)
            return model.for_known_lengths(load) if model and load else self._replicated
        if model is None:
            return self._replicated
        try:
            rows, k = shape()
            if self._group.capturing():
                least = Load(rows, k, heads=0) if scores else Load(rows, k)
                load = self._agreed_load(read) if any(model.cheap_divisions(least)) else None
                return model.for_graph(load) if load else self._replicated
            if scheduled is not None:
                if scheduled is not self._last_call[0] or (rows, k) != self._last_call[1]:
                    mode = model.for_known_lengths(_with_lengths(read().most, scheduled))
                    self._last_call, self.scheduled_mode = (scheduled, (rows, k)), mode
                return self.scheduled_mode  # a step's layers all get the first one's choice
        except ArgumentError as error:  # this rank cannot tell what the others have chosen
            self._runner.report_absence(self._replicated.call, error)
            raise
        load = self._agreed_load(read) if rows > MAX_DIVIDED_ROWS else None
        return model.for_known_lengths(load) if load else self._replicated

    def _agreed_load(self, read: Callable[[], _Call]) -> Load | None:
        """Exchange the ranks' loads, and return the least.

        A rank whose arguments are wrong goes by the others' loads, and then fails in their mode.
        """
        message: tuple[str, Load] | None
        try:
            load, lengths = read()
            call = f"select(rows={load.rows}, k={load.k})"
            if self._on_cpu:
                load = _with_lengths(load, lengths.numpy())
                call += f" with {describe_lengths(lengths)}"
            message = call, load
        except ArgumentError:
            message = None
        messages = self._group.exchange(message)
        calls = ranks_by_value(self._group.ranks, [each and each[0] for each in messages])
        calls.pop(None, None)
        if len(calls) > 1:
            listed = (f"{name_ranks(ranks)} called {call}" for call, ranks in calls.items())
            raise PeerError(f"the ranks passed different lengths or shapes: {'; '.join(listed)}")
        return min((Load(*each[1]) for each in messages if each), default=None)

    def _indexer_call(self, request: Request) -> _Call:
        request = check_request(request, self._group.device, scores=True)
        (rows, k), (queries, _, cache, windows) = request.shape(), request.batch
        sequences = max(min(len(windows.page_table), rows), 1)
        longest = min(windows.width, cache.pages * PAGE_TOKENS / sequences)
        length = longest - (rows / sequences - 1) / 2  # a sequence's rows are causal
        if request.within is not None:
            length = min(length, request.within.blocks.shape[1] * request.within.size)
        sizes = length * (length > k), sequences, queries.shape[1], cache.key_format.token_bytes
        return _Call(Load(rows, k, *sizes), windows.lengths)

    def _scores_call(self, step: ScoresStep) -> _Call:
        (rows, k), (columns, lengths) = step.result_shape(), step.whole_windows()
        return _Call(Load(rows, k, columns * (columns > k), heads=0), lengths)


def _calibrate(group: Broadcaster, kernels: KernelConfig) -> Costs | str:
    """Return the group's costs, or else which rank failed its trial and why."""
    if group.capturing():
        raise ConfigError("with sync 'auto', a runtime must start before a capture, not inside one")
    with torch.cuda.device(group.device if group.device.type == "cuda" else -1):
        try:
            found: Costs | str = Calibration(group, kernels).run()
        except TrialError as error:
            found = str(error)
        torch.cuda.empty_cache()  # an engine goes on to size its cache by the free memory
    return found


def _with_lengths(load: Load, lengths: np.ndarray) -> Load:
    return load._replace(length=int(lengths[lengths > load.k].sum()) / max(load.rows, 1))
