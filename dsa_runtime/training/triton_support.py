"""Where the Triton kernels can run. CPU builds of torch lack Triton, so it is imported late."""

import functools
import logging
import subprocess

import torch
from packaging.version import Version

_log = logging.getLogger(__name__)
# The oldest release that the kernels have run on. torch 2.6's Triton 3.2 fails to compile them.
_OLDEST_TRITON = (3, 6)
OPTIONS = {"enable_fp_fusion": True}
"""For every launch. Otherwise Triton's release and environment would decide how sums round."""


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Whether our Triton kernels run on `device`. A GPU on which they do not gets one warning."""
    if device.type != "cuda":
        return False
    if cause := _why_unusable(device):
        _log.warning(
            "masked_topk, selected_scores and indexer_loss use torch's operators on %s, which are "
            "several times slower than their Triton kernels: %s",
            device,
            cause,
        )
    return not cause


def _why_unusable(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of sm_80 or later"
    try:
        import triton

        if Version(triton.__version__).release < _OLDEST_TRITON:
            oldest = ".".join(map(str, _OLDEST_TRITON))
            return f"Triton is {triton.__version__}, and the kernels need {oldest} or later"
        # This builds Triton's driver module, which needs a C compiler and Python's headers.
        triton.runtime.driver.active.get_current_device()
    except (ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        return f"Triton cannot start: {error}"
    return None
