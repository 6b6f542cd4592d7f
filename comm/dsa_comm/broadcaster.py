"""`Broadcaster`: one process group's collectives, with a choice of transport and a watchdog."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import current_device, is_current_stream_capturing

from dsa_comm.bootstrap.control import Control, encode
from dsa_comm.bootstrap.members import members_of
from dsa_comm.devices import resolve_device
from dsa_comm.errors import CommError, PeerError, SetupError
from dsa_comm.health.watchdog import Watchdog
from dsa_comm.numbers import as_int, positive_seconds
from dsa_comm.transports.registry import AUTO, transport_class
from dsa_comm.transports.routes import GroupRoutes
from dsa_comm.waiting import await_stream


class Broadcaster:
    """One process group's collectives, which run eagerly or inside a CUDA graph capture.

    Each rank of the group creates a `Broadcaster`, outside any capture; other ranks take no part.
    The ranks then make the same calls in the same order, from one thread at a time. Collectives on
    CUDA tensors are queued on the current stream, and the host does not wait for them.

    Args:
        group: a `ProcessGroup`, or an engine's coordinator. It is never destroyed or aborted.
        device: where the tensors live. By default the current GPU for a NCCL group, else the CPU.
        transport: "auto", or the name of the transport to use for every tensor on `device`.
        timeout: seconds that a rank may keep the others waiting before the group counts as lost.
    """

    def __init__(
        self,
        group: Any,
        device: torch.device | str | None = None,
        *,
        transport: str = "auto",
        timeout: float = 300.0,
    ) -> None:
        if transport != AUTO:
            transport_class(transport)  # refuses an unknown name, in a group of one too
        timeout = positive_seconds("timeout", timeout)
        members = members_of(group)
        self.ranks = members.ranks
        self.size = members.size
        self.rank_in_group = members.index
        if device is None:
            device = "cuda" if members.process_group is not None and members.on_nccl else "cpu"
        self.device = resolve_device(device)
        self._device_index = self.device.index
        self._timeout = timeout
        self._closed = self._loss_raised = False
        self._own_errors: set[tuple[int, bool]] = set()
        if self.size > 1 and self.capturing():
            raise SetupError("a group must be opened and warmed before a capture, not inside one")
        self._control = Control(members, timeout)
        if self.size > 1:
            self._watchdog = watchdog = Watchdog(members, self.device, timeout)
            self._routes = GroupRoutes(
                members, self._control, self.device, transport, timeout, watchdog.check
            )
            watchdog.on_failure = self._routes.abort
            watchdog.start()

    def transport(self, capturing: bool = False) -> str:
        """The name of the transport for tensors on `device`; "none" for a group of one."""
        if self.size == 1:
            return "none"
        return (self._routes.captured if capturing else self._routes.eager).name

    def describe(self) -> str:
        """The transports in use, and why."""
        if self.size == 1:
            return "none (a group of one)"
        eager, captured, reason = self._routes.choice
        if self.device.type == "cuda" and not self.can_capture():
            return f"{eager} (gloo, which cannot be captured; {reason})"
        both = eager if eager == captured else f"{eager} when eager, {captured} in a CUDA graph"
        return f"{both} ({reason})"

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Overwrite `tensor`, of any dtype and strides, with that of group-local rank `src`."""
        if not isinstance(tensor, Tensor):
            raise SetupError(f"tensor must be a tensor, got {type(tensor).__name__}")
        source = src if type(src) is int else as_int(src)  # saves a call in the usual case
        if source is None or not 0 <= source < self.size:
            raise SetupError(f"src is a rank within the group, 0 to {self.size - 1}, got {src!r}")
        if self.size == 1 or not tensor.numel():
            return tensor
        dense = tensor.contiguous()
        data = dense if dense.dtype is torch.int32 else _bytes(dense)
        self._collective("broadcast", data, source)
        increment_version(tensor)  # on the source too, so that autograd treats all ranks alike
        if dense is not tensor and self.rank_in_group != source:
            tensor.copy_(dense)
        return tensor

    def all_gather(self, part: Tensor) -> Tensor:
        """Return `[size, *part.shape]`: every rank's `part`, which all have one shape."""
        if not isinstance(part, Tensor):
            raise SetupError(f"part must be a tensor, got {type(part).__name__}")
        if self.size == 1:
            return part.unsqueeze(0).clone()
        gathered = part.new_empty((self.size, *part.shape))
        if part.numel():
            self._collective("all_gather", _bytes(gathered), _bytes(part.contiguous()))
        return gathered

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous int32 `tensor` with the sum of every rank's."""
        if not isinstance(tensor, Tensor):
            raise SetupError(f"tensor must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype is not torch.int32 or not tensor.is_contiguous():
            got = f"{tensor.dtype} with strides {tensor.stride()}"
            raise SetupError(f"tensor must be contiguous int32, got {got}")
        if self.size > 1 and tensor.numel():
            self._collective("all_reduce", tensor.view(-1), self.size)
            increment_version(tensor)
        return tensor

    def exchange(self, message: Any) -> list[Any]:
        """All-gather one JSON value from each rank, in group order. Blocks the host."""
        try:  # before the call is counted, or the others would seem to be behind
            encode(message)
        except (TypeError, ValueError) as error:
            raise SetupError(f"message must be a JSON value: {error}") from error
        if self.size == 1:
            return self._control.exchange(message, self._timeout)
        self.check_alive()
        self._watchdog.calls += 1
        try:
            return self._control.exchange(message, self._timeout, self._watchdog.check)
        except CommError as error:
            self._loss_raised = True
            raise self._watchdog.explain(str(error)) from error

    def capturing(self) -> bool:
        """Whether the current stream of `device` is capturing a CUDA graph."""
        if self.device.type != "cuda":
            return False
        with torch.cuda.device(self.device):
            return is_current_stream_capturing()

    def can_capture(self) -> bool:
        """Whether the collectives can be captured in a CUDA graph. Those of gloo cannot."""
        return self.device.type == "cuda" and (self.size == 1 or self._routes.captured.can_capture)

    def watch(self) -> None:
        """Apply the timeout to the work now queued on the current stream, such as a replay."""
        if self.size > 1 and self._watchdog.progress is not None and not self.capturing():
            with torch.cuda.device(self.device):
                self._watchdog.progress.mark()

    def synchronize(self) -> None:
        """Wait for the current stream. Raises `CommError` if the group is lost meanwhile."""
        if self.capturing():
            raise SetupError("the host cannot wait for a stream that is capturing a CUDA graph")
        if self.device.type == "cuda":
            self.watch()
            await_stream(torch.cuda.current_stream(self.device), self.check_alive)
        self.check_alive()

    def report(self, text: str | None, joining: bool) -> None:
        """Tell the other ranks that this one had an error before the next collective.

        `joining` says whether this rank will still take part in that collective. After it, the
        other ranks raise `PeerError`, unless they had an error too. Pass `text=None` for an error
        that does not affect their results: nothing is then sent.
        """
        if self.size > 1 and not self._closed:
            self._own_errors.add((self._watchdog.calls + 1, joining))
            if text is not None:
                self._watchdog.report(joining, text)

    def raise_reports(self) -> None:
        """Raise, once, what other ranks reported about the collectives made so far."""
        if self.size == 1 or not self._watchdog.reports:
            return
        reports, messages = self._watchdog.reports, []
        for report in [each for each in reports[:] if each.call <= self._watchdog.calls]:
            reports.remove(report)
            if (report.call, report.joined) not in self._own_errors:
                what = "failed in" if report.joined else "did not join, and may be a call past,"
                messages.append(f"rank {report.rank} {what} call {report.call}: {report.text}")
        if messages:
            raise PeerError("; ".join(messages))

    def check_alive(self) -> None:
        """Raise if the group is closed or lost."""
        if self._closed:
            raise CommError("the group is closed")
        if self.size > 1 and self._watchdog.failure is not None:
            self._loss_raised = True
            raise CommError(self._watchdog.failure)

    def check(self) -> None:
        """Raise if the group is lost, or another rank reported an error. Never waits."""
        self.check_alive()
        self.raise_reports()

    def check_last_calls(self) -> None:
        """Before closing, wait for the GPU and raise any failure that no call has raised yet.

        On a GPU, a call's failure is raised by a later call, and the last call has none.
        """
        if self.size > 1 and not (self._closed or self._loss_raised):
            if self.device.type == "cuda":
                self.synchronize()
            self.raise_reports()

    def close(self) -> None:
        """Free what this object created. Safe to repeat, after a failure, or while graphs exist."""
        if self._closed:
            return
        idle = False
        try:
            with contextlib.suppress(RuntimeError):  # a lost group or a failed device still closes
                if self.size > 1:
                    self.synchronize()
                idle = True
        finally:
            self._closed = True
            if self.size > 1:
                self._watchdog.stop()
                self._routes.close(idle)
            self._control.close()

    def __enter__(self) -> "Broadcaster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collective(self, name: str, tensor: Tensor, argument: Tensor | int) -> None:
        """Call the method `name` of the transport that fits `tensor` and the stream's state."""
        routes, watchdog, progress = self._routes, self._watchdog, None
        if self._closed or watchdog.failure is not None:
            self.check_alive()
        index = tensor.get_device()  # cheaper than building a torch.device
        if index < 0 and tensor.is_cpu:
            transport = routes.host
        elif index != self._device_index:
            raise SetupError(f"the tensor is on {tensor.device}, but the group is on {self.device}")
        elif current_device() != index:
            with torch.cuda.device(self.device):
                return self._collective(name, tensor, argument)
        elif is_current_stream_capturing():
            transport = routes.for_capture()
        else:
            transport, progress = routes.eager, watchdog.progress
        watchdog.calls += 1
        try:
            getattr(transport, name)(tensor, argument)
        except (RuntimeError, TimeoutError) as error:
            self._loss_raised = True
            raise watchdog.explain(f"{name} failed ({error})") from error
        if progress is not None:
            progress.mark()


def _bytes(tensor: Tensor) -> Tensor:
    """gloo and NCCL each refuse some dtypes; neither refuses bytes."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
