"""Runs the top-k kernel so that it also reports which `Path` of row.cuh each row took."""

import torch

from dsa_runtime.config import KernelConfig
from dsa_runtime.kernels.topk.launcher import launch_topk
from dsa_runtime.topk.backends.native import kernel_settings
from dsa_runtime.topk.request import Selection

DIRECT_RANKED, DIRECT_RADIX, FILTERED_RANKED = 1, 2, 3


def select_copies(scores, lengths, k, copies, tie_break, portable):
    """Returns the indices and the paths for a batch that repeats these rows `copies` times."""
    request = Selection(
        scores.cuda().repeat(copies, 1), lengths.cuda().repeat(copies), k, tie_break=tie_break
    )
    out = torch.full((len(request.scores), k), -7, dtype=torch.int32, device="cuda")
    paths = torch.full((len(out),), -1, dtype=torch.int32, device="cuda")
    settings = kernel_settings(request, KernelConfig(portable=portable))
    launch_topk(request.tensors(out), settings._replace(paths=paths.data_ptr()))
    return out.cpu(), paths.tolist()
