"""Which rank reads which keys, on the CPU. The kernels in kernels/division do the same on a GPU.

A division depends only on the rows' lengths and sequences. So every rank arrives at the same one,
whichever pages hold its keys. No division changes a result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.cache.windows import Windows
from dsa_runtime.kernels.common.candidates import list_vectors
from dsa_runtime.kernels.division.shapes import MIN_PAGES_PER_RANK, AssignmentShape, DivisionShape
from dsa_runtime.sync.candidates import RowLists
from dsa_runtime.topk.request import Rules


class KeyRanges(NamedTuple):
    """One rank's range of keys in each row. The fields are the columns of an int32 tensor, in the
    order of the kernels' struct."""

    start: Tensor
    """The range's first position in the row. It is the start of a page."""
    tokens: Tensor
    """The range's length. It is 0 if this rank has no part of the row."""
    entry: Tensor
    """Where the range's first page is in a `flat_table`. Only the kernels use it."""
    leader: Tensor
    """The first of the neighbouring rows that are cut together with this one."""
    skip: Tensor
    """The forced tokens at the start of the range, which are not selected by score."""
    selectable: Tensor
    """The tokens after those that are not forced either."""
    positions: Tensor
    keys: Tensor
    """Where in this rank's part the candidates' positions and radix keys go."""


def divide_keys(shape: DivisionShape, rank: int, windows: Windows, rules: Rules) -> Tensor:
    """Return int32 `[2, rows, 8]`: `rank`'s `KeyRanges`, and the `RowLists` that it will receive.

    A *run* is a few neighbouring rows of one sequence, which share one reading of their longest
    window. The pages of all runs are laid end to end and cut into equal ranges, one for each rank.
    A cut that would leave fewer than k keys on one side moves to that end of the run, so a short
    run stays whole.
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
    if total < MIN_PAGES_PER_RANK * shape.ranks:
        first = last = index % shape.ranks
    cut, vectors = first < last, list_vectors(shape.k)

    def place(sender: Tensor, offset: int = 0) -> tuple[Tensor, Tensor]:
        """Return where `sender`'s positions and radix keys are, if parts are `offset` apart."""
        positions, keys = 2 * index, 2 * index + 1
        if not shape.gathers:
            later = (sender > first).long()
            for_cut = shape.rows + 3 * ((sender - later) * shape.run_rows + member)
            positions, keys = torch.where(later > 0, for_cut + 1, index), for_cut + 2 * later
        base = shape.headers + sender * offset
        return base + positions * vectors, (base + keys * vectors) * cut

    apart = shape.part_vectors * shape.gathers
    step = torch.tensor(apart or 3 * shape.run_rows * vectors)
    firsts = (column * scored for column in (last - first + 1, *place(first, apart)))
    laters = (column * scored * cut for column in (*place(first + 1, apart), step, cut))
    lists = RowLists(lengths, *firsts, *laters)

    has_range = (pages > 0) & (first <= rank) & (rank <= last)
    begin = (rank * each - start) * (has_range & (first < rank)) * PAGE_TOKENS
    end = torch.where(last == rank, pages, (rank + 1) * each - start) * PAGE_TOKENS
    own = scored & has_range & (begin < lengths)
    tokens, skip = torch.minimum(end, lengths) - begin, (rules.keep_first - begin).clamp(min=0)
    count = (torch.minimum(tokens, lengths - rules.keep_last - begin) - skip).clamp(min=0)
    sent = (column * own for column in (skip, count, *place(torch.tensor(rank))))
    ranges = KeyRanges(begin, tokens * own, torch.full_like(index, -1), leader, *sent)
    return torch.stack([torch.stack(ranges, 1).int(), lists.stacked()])


def assign_rows(shape: AssignmentShape, lengths: Tensor) -> Tensor:
    """Return each row's place among the `shape.ranks * shape.rows_each` rows that are gathered.

    Rows go to the ranks in tiles of neighbours. Each rank must get the same number of tiles, and
    should get the same number of pages. So the tiles that are longer than the mean and those that
    are not are merged into one order, each kind keeping the batch's order, such that the long
    tiles' excess keeps level with the short tiles' shortfall. Any consecutive tiles in that order
    then average close to the mean. Each rank takes one such range, sorted back into batch order.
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
