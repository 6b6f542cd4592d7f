"""Every use of a private name of torch, each with the reason why no public one will do."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])

raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
"""The handle of a GPU's current stream. A CPU build of torch lacks the private function.

Every launch and collective needs the handle. This takes 0.1 us, and the public function 2.2 us.
"""


is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether a `torch.func` transform, such as `vmap`, is running. No public function tells."""
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


def is_intercepted() -> bool:
    """Whether `torch.jit.trace`, a transform or a dispatch mode sees this thread's operators.

    Every eager call checks this. The public functions cover only some cases, and take microseconds.
    """
    return bool(
        _is_jit_tracing() or is_transformed() or _dispatch_modes() or is_in_torch_dispatch_mode()
    )


def without_dynamo(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, whose imports would cost every process two seconds."""
    return cast(_Function, _disable_dynamo(function))


def all_gather_options() -> Any:
    """Options with which an all-gather takes a timeout; torch exports only the broadcast's."""
    return torch._C._distributed_c10d.AllgatherOptions()


def flat_all_gather_name(group: Any) -> str:
    """The method of `group` that gathers into one flat tensor. Only recent torch made it public."""
    return "all_gather_single" if hasattr(group, "all_gather_single") else "_allgather_base"


def shut_down(nccl_group: Any) -> None:
    """Free a NCCL group that `destroy_process_group` does not know of. Private in torch 2.6."""
    (getattr(nccl_group, "shutdown", None) or nccl_group._shutdown)()


def store_of(process_group: Any) -> Any:
    """The store on which a group's ranks met. Torch 2.6 has no public way to it."""
    return dist.distributed_c10d._get_process_group_store(process_group)


def timeout_of(process_group: Any, device: torch.device) -> float:
    """The seconds that a group allows a collective on `device`. torch has no public getter.

    For a third-party backend whose options have no timeout, this is torch's default.
    """
    options = getattr(_backend_of(process_group, device), "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout).total_seconds()


def nccl_options(timeout: timedelta) -> Any:
    """Options for a NCCL group. Their timeout has no public name."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def gloo_options_beside_default_group(timeout: timedelta) -> Any:
    """Options for a gloo group that shares the default group's network thread.

    Every such thread wakes 100 times a second, which is most of what an idle rank costs, and the
    public constructor starts one for each group.
    """
    theirs = _backend_of(dist.group.WORLD, torch.device("cpu")).options
    options = type(theirs)()
    options._devices, options._threads, options._timeout = theirs._devices, theirs._threads, timeout
    return options


def is_forward_mode_off() -> bool:
    """True in inference mode and in an `autograd.Function`'s forward, but not under `no_grad`.

    No public function distinguishes reentrant checkpointing from a pass that wants no gradients.
    """
    return not torch._C._is_fwd_grad_enabled()


def _backend_of(process_group: Any, device: torch.device) -> Any:
    backend = process_group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it
