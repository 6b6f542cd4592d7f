"""`KeyBlocks`: for each row, the blocks of keys among which a later layer selects."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import check_device, check_integer, check_tensor
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.config.limits import MAX_K, MAX_ROWS
from dsa_runtime.errors import ArgumentError


class KeyBlocks(NamedTuple):
    """Block `b` is keys `b * size` to `b * size + size - 1` of a row's window."""

    blocks: Tensor
    """int32 `[rows, count]`: each row's block numbers in ascending order, padded with -1."""
    size: int
    """The keys in a block: a power of two, up to 64."""

    @classmethod
    def empty(
        cls, rows: int, count: int, size: int, device: torch.device | str = "cpu"
    ) -> "KeyBlocks":
        """Return blocks for `Indexer.select(publish=...)` to fill. Until then, no row has any."""
        shape = check_integer("rows", rows, 0, MAX_ROWS), check_integer("count", count, 1, MAX_K)
        device = check_device(device)
        return cls(torch.full(shape, -1, dtype=torch.int32, device=device), _check_size(size))

    def check_order(self) -> None:
        """Refuse blocks that do not ascend. This reads their values, so it waits for a GPU."""
        earlier, later = self.blocks[:, :-1], self.blocks[:, 1:]
        wrong = self.blocks < -1
        wrong[:, 1:] |= (later >= 0) & ((later <= earlier) | (earlier < 0))
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise ArgumentError(
                f"within.blocks[{row}, {column}] is {int(self.blocks[row, column])}; "
                "a row's blocks must ascend, and then be padded with -1"
            )


def check_blocks(name: str, given: object, rows: int, device: torch.device) -> KeyBlocks:
    if not isinstance(given, KeyBlocks):
        raise ArgumentError(f"{name} must be a KeyBlocks, got {type(given).__name__}")
    blocks = check_tensor(f"{name}.blocks", given.blocks, (torch.int32,), [rows, "count"], device)
    check_integer(f"the count of {name}.blocks", blocks.shape[1], 1, MAX_K)
    return KeyBlocks(blocks, _check_size(given.size))


def _check_size(size: int) -> int:
    size = check_integer("a block's size", size, 1, PAGE_TOKENS)
    if PAGE_TOKENS % size:
        raise ArgumentError(f"a block's size must be a power of two, got {size}")
    return size
