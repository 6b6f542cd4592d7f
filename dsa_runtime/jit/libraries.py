"""The optional libraries that kernels need: CuPy for NVRTC, and cuda-bindings for the driver."""

import functools
import threading
from typing import Any

import torch

from dsa_runtime.errors import UnavailableError

# NVRTC is loaded before its library of builtins. A thread that compiles in between fails.
_LOADING = threading.Lock()


@functools.cache
def import_cupy() -> Any:
    """Return the `cupy` module with NVRTC loaded, or say how to get it."""
    try:
        with _LOADING:
            import cupy

            cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("CuPy and NVRTC", error, f"cupy-cuda{_cuda_major()}x[ctk]") from error
    return cupy


@functools.cache
def import_driver() -> Any:
    """Return `cuda.bindings.driver`, or say how to get it."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise _missing("cuda-bindings", error, f"cuda-bindings=={_cuda_major()}.*") from error
    return driver


def _cuda_major() -> str:
    return (torch.version.cuda or "13").split(".")[0]


def _missing(what: str, error: Exception, requirement: str) -> UnavailableError:
    return UnavailableError(
        f"the CUDA kernels need {what}, which failed to load ({error}); "
        f"run: pip install '{requirement}'"
    )
