"""How our entry points behave under `torch.compile`, torch's tracers and autograd.

Our kernels and NumPy write through raw pointers, which torch cannot see. Each entry point is
therefore one of two kinds:

- A pure function (`select_topk`) runs as a registered operator whenever `is_traced()`. Eager calls
  bypass torch's dispatcher, which would double their host time.
- A call with state or a collective is marked `@between_graphs`, and never enters a graph. A
  compiler may reorder, merge or drop operators, and a trace outlives the objects with the state.

Both kinds call `mark_written` on each tensor that they overwrite.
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
"""Tell autograd that a tensor changed, so that it refuses a backward pass that needs old values."""


def is_traced() -> bool:
    """Whether torch's operators are being compiled, recorded or transformed."""
    return is_compiling() or is_intercepted()


def between_graphs(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `torch.compile` break its graph to call `function`. Under other tracers, it raises."""

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        # This frame must name `torch`. Dynamo skips a frame that has neither that name nor a
        # tensor, for good, and would then trace `function` as a frame of its own.
        if torch.compiler.is_compiling() or is_intercepted():
            result: _R = call_untraced(function, args, kwargs)
            return result
        return function(*args, **kwargs)

    # Dynamo limits the recompilations of each code object, so every wrapper gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


@without_dynamo
def call_untraced(function: Callable[..., _R], args: Any, kwargs: Any) -> _R:
    """Call `function` on real tensors, with `torch.compile` disabled."""
    if tracer := _recording_tracer():
        raise ArgumentError(
            f"{function.__qualname__} cannot run under {tracer}, which would not see its work; "
            "call it outside the traced code, use torch.compile or a CUDA graph, "
            "or trace select_topk with a backend's name"
        )
    return function(*args, **kwargs)


def _recording_tracer() -> str | None:
    """Name the active tracer. A mode that only observes, such as a FLOP counter, gives None."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # takes a second to import

    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "torch.jit.trace"
    if get_proxy_mode() is not None:
        return "a tracer (torch.export, make_fx or AOTAutograd)"
    if is_transformed():
        return "a torch.func transform"
    return None if type(torch.empty(0)) is torch.Tensor else "a tracer's fake tensors"
