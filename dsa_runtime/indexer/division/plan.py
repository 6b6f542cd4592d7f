"""Which rank reads which keys. The kernels divide_keys.cu and deal_rows.cu do the same on a GPU.

A plan rests on the rows' lengths and sequences alone, so every rank makes the same one, wherever
its keys lie. No plan changes a result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.kernels.common.candidates import list_quads
from dsa_runtime.kernels.division.shapes import LEAST_PAGES, DealingShape, DivisionShape
from dsa_runtime.sync.candidates import MergeRules, RowLists


class RowPieces(NamedTuple):
    """The columns of an int32 `[rows, 8]` tensor, as in kernels/division/piece.cuh."""

    start: Tensor
    tokens: Tensor
    entry: Tensor
    leader: Tensor
    skip: Tensor
    selectable: Tensor
    positions: Tensor
    keys: Tensor


def divide_keys(shape: DivisionShape, rank: int, windows: Windows, rules: MergeRules) -> Tensor:
    """`rank`'s packed `RowPieces`, stacked on the `RowLists` of all that it will receive.

    A run is some neighbouring rows of one sequence, which reads its longest window once. All runs'
    pages are laid end to end and cut into equal stretches, one for each rank. A cut that would
    leave fewer than k keys on one side moves to that end of the run, so a short run stays whole.
    """
    lengths, owners = windows.lengths.long().clamp(min=0), windows.owners()
    index = torch.arange(shape.rows)
    scored = (lengths > shape.k) & (rules.free > 0)
    starts_sequence = torch.cat([torch.tensor([True]), owners[1:] != owners[:-1]])
    member = (index - (index * starts_sequence).cummax(0).values) % shape.run_rows
    leader = index - member
    of_runs = torch.zeros_like(index).scatter_reduce_(0, leader, _pages(lengths) * scored, "amax")
    pages, start = of_runs[leader], (of_runs.cumsum(0) - of_runs)[leader]

    total = int(of_runs.sum())
    each = max(-(-total // shape.ranks), 1)
    least = ((pages + 1) // 2).clamp(max=pages_for(shape.k))
    first = (start + least - 1) // each
    last = (start + torch.maximum(pages - pages_for(shape.k), least - 1)) // each
    if total < LEAST_PAGES * shape.ranks:
        first = last = index % shape.ranks
    cut, quads = first < last, list_quads(shape.k)

    def place(sender: Tensor, offset: int = 0) -> tuple[Tensor, Tensor]:
        """The lines of `sender`'s lists, in a buffer whose parts are `offset` apart."""
        positions, keys = 2 * index, 2 * index + 1
        if not shape.gathers:
            later = (sender > first).long()
            for_cut = shape.rows + 3 * ((sender - later) * shape.run_rows + member)
            positions, keys = torch.where(later > 0, for_cut + 1, index), for_cut + 2 * later
        base = 1 + sender * offset
        return base + positions * quads, (base + keys * quads) * cut

    apart = shape.part_quads * shape.gathers
    step = torch.tensor(apart or 3 * shape.run_rows * quads)
    firsts = (column * scored for column in (last - first + 1, *place(first, apart)))
    laters = (column * scored * cut for column in (*place(first + 1, apart), step, cut))
    lists = RowLists(lengths, *firsts, *laters)

    has_piece = (pages > 0) & (first <= rank) & (rank <= last)
    begin = (rank * each - start) * (has_piece & (first < rank)) * PAGE_TOKENS
    end = torch.where(last == rank, pages, (rank + 1) * each - start) * PAGE_TOKENS
    own = scored & has_piece & (begin < lengths)
    tokens, skip = torch.minimum(end, lengths) - begin, (rules.keep_first - begin).clamp(min=0)
    count = (torch.minimum(tokens, lengths - rules.keep_last - begin) - skip).clamp(min=0)
    sent = (column * own for column in (skip, count, *place(torch.tensor(rank))))
    pieces = RowPieces(begin, tokens * own, torch.full_like(index, -1), leader, *sent)
    return torch.stack([torch.stack(pieces, 1).int(), lists.packed()])


def deal_rows(shape: DealingShape, lengths: Tensor) -> Tensor:
    """Each row's place among the `shape.ranks * shape.rows_each` that are gathered.

    Each rank must get the same number of tiles, and should get the same number of pages. So the
    tiles above the mean and the others, each kind in the batch's order, are merged into one order,
    in which the pages that one kind has too many keep level with those that the other lacks. Any
    stretch of that order then has close to the mean. A rank takes one, in the batch's order.
    """
    tiles, tile_rows = shape.tiles, shape.tile_rows
    pages = torch.zeros(tiles * tile_rows, dtype=torch.int64)
    pages[: shape.rows] = _pages(lengths.long()) * (lengths > shape.k)
    excess = pages.view(tiles, tile_rows).sum(1) * tiles - pages.sum()
    is_long = excess > 0
    through = torch.where(is_long, (excess * is_long).cumsum(0), (excess * ~is_long).cumsum(0))
    order = (2 * (2 * through - excess).abs() + is_long).argsort(stable=True)
    ranks = torch.empty_like(order).index_put_((order,), torch.arange(tiles) * shape.ranks // tiles)
    in_ranks, by_rank = ranks.sort(stable=True)
    slots = torch.arange(tiles) - torch.searchsorted(in_ranks, in_ranks)
    firsts = in_ranks * shape.rows_each + slots * tile_rows
    places = torch.empty_like(firsts).index_put_((by_rank,), firsts)[:, None]
    return (places + torch.arange(tile_rows)).flatten()[: shape.rows].int()


def _pages(lengths: Tensor) -> Tensor:
    return (lengths + PAGE_TOKENS - 1) // PAGE_TOKENS
