"""Runs an indexer's layers in their own dtypes, whatever precision torch is set to.

Autocast and TF32 round the operands of a float32 matrix product. Most layers tolerate that, but in
an indexer it changes which tokens are selected, so a trainer would disagree with its rollout.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_R = TypeVar("_R")


def at_full_precision(
    device: torch.device, function: Callable[..., _R], /, *args: Any, **kwargs: Any
) -> _R:
    """Call `function` without autocast, and with float32 products that are not rounded."""
    products = _CompiledProducts() if torch.compiler.is_compiling() else _FULL_FLOAT32
    with products:
        if not is_autocasting(device):
            return function(*args, **kwargs)
        with torch.autocast(device.type, enabled=False):
            return function(*args, **kwargs)


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


class _FullFloat32:
    """A context in which float32 matrix products do not use TF32 or bfloat16.

    torch's setting for this is process-wide. The first thread to enter therefore changes the
    setting, if necessary, and the last thread to leave restores it.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                _raise_precision(self._undo)
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_FULL_FLOAT32 = _FullFloat32()
# From torch 2.9 on, cuBLAS and oneDNN each have a setting in addition to the global one.
_LIBRARIES: list[Any] = (
    [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
    if hasattr(torch.backends.mkldnn, "matmul")
    else []
)


def _raise_precision(undo: contextlib.ExitStack) -> None:
    before = [library.fp32_precision for library in _LIBRARIES]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to answer once a library's own setting has been used
        overall = "highest"
    if overall == "highest" and set(before) <= {"none", "ieee"}:
        return
    for library, precision in zip(_LIBRARIES, before, strict=True):
        undo.callback(_restore, library, precision)
        library.fp32_precision = "ieee"
    if overall != "highest":
        undo.callback(torch.set_float32_matmul_precision, overall)
        torch.set_float32_matmul_precision("highest")


def _restore(library: Any, precision: str) -> None:
    """Restore a library's setting. If it was inherited from `torch.backends`, it stays so."""
    library.fp32_precision = "none"
    if library.fp32_precision != precision:
        library.fp32_precision = precision


class _CompiledProducts(TorchFunctionMode):
    """A compiled graph cannot change torch's settings, so float32 products use a custom op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and not kwargs and args[0].dtype == torch.float32:
            return _matmul(*args)
        if func is torch.nn.functional.linear and not kwargs and args[0].dtype == torch.float32:
            product, bias = _matmul(args[0], args[1].mT), (*args, None)[2]
            return product if bias is None else product + bias
        if func is Tensor.unflatten:  # inside a mode, the compiler cannot trace the method
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


@torch.library.custom_op("dsa_runtime::float32_matmul", mutates_args=())
def _matmul(left: Tensor, right: Tensor) -> Tensor:
    with _FULL_FLOAT32, torch.autocast(left.device.type, enabled=False):
        return torch.matmul(left, right).contiguous()


@_matmul.register_fake
def _shape_only(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(torch.matmul(left, right).shape)


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    left, right = ctx.saved_tensors
    return (
        _matmul(gradient, right.mT).sum_to_size(left.shape),
        _matmul(left.mT, gradient).sum_to_size(right.shape),
    )


_matmul.register_autograd(_gradients, setup_context=_keep_operands)
