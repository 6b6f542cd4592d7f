"""A group's transports from start to end: agreed, opened, warmed, and aborted or freed."""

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
from dsa_comm.transports import cupy_nccl, process_group, pynccl
from dsa_comm.transports.base import Transport
from dsa_comm.transports.choice import Choice, Offer, choose
from dsa_comm.waiting import call_within, keep_until_exit

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
# NCCL connects on first use, and small and large messages take different paths.
_WARM_ENTRIES = (4, 1 << 18)
# How long closing waits for the other ranks, and then for NCCL, before it leaves NCCL be.
_CLOSE_SECONDS = 10.0


class Routes:
    """`host` carries CPU tensors; `eager` and `captured` carry those on `device`."""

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
        self._patience = startup_seconds(timeout)
        self._owned: list[Transport] = []
        self._aborted = False
        self._graphs = LiveGraphs()
        theirs = members.process_group
        on_gpu = "nccl" if theirs is None else process_group.backend_for(theirs, "cuda")
        self.choice = self._agree(wanted, on_gpu)
        gloo = theirs
        if theirs is None or process_group.backend_for(theirs, "cpu") != "gloo":
            gloo = members.open_gloo("data", timeout)
        self.host: Transport = process_group.GlooTransport(gloo, members.size, timeout, check)
        self.eager: Transport = self.host
        self.captured: Transport = self.host
        if device.type == "cuda":
            try:
                if self.choice.eager != process_group.NAME or on_gpu == "nccl":
                    self.eager = self._open(self.choice.eager, timeout)
                self.captured = self.eager
                if self.choice.captured != self.choice.eager:
                    self.captured = self._open(self.choice.captured, timeout)
            except BaseException:
                self.abort()
                raise

    def for_capture(self) -> Transport:
        """The transport for the capture that the current stream is making."""
        if not self.captured.can_capture:
            raise SetupError(
                "a gloo group cannot be captured in a CUDA graph; pass a NCCL group, "
                "or keep this call outside the capture"
            )
        self._graphs.note_capture(torch.cuda.current_stream(self._device).cuda_stream)
        return self.captured

    def abort(self) -> None:
        """End the kernels of our own communicators. NCCL then waits for their graphs; we do not."""
        self._aborted = True
        for transport in self._owned:
            work = partial(self._on_device, transport.abort)
            threading.Thread(target=work, name="dsa_comm abort", daemon=True).start()

    def close(self, drained: bool) -> None:
        """Free our communicators if no rank can still be using them. `drained`: we are not."""
        self.host.release()
        if not self._owned or self._aborted:
            return
        vote = "free" if drained and not self._graphs.any_alive() else "keep"
        try:
            if all(each == "free" for each in self._control.exchange(vote, _CLOSE_SECONDS)):
                for transport in self._owned:
                    release = partial(self._on_device, transport.release)
                    call_within(_CLOSE_SECONDS, f"freeing {transport.name}", release)
                return
            _log.info("NCCL's memory is kept until the process exits: a CUDA graph still uses it")
        except RuntimeError as error:
            _log.warning("NCCL's memory is kept until the process exits: %s", error)

    def _agree(self, wanted: str, on_gpu: str | None) -> Choice:
        engine = pynccl.obstacle(self._members.pynccl)
        ours: str | None = "CuPy was not asked for"
        if self._device.type == "cuda" and wanted in ("auto", cupy_nccl.NAME):
            # Ranks of a gloo group may share a GPU, where NCCL would refuse to start.
            unfit = on_gpu != "nccl" and wanted == "auto"
            ours = "the group is not a NCCL group" if unfit else cupy_nccl.obstacle()
        offers = self._control.exchange(
            Offer(wanted, self._device.type, engine, ours), self._patience
        )
        return choose(self._members.ranks, [Offer(*offer) for offer in offers])

    def _open(self, name: str, timeout: float) -> Transport:
        members = self._members
        build: Callable[[], Transport] = partial(process_group.NcclTransport, members, timeout)
        if name == pynccl.NAME:
            build = partial(pynccl.PyNcclTransport, members.pynccl)
        elif name == cupy_nccl.NAME:
            mine = cupy_nccl.new_id() if members.index == 0 else None
            shared = self._control.exchange(mine, self._patience)[0]
            build = partial(
                cupy_nccl.CupyTransport, shared, members.index, members.size, self._device
            )

        def start() -> Transport:
            transport = build()
            if transport.owned:
                keep_until_exit(transport)  # only `close` can tell when freeing is safe
                self._owned.append(transport)
            self._warm(transport)
            return transport

        try:
            return call_within(self._patience, "connecting", partial(self._on_device, start))
        except RuntimeError as error:
            raise CommError(f"the {name} transport did not start: {error}") from error

    def _warm(self, transport: Transport) -> None:
        """Make the first collectives now, outside any capture, and see that data arrives."""
        size, index = self._members.size, self._members.index
        for entries in _WARM_ENTRIES:
            part = torch.full((entries,), index + 1, dtype=torch.int32, device=self._device)
            gathered: Tensor = part.new_zeros(size * entries)
            transport.all_gather(gathered, part)
            transport.broadcast(part, 0)
            if gathered[::entries].tolist() != list(range(1, size + 1)) or int(part[-1]) != 1:
                raise CommError("it delivered wrong data in its first collectives")

    def _on_device(self, action: Callable[[], _T]) -> _T:
        torch.cuda.set_device(self._device)
        ignore_other_threads_captures()
        return action()
