"""The sync modes in which each rank selects whole rows, and an all-gather joins them."""

from abc import abstractmethod

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.common.candidates import VECTOR_WORDS, list_vectors
from dsa_runtime.kernels.header.launcher import HeaderSettings, launch_header
from dsa_runtime.kernels.mapping.launcher import launch_mapping
from dsa_runtime.sync.header import HEADER_WORDS, CallDigest, MismatchFlag
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap


class GatheredRows(SyncMode):
    """A rank's part is a header and then `rows_each` rows, of which the last may be spare."""

    @abstractmethod
    def rows_each(self, rows: int) -> int:
        """Return the number of rows that each rank sends, for a batch of `rows`."""

    def part_shape(self, rows: int, k: int) -> tuple[int, ...]:
        return (
            HEADER_WORDS + VECTOR_WORDS * list_vectors(self.rows_each(rows) * k) if rows else 0,
        )

    def rows_in(self, part: Tensor, rows: int, k: int) -> Tensor:
        return part.as_strided((self.rows_each(rows), k), (k, 1), HEADER_WORDS if rows else 0)

    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        return group.all_gather(part)

    def reorder(
        self,
        received: Tensor,
        places: Tensor | None,
        out: Tensor,
        mapping: IndexMap,
        mismatch: MismatchFlag,
        config: KernelConfig,
    ) -> None:
        """Write the ranks' rows to `out` in the batch's order, and map them on the way.

        Args:
            places: int32 `[rows, 2]`, each row's rank and its index among that rank's rows. None
                if the ranks took the rows in turn.
        """
        rows, k = out.shape
        if not rows:
            return
        if out.is_cuda:
            launch_mapping(out, mapping, config, received, places, mismatch.target)
            return
        if mismatch.check_on_cpu(received)[1]:
            out.fill_(-1)
            return
        every = torch.arange(rows)
        rank, index = (every % self.ranks, every // self.ranks) if places is None else places.T
        sent = received[:, HEADER_WORDS : HEADER_WORDS + self.rows_each(rows) * k]
        out.copy_(sent.unflatten(1, (-1, k))[rank, index])
        map_positions(out, mapping, config)


class Sharded(GatheredRows):
    """Rank r of n computes rows r, r + n, r + 2 n and so on.

    Neighbouring rows have much the same length. So however lengths rise down the batch, the ranks'
    work differs by at most one row for each sequence, and the host need not read the lengths.
    """

    def own_rows(self, rows: int) -> slice:
        return slice(min(self.rank, rows), rows, self.ranks)

    def rows_each(self, rows: int) -> int:
        return -(-rows // self.ranks)


def write_header(
    part: Tensor,
    shape: tuple[int, int],
    windows: tuple[Tensor | None, Tensor | None],
    digest: CallDigest,
    config: KernelConfig,
) -> None:
    """Write the header of a `Sharded` part.

    Args:
        shape: the rows and columns of the whole batch's scores.
        windows: the whole batch's lengths and row_starts, as in `select_topk`.
    """
    (rows, columns), (lengths, starts) = shape, windows
    if part.is_cuda:
        settings = HeaderSettings(rows, columns if lengths is None else 0, digest.settings, config)
        launch_header((part, lengths, starts, digest.tokens), settings)
        return
    starts = part.new_zeros(rows) if starts is None else starts
    lengths = columns - starts if lengths is None else lengths
    digest.write_on_cpu(part[:HEADER_WORDS], lengths, starts * (lengths > 0))
