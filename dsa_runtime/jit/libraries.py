"""Imports the two parts of cuda-bindings that the kernels need: NVRTC and the CUDA driver.

cuda-bindings is optional, because the CPU path runs without it.
"""

import functools
import threading
from typing import Any

import torch

from dsa_runtime.errors import UnavailableError

# cuda-bindings loads NVRTC first, and then NVRTC's library of builtins. Without this lock, a second
# thread could start compiling between those two steps, and would fail.
_LOADING_NVRTC = threading.Lock()


@functools.cache
def import_nvrtc() -> Any:
    """Return `cuda.bindings.nvrtc` with the NVRTC library loaded, or say how to install them.

    cuda-bindings finds the library itself: a copy that torch has loaded, the wheel that torch's
    CUDA builds depend on, or the CUDA toolkit's.
    """
    try:
        with _LOADING_NVRTC:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise _missing("cuda-bindings and NVRTC", error) from error
    return nvrtc


@functools.cache
def import_driver() -> Any:
    """Return `cuda.bindings.driver`, or say how to install it."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise _missing("cuda-bindings", error) from error
    return driver


def _missing(what: str, error: Exception) -> UnavailableError:
    if torch.version.cuda:  # this build of torch came with NVRTC
        requirements = f"'cuda-bindings=={torch.version.cuda.split('.')[0]}.*'"
    else:
        requirements = "'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
    return UnavailableError(
        f"the CUDA kernels need {what}, which failed to load ({error}); "
        f"run: pip install {requirements}"
    )
