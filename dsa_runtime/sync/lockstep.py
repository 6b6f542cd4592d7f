"""Keeping a group in step when a call fails on some of its ranks."""

from typing import Protocol

from torch import Tensor

from dsa_comm import Broadcaster
from dsa_comm.agreement import compare_calls
from dsa_runtime.arguments import check_integer
from dsa_runtime.errors import ArgumentError
from dsa_runtime.settings.limits import MAX_K, MAX_ROWS
from dsa_runtime.sync.errors import describe_error


class Collective(Protocol):
    def blank(self, rows: int, k: int) -> Tensor: ...

    def share(self, part: Tensor, out: Tensor | None) -> None: ...


def result_shape(
    scores: Tensor | None, lengths: Tensor | None, k: int, rows: int | None, out: Tensor | None
) -> tuple[int, int]:
    """`(rows, k)` from whichever arguments tell it. A rank that knows this can always join."""
    if rows is not None:
        check_integer("rows", rows, 0, MAX_ROWS)
    elif isinstance(scores, Tensor) and len(shape := scores.shape) == 2:
        rows = shape[0]
    elif isinstance(lengths, Tensor) and lengths.dim() == 1:
        rows = lengths.shape[0]
    elif isinstance(out, Tensor) and out.dim() == 2:
        rows = out.shape[0]
    elif scores is None:
        raise ArgumentError("with scores=None, pass rows so that the result's shape is known")
    else:
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ArgumentError(f"scores must be a tensor of shape [rows, cols], got {got}")
    if type(k) is not int or not 0 < k <= MAX_K:
        check_integer("k", k, 1, MAX_K)
    return rows, k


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

    def recover(
        self, error: Exception, step: Collective, shape: tuple[int, int] | None, contributes: bool
    ) -> None:
        """Join with empty rows. If this rank `contributes`, the others' results are spoilt."""
        if shape is None:
            self.skip(error)
            return
        if not shape[0]:
            return
        try:
            part = step.blank(*shape)
        except RuntimeError:  # out of memory even for that
            self.skip(error)
            return
        if self._relay_errors:
            self._group.report(describe_error(error) if contributes else None, joining=True)
        step.share(part, None)
