"""Checks that the ranks of a group make the same calls and hold the same results."""

import logging

import torch
from torch import Tensor

from dsa_comm.broadcaster import Broadcaster
from dsa_comm.errors import DivergenceError, PeerError
from dsa_comm.topology import name_ranks, ranks_by_value

# Odd multipliers with well-mixed bits. int64 products wrap in the same way on every device.
_SCATTER = 0x2545F4914F6CDD1D
_CHAIN = 0x5851F42D4C957F2D
# An audit can leave out a failed call that lies this many calls back. Each takes 8 device bytes.
_REMEMBERED_CALLS = 1 << 17

_log = logging.getLogger(__name__)


def compare_calls(
    group: Broadcaster, call: str, error: str | None, details: dict[str, str] | None = None
) -> None:
    """Raise `PeerError` if another rank has an error or describes its `call` differently.

    A rank that passes an `error` must raise it itself. No rank then starts the collective, so all
    have still made the same number of collectives. Each entry of `details` describes one more
    aspect of the call, and is compared among the ranks that have that entry.
    """
    headers = group.exchange([call, error, details or {}])
    if error is not None:
        return
    failures = ranks_by_value(group.ranks, [text for _, text, _ in headers])
    failures.pop(None)
    if failures:
        listed = (f"on {name_ranks(ranks)}: {text}" for text, ranks in failures.items())
        raise PeerError(f"{call} failed {'; '.join(listed)}")
    aspects = [[described for described, _, _ in headers]]
    for name in dict.fromkeys(name for _, _, own in headers for name in own):
        aspects.append([f"{call} with {own[name]}" if name in own else None for *_, own in headers])
    for descriptions in aspects:
        calls = ranks_by_value(group.ranks, descriptions)
        calls.pop(None, None)
        if len(calls) > 1:
            listed = (f"{name_ranks(ranks)} called {text}" for text, ranks in calls.items())
            raise PeerError(f"the ranks made different calls: {'; '.join(listed)}")


class Audit:
    """A running digest and count of results, kept on the device so that graph replays add to it.

    A call that failed on any rank is left out on all ranks. Its peers may learn of the failure only
    in `compare`, so each rank keeps the terms that its latest calls added to the digest.
    """

    def __init__(self, group: Broadcaster) -> None:
        self._group = group
        self._failed: list[Tensor] = []  # the number of each call that failed here
        with torch.inference_mode(False):
            self._state = torch.zeros(2, dtype=torch.int64, device=group.device)
            self._digest, self._count = self._state
            self._terms = self._state.new_zeros(_REMEMBERED_CALLS)

    def record(self, result: Tensor | None) -> None:
        """Add an int32 result to the digest, which depends on the order of values and of calls.

        None stands for a call that failed on this rank.
        """
        if result is None:
            self._failed.append(self._count.clone())
            term = torch.zeros_like(self._count)
        else:
            items = torch.arange(1, result.numel() + 1, device=result.device)
            items.bitwise_left_shift_(32).add_(result.reshape(-1)).mul_(_SCATTER)
            term = items.bitwise_xor_(items >> 32).mul_(_CHAIN).sum().to(self._state.device)
        self._terms.put_(self._count % _REMEMBERED_CALLS, term)
        torch.add(term, self._digest, alpha=_CHAIN, out=self._digest)
        self._count.add_(1)

    def compare(self) -> int:
        """Compare what was recorded since the last comparison, and return how many calls that is.

        A collective that waits for the current stream. Raises `DivergenceError` on every rank.
        """
        self._group.synchronize()
        mine, failed_here = self._state.tolist(), [int(call) for call in self._failed]
        self._state.zero_()
        self._failed.clear()
        states = self._group.exchange({"audit": mine, "failed": failed_here})
        if not all(isinstance(state, dict) and "audit" in state for state in states):
            raise PeerError("the ranks made different calls: only some of them began an audit")
        if failed := {call for state in states for call in state["failed"]}:
            mine = self._without(failed, *mine)
            states = self._group.exchange({"audit": mine})
        holders = ranks_by_value(self._group.ranks, [tuple(state["audit"]) for state in states])
        if len(holders) == 1:
            return int(mine[1])
        majority = max(holders.values(), key=len)  # in a draw, the leader's value
        outliers = tuple(rank for rank in self._group.ranks if rank not in majority)
        listed = (
            f"{name_ranks(ranks)}: {count} calls, digest {digest % 2**64:016x}"
            for (digest, count), ranks in holders.items()
        )
        raise DivergenceError(
            f"{name_ranks(outliers)} diverged from {name_ranks(majority)} since the last audit "
            f"({'; '.join(listed)})",
            outliers,
        )

    def _without(self, failed: set[int], digest: int, count: int) -> list[int]:
        """The digest and the count, had the calls numbered in `failed` added nothing."""
        calls = [call for call in failed if call < count]
        if calls and count - min(calls) > _REMEMBERED_CALLS:
            _log.warning(
                "this audit compares only the number of calls: one failed over %d calls ago",
                _REMEMBERED_CALLS,
            )
            return [0, count - len(calls)]
        terms = self._terms[[call % _REMEMBERED_CALLS for call in calls]].tolist()
        for call, term in zip(calls, terms, strict=True):
            digest -= term * pow(_CHAIN, count - 1 - call, 2**64)
        return [digest % 2**64, count - len(calls)]
