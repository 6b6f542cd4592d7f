"""Which request each row of a batch belongs to."""

import torch
from torch import Tensor


def request_of_rows(request_ends: Tensor, rows: int | Tensor) -> Tensor:
    """The int32 index of each row's request, computed without waiting for the GPU.

    Args:
        request_ends: `[requests]` cumulative row counts, without a leading 0. Rows past the last
            end are padding, and count as the last request's.
        rows: the number of rows in the batch, or a tensor of row numbers to look up.
    """
    if isinstance(rows, int):
        rows = torch.arange(rows, dtype=request_ends.dtype, device=request_ends.device)
    return torch.searchsorted(request_ends[:-1], rows, right=True, out_int32=True)
