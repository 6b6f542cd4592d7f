"""Runs an engine's FlashMLA kernel for an FP8 cache so that a row's bits ignore the batch.

FlashMLA splits a row's keys wherever that balances the batch, and the splits decide the order in
which the row's softmax is summed. Its scratch has no room to split every row alike. So we pass
each split as a query of its own, under a schedule that splits nothing, and merge the results.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.kernels.attention_splits.launcher import HEAD_SIZE, launch_merge_splits

FlashMla = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""`flash_mla_with_kvcache` on one cache: (q, indices, tile_scheduler_metadata, num_splits)."""

# More splits are faster for a few rows. But each split's output is written and merged, which slows
# a large batch in proportion to its heads. So a rank with more heads than this takes two splits.
_MOST_HEADS_FOR_FOUR_SPLITS = 32
_HEADS_A_THREAD_BLOCK = _KEYS_A_BLOCK = 64
_SCHEDULE_COLUMNS = 8
# FlashMLA allocates float32 sums for every split, though it never uses them here. Sixteen rows
# for each part of the schedule keep one launch's memory at about 400 MB.
_MOST_ROWS_A_PART = 16


def attend_in_fixed_splits(
    flash_mla: FlashMla, queries: Tensor, indices: Tensor, heads: int, config: KernelConfig
) -> tuple[Tensor, Tensor]:
    """Sparse attention. It may be captured in a graph once it has run outside one.

    Args:
        queries: bfloat16 `[rows, at least heads, size]`.
        indices: int32 `[rows, k]` cache slots, and -1 for no key.
        heads: how many of the queries' heads are not padding.

    Returns:
        The output, bfloat16 `[rows, heads, 512]`, and the log-sum-exp, float32 `[rows, heads]`.
    """
    rows, k = indices.shape
    thread_blocks = -(-queries.shape[1] // _HEADS_A_THREAD_BLOCK)
    padded_heads = thread_blocks * _HEADS_A_THREAD_BLOCK
    splits = 4 if heads <= _MOST_HEADS_FOR_FOUR_SPLITS else 2
    blocks = -(-k // (splits * _KEYS_A_BLOCK))
    multiprocessors = describe_gpu(queries.get_device(), config).multiprocessors
    parts = max(multiprocessors // splits // thread_blocks, 1)  # FlashMLA refuses any other number
    schedules, counts = _unsplit_schedules(parts, blocks, queries.device)

    if padded_heads > queries.shape[1]:
        queries = pad(queries, (0, 0, 0, padded_heads - queries.shape[1]))
    if missing := splits * blocks * _KEYS_A_BLOCK - k:
        indices = pad(indices, (0, missing), value=-1)
    queries, indices = (
        queries[:, None].expand(-1, splits, -1, -1),
        indices.unflatten(1, (splits, -1)),
    )
    output = queries.new_empty(rows, heads, HEAD_SIZE)
    lse = queries.new_empty(rows, heads, dtype=torch.float32)
    for first in range(0, rows, len(schedules)):
        count = min(len(schedules), rows - first)
        chunk = slice(first, first + count)
        split_outputs, split_lse = flash_mla(
            queries[chunk], indices[chunk], schedules[count - 1], counts[: count + 1]
        )
        launch_merge_splits(split_outputs, split_lse.mT, output[chunk], lse[chunk], config)
        del split_outputs  # so that the next launch reuses the memory
    return output, lse


@functools.cache
def _unsplit_schedules(parts: int, blocks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """FlashMLA's schedules for every size of launch. Graphs keep their addresses.

    Returns:
        `tile_scheduler_metadata` for 1, 2, ... rows, as int32 `[most rows, parts, 8]`, and
        `num_splits` for the most rows, of which a smaller launch takes the start.
    """
    most = parts * _MOST_ROWS_A_PART
    with torch.device("cpu"):  # the copy fails in a capture, where kernels would silently not run
        rows = torch.arange(1, most + 1)[:, None]
        bounds = torch.minimum(torch.arange(parts + 1) * -(-rows // parts), rows)
        schedules = torch.zeros(most, parts, _SCHEDULE_COLUMNS, dtype=torch.int32)
        counts = torch.arange(most + 1, dtype=torch.int32)
    # The first columns are a part's first and last row, and its first and end block of keys.
    # A part whose first row is past the batch does nothing.
    schedules[..., 0], schedules[..., 1] = bounds[:, :-1], bounds[:, 1:] - 1
    schedules[..., 3] = blocks
    return schedules.to(device), counts.to(device)
