"""Launches begin_step.cu and packing.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_tensor
from dsa_runtime.jit.gpu import Gpu
from dsa_runtime.jit.launch import Launch, Launcher
from dsa_runtime.jit.loader import Grid
from dsa_runtime.kernels.common.mapping import describe_indices
from dsa_runtime.kernels.common.sources import kernel_source
from dsa_runtime.kernels.packing.layers import THREADS

PACK_ROWS = kernel_source("packing/packing.cu", "pack_rows")
_FACTS = "slots", "token_ids", "positions"
BEGIN_STEP = kernel_source("packing/begin_step.cu", "begin_step")


class PackingSettings(NamedTuple):
    gpu: Gpu
    record_bytes: int
    """A multiple of 16."""
    ring_row_bytes: int


@Launcher
def launch_begin_step(tensors: Sequence[Tensor], gpu: Gpu) -> Launch:
    """Tell the compressing kernel where a step's rows go, and note which tokens those rows are.

    The tensors are `launch_packing`'s `step`, and each row's slot, token id and position. The slots
    give the number of rows. Two words follow: the device's address of the ring's facts, and the
    ring's row for the step's first row.
    """
    (step, *facts), rows = tensors, tensors[1].shape[0]
    described = {
        name: describe_indices(check_tensor(name, each[:rows], INDEX_DTYPES, [rows], step.device))
        for name, each in zip(_FACTS, facts, strict=True)
    }
    return Launch(
        BEGIN_STEP.load(gpu, {}),
        Grid(rows // THREADS + 1, THREADS),
        BEGIN_STEP.arguments(rows=rows, **described),
        ("step", *(f"{name}.data" for name in _FACTS), "facts", "first"),
    )


def launch_packing(positions: Tensor, step: Tensor, records: int, ring: PackingSettings) -> None:
    """Compress int32 `[rows, k]` positions, whose rows are contiguous, on the current stream.

    Args:
        step: two int32 on the device: how many rows to pack, and the ring's row for the first.
        records: the device's address of this layer's record in the ring's row 0.
    """
    _pack((positions, step), ring, (records,))


@Launcher
def _pack(tensors: tuple[Tensor, Tensor], ring: PackingSettings) -> Launch:
    positions, _ = tensors
    rows, k = positions.shape
    sizes = {"ring_row_bytes": ring.ring_row_bytes, "record_bytes": ring.record_bytes}
    return Launch(
        PACK_ROWS.load(ring.gpu, {}),
        Grid(rows, THREADS, shared_bytes=ring.record_bytes),
        PACK_ROWS.arguments(row_stride=positions.stride(0), k=k, **sizes),
        ("positions", "step", "records"),
    )
