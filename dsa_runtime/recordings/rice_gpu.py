"""The GPU side of the codec in rice.py. The kernels are in kernels/packing.

The kernels find a row through the layer's directory, which is int64 `[6, rows]` on the device: the
table, and then where each row ends in each of the three streams.
"""

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.kernels.packing.layers import launch_encoding, launch_measuring
from dsa_runtime.recordings.rice import Integers, Streams, stream_sizes


def encode(rows: Tensor) -> tuple[Integers, Streams]:
    """`rice.encode` for rows on a GPU, which this waits for. The results are in host memory."""
    directory = rows.new_empty(6, len(rows), dtype=torch.int64)
    launch_measuring(rows, directory)
    *sizes, verbatim_rows = directory[3:].cumsum_(1)[:, -1].tolist()
    # The kernel writes whole 32-bit words.
    low, high = (rows.new_zeros(-(-size // 4)).view(torch.uint8)[:size] for size in sizes)
    verbatim = rows.new_empty(verbatim_rows, rows.shape[1])
    launch_encoding(rows, directory, (low, high, verbatim))
    return directory[:3].int().cpu().numpy(), (low.cpu(), high.cpu(), verbatim.cpu())


def upload_directory(table: Integers, device: torch.device) -> Tensor:
    directory = np.concatenate([table, stream_sizes(table).cumsum(1)])
    return torch.from_numpy(np.ascontiguousarray(directory)).to(device)
