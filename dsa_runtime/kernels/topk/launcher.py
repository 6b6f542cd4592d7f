"""Launches topk.cu."""

import enum
import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from dsa_runtime.jit.loader import Kernel, describe_gpu
from dsa_runtime.kernels.common.arguments import MappingFields, pack_destination, pack_indices
from dsa_runtime.kernels.topk.plan import Form, Plan, choose_plan
from dsa_runtime.settings.config import KernelConfig

_SCORES = struct.Struct("Pq")
_TAIL = struct.Struct("P6i")
# The whole of `TopkArguments` again: its seven tensors' addresses, and the bytes after each.
_AROUND_ADDRESSES = struct.Struct("P16s P16s P16s P40s P8s P16s P48s")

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
        kernel, arguments, shape = self._prepare(request, out, paths)
        kernel.launch(arguments, *shape)

    def specialise(
        self, like: SelectionFields, like_out: Tensor
    ) -> Callable[[SelectionFields, Tensor], None]:
        """A launcher for calls that differ from this one in their tensors' addresses alone."""
        kernel, arguments, shape = self._prepare(like, like_out, None)
        a, b, c, d, e, f, g = _AROUND_ADDRESSES.unpack(arguments)[1::2]

        def launch(request: SelectionFields, out: Tensor) -> None:
            scores, lengths, _, row_starts, _, _, _, (table, _, owners, offsets) = request
            target = out.data_ptr()
            packed = _AROUND_ADDRESSES.pack(
                target, a,
                0 if table is None else table.data_ptr() or target, b,  # as pack_destination does
                0 if owners is None else owners.data_ptr(), c,
                0 if offsets is None else offsets.data_ptr(), d,
                scores.data_ptr(), e,
                0 if lengths is None else lengths.data_ptr(), f,
                0 if row_starts is None else row_starts.data_ptr(), g,
            )  # fmt: skip
            kernel.launch(packed, *shape)

        return launch

    def _prepare(
        self, request: SelectionFields, out: Tensor, paths: Tensor | None
    ) -> tuple[Kernel, bytes, tuple[int, int, int, int]]:
        scores, lengths, k, row_starts, tie_break, keep_first, keep_last, mapping = request
        rows, cols = scores.shape
        address, (stride, _) = scores.data_ptr(), scores.stride()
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
        return kernel, arguments, (rows * cluster, threads, cluster, shared_bytes)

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
    if out.stride()[1] != 1 or (table is not None and table.stride()[1] != 1):
        return True
    for indices in (lengths, row_starts, table, owners, offsets):
        if indices is not None and indices.element_size() != 4:
            return True
    return False
