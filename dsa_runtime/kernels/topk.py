"""Launches topk.cu."""

import enum
import functools
import struct

import torch
from torch import Tensor

from dsa_runtime.config import KernelConfig
from dsa_runtime.kernels.arguments import MappingFields, pack_destination, pack_indices
from dsa_runtime.kernels.loader import describe_gpu
from dsa_runtime.kernels.topk_plan import Form, Plan, choose_plan

_SCORES = struct.Struct("Pq")
_TAIL = struct.Struct("P6i")

SelectionFields = tuple[
    Tensor, Tensor | None, int, Tensor | None, str | None, int, int, MappingFields
]
"""scores, lengths, k, row_starts, tie_break, keep_first, keep_last and the mapping."""


class RowPath(enum.IntEnum):
    """The ways through the kernel, as its `Path` numbers them."""

    WHOLE = 0
    HELD_RANKED = 1
    HELD_RADIX = 2
    FILTERED_RANKED = 3
    FILTERED_RADIX = 4
    REREAD = 5


class TopkLauncher:
    def __init__(self, config: KernelConfig) -> None:
        self._config = config
        self._plan = functools.lru_cache(maxsize=1024)(self._choose_plan)

    def __call__(self, request: SelectionFields, out: Tensor, paths: Tensor | None = None) -> None:
        """Select into `out` on the current stream. int32 `paths` receives each row's `RowPath`."""
        scores, lengths, k, row_starts, tie_break, keep_first, keep_last, mapping = request
        rows, cols = scores.shape
        address, stride = scores.data_ptr(), scores.stride(0)
        # The kernel counts a row from the four-score boundary at or before its start.
        slots = cols + 3 if (address // scores.element_size() | stride) & 3 else cols
        kernel, threads, cluster, capacity, shared_bytes = self._plan(
            scores.get_device(), scores.dtype, _is_unusual(request, out), rows, slots, k
        )
        report = 0 if paths is None else paths.data_ptr()
        arguments = (
            pack_destination(out, mapping)
            + _SCORES.pack(address, stride)
            + pack_indices(lengths)
            + pack_indices(row_starts)
            + _TAIL.pack(report, cols, k, keep_first, keep_last, tie_break == "large", capacity)
        )
        kernel.launch(arguments, rows * cluster, threads, cluster, shared_bytes)

    def _choose_plan(
        self, device: int, dtype: torch.dtype, unusual: bool, rows: int, slots: int, k: int
    ) -> Plan:
        return choose_plan(describe_gpu(device, self._config), Form(dtype, unusual), rows, slots, k)


def _is_unusual(request: SelectionFields, out: Tensor) -> bool:
    """Whether the call needs the kernel that is compiled for any arguments."""
    _, lengths, _, row_starts, _, keep_first, keep_last, (table, page_size, owners, offsets) = (
        request
    )
    if keep_first or keep_last or page_size & (page_size - 1):
        return True
    for indices in (out, lengths, row_starts, table, owners, offsets):
        if indices is not None and (indices.element_size() != 4 or indices.stride(-1) != 1):
            return True
    return False
