"""How our calls meet `torch.compile`, torch's tracers and autograd.

Our kernels and NumPy write through raw pointers, which none of those can see. So an entry point
is one of two kinds:

- One that depends on its arguments alone (`select_topk`) becomes a registered operator whenever
  `is_traced()`. Eager calls go around the dispatcher, which would double their host time.
- One with state or a collective is marked `@between_graphs`. A compiler may reorder, merge or drop
  operators, and a trace outlives the objects, so it never enters a graph.

Either kind calls `mark_written` on what it overwrites.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from dsa_comm.torch_private import is_intercepted, is_transformed, without_dynamo
from dsa_runtime.errors import ArgumentError

_P = ParamSpec("_P")
_R = TypeVar("_R")

mark_written: Callable[[torch.Tensor], None] = increment_version
"""Autograd then refuses a backward pass that needs the tensor's earlier values."""


def is_traced() -> bool:
    """Whether torch's operators are being compiled, recorded or transformed."""
    return is_compiling() or is_intercepted()


def between_graphs(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compile` breaks its graph to call `function`. A tracer that cannot is refused."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_compiling() or is_intercepted():
            result: _R = call_untraced(function, args, kwargs)
            return result
        return function(*args, **kwargs)

    return call


@without_dynamo
def call_untraced(function: Callable[..., _R], args: Any, kwargs: Any) -> _R:
    """Call `function` on real tensors, out of the sight of `torch.compile`."""
    if tracer := _recording_tracer():
        raise ArgumentError(
            f"{function.__qualname__} cannot run under {tracer}, which would not see its work; "
            "call it outside the traced code, use torch.compile or a CUDA graph, "
            "or trace select_topk with a backend's name"
        )
    return function(*args, **kwargs)


def _recording_tracer() -> str | None:
    """None for a mode that only watches, such as a FLOP counter or selective checkpointing."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # takes a second to import

    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "torch.jit.trace"
    if get_proxy_mode() is not None:
        return "a tracer (torch.export, make_fx or AOTAutograd)"
    if is_transformed():
        return "a torch.func transform"
    return None if type(torch.empty(0)) is torch.Tensor else "a tracer's fake tensors"
