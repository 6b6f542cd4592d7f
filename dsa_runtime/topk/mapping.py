"""Turns selected positions into cache slots (PAGED), or adds each row's offset (RAGGED)."""

import torch
from torch import Tensor

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.mapping.launcher import launch_mapping
from dsa_runtime.topk.host_checks import check_host_mapping
from dsa_runtime.topk.request import IndexMap


def map_positions(positions: Tensor, mapping: IndexMap, config: KernelConfig) -> None:
    """Map int32 `[rows, k]` positions in place; -1 stays. `mapping` has passed `check_mapping`.

    A position that the page table lacks is refused on the CPU and becomes -1 on a GPU.
    """
    if mapping.is_identity or positions.numel() == 0:
        return
    if positions.is_cuda:
        launch_mapping(positions, mapping, config)
        return
    check_host_mapping(mapping, positions.amax(1) + 1)
    table, page_size, table_rows, offsets = mapping
    valid = positions >= 0
    rows = valid.nonzero()[:, 0]
    chosen = positions[valid].long()
    if table is not None:
        owners = rows if table_rows is None else table_rows[rows]
        chosen = table[owners, chosen // page_size].long() * page_size + chosen % page_size
    elif offsets is not None:
        chosen += offsets[rows]
    positions[valid] = chosen.to(torch.int32)


def copy_mapped(positions: Tensor, out: Tensor, mapping: IndexMap, config: KernelConfig) -> None:
    """As `map_positions`, but write to `out` and leave `positions` as they are."""
    if out.is_cuda and out.numel():
        launch_mapping(out, mapping, config, positions.contiguous())
    else:
        map_positions(out.copy_(positions), mapping, config)
