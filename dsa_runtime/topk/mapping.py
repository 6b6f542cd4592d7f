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


def map_gathered(
    gathered: Tensor, places: Tensor | None, out: Tensor, mapping: IndexMap, config: KernelConfig
) -> None:
    """Write the ranks' rows to `out` in the batch's order, and map them on the way.

    Args:
        gathered: contiguous int32 `[ranks, rows_each, k]`.
        places: int32 `[rows]`, each row's place among those. None: the ranks took rows in turn.
    """
    if not len(out):
        return
    if out.is_cuda:
        launch_mapping(out, mapping, config, gathered, places)
        return
    if places is None:
        (ranks, rows_each, _), rows = gathered.shape, torch.arange(len(out))
        places = rows % ranks * rows_each + rows // ranks
    out.copy_(gathered.flatten(0, 1)[places])
    map_positions(out, mapping, config)
