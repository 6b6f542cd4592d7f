"""The specification of a selection: slow, plain, and what every fast path is tested against."""

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor


def reference_topk(
    scores: Tensor,
    lengths: Tensor | None,
    k: int,
    row_starts: Tensor | None = None,
    tie_break: str | None = None,
    *,
    keep_first: int = 0,
    keep_last: int = 0,
    page_table: Tensor | None = None,
    page_size: int = 64,
    table_rows: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Return, on the CPU, the bytes that `select_topk` gives for the same valid arguments."""
    scores = as_tensor("scores", scores)
    rows, cols = scores.shape
    result = torch.full((rows, k), -1, dtype=torch.int32)
    for row in range(rows):
        start = 0 if row_starts is None else int(row_starts[row])
        length = cols - start if lengths is None else int(lengths[row])
        if length <= 0:
            continue
        window = scores[row, start : start + length].detach().cpu().float()
        chosen = _best_positions(window, k, tie_break == "large", keep_first, keep_last)
        if page_table is not None:
            owner = row if table_rows is None else int(table_rows[row])
            pages = as_tensor("page_table", page_table)[owner].cpu()
            chosen = pages[chosen // page_size] * page_size + chosen % page_size
        if offsets is not None:
            chosen = chosen + int(offsets[row])
        result[row, : len(chosen)] = chosen
    return result


def _best_positions(
    window: Tensor, k: int, prefer_large: bool, keep_first: int, keep_last: int
) -> Tensor:
    positions = torch.arange(len(window))
    if prefer_large:
        positions = positions.flip(0)
    # A stable sort leaves equal scores in the order above. It puts NaN first and ties -0 with +0.
    ranked = positions[torch.sort(window[positions], descending=True, stable=True).indices]
    forced = (ranked < keep_first) | (ranked >= len(window) - keep_last)
    return torch.cat([ranked[forced], ranked[~forced]])[:k].sort().values
