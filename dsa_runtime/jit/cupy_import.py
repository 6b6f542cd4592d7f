"""The one place where the kernels import CuPy."""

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
        major = (torch.version.cuda or "13").split(".")[0]
        raise UnavailableError(
            f"the CUDA kernels need CuPy and NVRTC, which failed to load ({error}); "
            f"install them with: pip install 'cupy-cuda{major}x[ctk]'"
        ) from error
    return cupy
