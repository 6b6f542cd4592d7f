"""The one place where the kernels import CuPy."""

import functools
from typing import Any

import torch

from dsa_runtime.errors import UnavailableError


@functools.cache
def import_cupy() -> Any:
    """Return the `cupy` module with NVRTC loaded, or say how to get it."""
    try:
        import cupy

        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        major = (torch.version.cuda or "13").split(".")[0]
        raise UnavailableError(
            f"the CUDA kernels need CuPy and NVRTC, which failed to load ({error}); "
            f"install them with: pip install 'cupy-cuda{major}x[ctk]'"
        ) from error
    return cupy
