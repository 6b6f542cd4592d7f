"""Keeps the ranks' collectives matched when a call raises on only some of them."""

from typing import Any

from dsa_comm import Broadcaster
from dsa_comm.agreement import compare_calls
from dsa_runtime.sync.errors import describe_error
from dsa_runtime.sync.modes import SyncMode


class Lockstep:
    """What a rank owes the others before a collective, whether or not its own part went well."""

    def __init__(self, group: Broadcaster, check_calls: bool, relay_errors: bool) -> None:
        self._group = group
        self._relay_errors = relay_errors
        self.check_calls = check_calls and group.size > 1

    def compare(self, call: str, error: Exception | None = None) -> bool:
        """With `check_calls`, outside a capture, compare headers and return True."""
        if not self.check_calls or self._group.capturing():
            return False
        compare_calls(self._group, call, None if error is None else describe_error(error))
        return True

    def skip(self, error: Exception) -> None:
        """This rank cannot join the collective, as it does not know the shape."""
        if self._relay_errors:
            self._group.report(describe_error(error), joining=False)

    def recover(self, error: Exception, mode: SyncMode[Any], shape: tuple[int, int] | None) -> None:
        """Join with empty rows. If this rank computes any, the others' results are spoilt."""
        if shape is None:
            self.skip(error)
            return
        if not shape[0]:
            return
        try:
            part = mode.blank(*shape)
        except RuntimeError:  # out of memory even for that
            self.skip(error)
            return
        if self._relay_errors:
            self._group.report(describe_error(error) if mode.needs_scores else None, joining=True)
        mode.exchange(part)
