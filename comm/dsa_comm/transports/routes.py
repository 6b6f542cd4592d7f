"""Opens the transports that a group's ranks agree on, warms them up, and aborts or frees them."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from dsa_comm.bootstrap.control import Control
from dsa_comm.bootstrap.members import Members, startup_seconds
from dsa_comm.driver import LiveGraphs, ignore_other_threads_captures
from dsa_comm.errors import CommError, SetupError
from dsa_comm.transports.base import GroupSetup, Transport
from dsa_comm.transports.choice import Offer, choose, make_offer
from dsa_comm.transports.process_group import GlooTransport
from dsa_comm.transports.registry import AUTO, DEFAULT, transport_class
from dsa_comm.waiting import call_within, keep_until_exit

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
# NCCL connects on first use, and small and large messages take different paths.
_WARM_UP_SIZES = (4, 1 << 18)
# How long closing waits for the other ranks, and then for NCCL, before it leaks the communicator.
_CLOSE_SECONDS = 10.0


class GroupRoutes:
    """A group's open transports: `host` for CPU tensors, `eager` and `captured` for `device`."""

    def __init__(
        self,
        members: Members,
        control: Control,
        device: torch.device,
        wanted: str,
        timeout: float,
        check: Callable[[], None],
    ) -> None:
        self._members, self._control, self._device = members, control, device
        self._seconds = startup_seconds(timeout)
        self._owned: list[Transport] = []
        self._aborted = False
        self._graphs = LiveGraphs()
        exchange = partial(control.exchange, timeout=self._seconds)
        setup = GroupSetup(members, device, timeout, wanted != AUTO, exchange)
        offers = [Offer(*offer) for offer in exchange(make_offer(wanted, setup))]
        self.choice = choose(members.ranks, offers)
        theirs = members.backend_for("cpu") == "gloo"
        gloo = members.process_group if theirs else members.open_gloo("data", timeout)
        self._gloo = GlooTransport(gloo, members.size, timeout, check)
        try:
            self.eager = self.captured = self._open(self.choice.eager, setup)
            if self.choice.captured != self.choice.eager:
                self.captured = self._open(self.choice.captured, setup)
        except BaseException:
            self.abort()
            raise
        self.host = self.eager if device.type == "cpu" else self._gloo

    def for_capture(self) -> Transport:
        """The transport for the capture that the current stream is making."""
        if not self.captured.can_capture:
            what, remedy = f"transport {self.captured.name!r}", "use 'auto'"
            if self.captured is self._gloo:
                what, remedy = "a gloo group", "pass a NCCL group"
            raise SetupError(
                f"{what} cannot be captured in a CUDA graph; {remedy}, "
                "or keep this call outside the capture"
            )
        self._graphs.note_capture(torch.cuda.current_stream(self._device).cuda_stream)
        return self.captured

    def abort(self) -> None:
        """End our communicators' kernels. On threads, as NCCL's abort blocks while graphs exist."""
        self._aborted = True
        for transport in self._owned:
            work = partial(self._on_device, transport.abort)
            threading.Thread(target=work, name="dsa_comm abort", daemon=True).start()

    def close(self, idle: bool) -> None:
        """Free our communicators if all ranks are `idle` and no graph still refers to them."""
        self._gloo.release()
        if not self._owned or self._aborted:
            return
        vote = "free" if idle and not self._graphs.any_alive() else "keep"
        try:
            if all(each == "free" for each in self._control.exchange(vote, _CLOSE_SECONDS)):
                for transport in self._owned:
                    release = partial(self._on_device, transport.release)
                    call_within(_CLOSE_SECONDS, f"freeing {transport.name}", release)
                return
            _log.info("NCCL's memory is kept until the process exits: a CUDA graph still uses it")
        except RuntimeError as error:
            _log.warning("NCCL's memory is kept until the process exits: %s", error)

    def _open(self, name: str, setup: GroupSetup) -> Transport:
        if name == DEFAULT and not (self._device.type == "cuda" and self._members.on_nccl):
            return self._gloo

        def start() -> Transport:
            transport = transport_class(name).open(setup)
            if transport.owned:
                keep_until_exit(transport)  # only `close` can tell when freeing is safe
                self._owned.append(transport)
            self._warm(transport)
            return transport

        try:
            with self._members.connecting(name):
                return call_within(self._seconds, "connecting", partial(self._on_device, start))
        except RuntimeError as error:
            raise CommError(f"the {name} transport did not start: {error}") from error

    def _warm(self, transport: Transport) -> None:
        """Make the first collectives now, outside any capture, and see that data arrives."""
        size, index = self._members.size, self._members.index
        for entries in _WARM_UP_SIZES:
            part = torch.full((entries,), index + 1, dtype=torch.int32, device=self._device)
            gathered: Tensor = part.new_zeros(size * entries)
            transport.all_gather(gathered, part)
            transport.broadcast(part, 0)
            transport.all_reduce(part, size)
            if gathered[::entries].tolist() != list(range(1, size + 1)) or int(part[-1]) != size:
                raise CommError("it delivered wrong data in its first collectives")

    def _on_device(self, action: Callable[[], _T]) -> _T:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            ignore_other_threads_captures()
        return action()
