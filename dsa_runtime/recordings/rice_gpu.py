"""The GPU side of the codec in rice.py. The kernels are in kernels/packing.

The kernels find a row through the layer's directory, which is int64 `[6, rows]` on the device: the
table, and then where each row ends in each of the three streams.
"""

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.kernels.packing.layers import launch_encoding, launch_measuring
from dsa_runtime.recordings.rice import Integers, Streams, stream_sizes

# The driver copies pageable memory slowly, so larger tensors pass through pinned memory. They do so
# in pieces, because torch keeps the pinned memory that it has once allocated.
_MOST_DIRECT_BYTES, _PIECE_BYTES = 2**20, 2**24


def encode(rows: Tensor) -> tuple[Integers, Streams]:
    """`rice.encode` for rows on a GPU, which this waits for. The results are in host memory."""
    directory = rows.new_empty(6, len(rows), dtype=torch.int64)
    launch_measuring(rows, directory)
    *sizes, verbatim_rows = directory[3:].cumsum_(1)[:, -1].tolist()
    # The kernel writes whole 32-bit words.
    low, high = (rows.new_zeros(-(-size // 4)).view(torch.uint8)[:size] for size in sizes)
    verbatim = rows.new_empty(verbatim_rows, rows.shape[1])
    launch_encoding(rows, directory, (low, high, verbatim))
    low, high, verbatim = (transfer(each, torch.device("cpu")) for each in (low, high, verbatim))
    return directory[:3].int().cpu().numpy(), (low, high, verbatim)


def upload_directory(table: Integers, device: torch.device) -> Tensor:
    directory = np.concatenate([table, stream_sizes(table).cumsum(1)])
    return torch.from_numpy(np.ascontiguousarray(directory)).to(device)


def transfer(stream: Tensor, device: torch.device) -> Tensor:
    """`stream.to(device)` for a contiguous tensor. This waits for the copy.

    A result on the host is not pinned: recordings are large, are kept, and pass to forked workers.
    """
    if stream.is_cuda == (device.type == "cuda") or stream.nbytes <= _MOST_DIRECT_BYTES:
        return stream.to(device)
    source = stream.view(-1).view(torch.uint8)
    if stream.is_cuda:  # NumPy asks for huge pages, which saves most of the page faults
        target = torch.from_numpy(np.empty(len(source), np.uint8))
    else:
        target = torch.empty_like(source, device=device)
    size = min(len(source), _PIECE_BYTES)
    pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    for piece, place in zip(source.split(_PIECE_BYTES), target.split(_PIECE_BYTES), strict=True):
        place.copy_(pinned[: len(piece)].copy_(piece))
    return target.view(stream.dtype).view(stream.shape)
