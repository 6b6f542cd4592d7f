"""`Step`: one selecting call, in the form in which `TopKRuntime.run` takes it.

A step has three phases. `compute` checks the arguments and does this rank's share of the work. The
runtime then makes the collective. Last, the `Pending` that `compute` returned turns what was
received into the result. A step is built from unchecked arguments, so that a rank with a wrong one
fails inside the runtime, which keeps the group's collectives matched.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import PHASES, RuntimeConfig
from dsa_runtime.errors import ArgumentError
from dsa_runtime.sync.gathered_rows import Sharded
from dsa_runtime.sync.header import MismatchFlag
from dsa_runtime.sync.modes import Broadcast, Replicated, SyncMode
from dsa_runtime.topk.backends.native import NativeBackend
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.registry import Backends, backend_class

Result = TypeVar("Result", covariant=True)
MODES_BY_NAME: dict[str, type[SyncMode]] = {
    "broadcast": Broadcast,
    "sharded": Sharded,
    "replicated": Replicated,
    "auto": Replicated,  # unless dsa_runtime.auto chooses another for a call
}


class StepContext:
    """What a runtime's config and group decide about each of its steps."""

    def __init__(self, config: RuntimeConfig, group: Broadcaster, backends: Backends) -> None:
        self.device: torch.device = group.device
        self.kernels, self._backends = config.kernels, backends
        kind = MODES_BY_NAME[config.sync] if group.size > 1 else Replicated
        self.mode = kind(group.size, group.rank_in_group)
        self.mismatch = MismatchFlag(group.ranks, group.device)
        self.audits = bool(config.audit or config.audit_every)
        self._must_repeat = kind is Replicated and group.size > 1 and not config.allow_drift
        self._sync, self.max_length = config.sync, config.max_length
        # Indices that leave this rank, in a collective or in the audit's digest, must mean the same
        # on every rank. Slots do that only if the ranks share a page table.
        self._sends_slots = config.fuse_topk and (config.shared_page_table or group.size == 1)
        self._keeps_slots = self._sends_slots or (config.fuse_topk and not self.audits)
        native = all(backend_class(config.backend_for(p)) is NativeBackend for p in (None, *PHASES))
        ascending = native and not self._sends_slots
        self.position_bound = (config.max_length or MAX_COLUMNS) if ascending else None
        """Set if the config's backends send ascending positions, which are then below this."""

    def maps_in(self, mode: SyncMode) -> bool:
        """Whether the top-k may write cache slots in `mode`. Otherwise it writes positions."""
        return self._sends_slots if mode.communicates else self._keeps_slots

    def check_width(self, name: str, width: int) -> None:
        """Refuse an argument of which a selected position might not be below `max_length`."""
        if self.max_length is not None and width > self.max_length:
            raise ArgumentError(
                f"{name} can hold {width:,} keys a row, but the config's max_length is "
                f"{self.max_length:,}: raise max_length, or leave it unset"
            )

    def backend_for(
        self, phase: str | None, named: str | Backend | None = None, merges: bool = False
    ) -> Backend:
        """Return the backend that the caller `named`, or else the config's backend for `phase`."""
        if phase is not None:
            check_phase(phase)
        if named is None:
            backend = self._backends[phase]  # it has passed the start-up rules
        else:
            backend = named if isinstance(named, Backend) else self._backends.named(named)
            if self._must_repeat and not backend.capabilities.repeats:
                raise ArgumentError(
                    f"backend {backend.name!r} does not repeat its bytes, so under sync "
                    f"{self._sync!r} the ranks would drift; use 'native', or sync 'broadcast' or "
                    "'sharded'"
                )
        if merges and not backend.capabilities.exact:
            raise ArgumentError(
                f"backend {backend.name!r} is not exact, so its candidates may miss the best keys "
                "of the whole row; use 'native' for context parallelism"
            )
        return backend


@dataclass(slots=True)
class Pending(ABC, Generic[Result]):
    """A step that has computed this rank's `part`, and waits for the collective of its `mode`."""

    mode: SyncMode
    part: Tensor

    def assemble(self, received: Tensor) -> Tensor:
        """Return the whole selection, as every rank has it. The audit digests this tensor."""
        return received

    @abstractmethod
    def finish(self, selection: Tensor) -> Result:
        """Return this rank's result, which may be mapped through its own page table."""


class Step(ABC, Generic[Result]):
    __slots__ = ()
    mode: SyncMode
    """The runtime's mode, or context parallelism. `mode_for` may refine it for a shape."""

    @abstractmethod
    def result_shape(self) -> tuple[int, int]:
        """Return the `(rows, k)` that ranks exchange, from as few arguments as can tell it."""

    def mode_for(self, rows: int, k: int) -> SyncMode:
        """Return the mode in which a call of this shape runs. Every rank must choose alike."""
        return self.mode

    @abstractmethod
    def compute(self) -> Pending[Result]:
        """Check the arguments, and compute this rank's part."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Describe all that the result depends on besides its shape and the scores.

        It is for `check_calls`, and is called after `compute`. A rank leaves out what it has not
        been told, and each entry is compared among the ranks that have it.
        """


def check_phase(phase: str | None) -> str | None:
    if phase is not None and phase not in PHASES:
        raise ArgumentError(f"phase must be one of {', '.join(PHASES)} or None, got {phase!r}")
    return phase
