"""The sync modes in which ranks send whole rows in a buffer apart from the result."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.kernels.common.candidates import VECTOR_WORDS, list_vectors
from dsa_runtime.kernels.elias_fano.launcher import RowCode, launch_decoding
from dsa_runtime.kernels.header.launcher import HeaderSettings, launch_header
from dsa_runtime.kernels.mapping.launcher import launch_mapping
from dsa_runtime.sync import elias_fano
from dsa_runtime.sync.header import HEADER_WORDS, CallDigest, MismatchFlag
from dsa_runtime.sync.modes import Broadcast, SyncMode
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import IndexMap


@dataclass(frozen=True)
class GatheredRows(SyncMode):
    """A rank's part is a header and then `rows_each` rows, of which the last may be spare."""

    code: RowCode | None = field(default=None, kw_only=True)
    """If set, a rank selects into the first rows of the result, and `encode` fills its part."""
    header_words: ClassVar[int] = HEADER_WORDS

    @abstractmethod
    def rows_each(self, rows: int) -> int:
        """Return the number of rows that each rank sends, for a batch of `rows`."""

    def part_shape(self, rows: int, k: int) -> tuple[int, ...]:
        vectors = list_vectors(self.rows_each(rows) * self._row_words(k))
        return (self.header_words + VECTOR_WORDS * vectors if rows else 0,)

    def rows_in(self, part: Tensor, result: Tensor) -> Tensor:
        if self.code is None:
            return self._sent_rows(part, *result.shape)
        return result[: self.rows_each(len(result))]

    def encode(self, part: Tensor, result: Tensor, config: KernelConfig) -> None:
        assert self.code is not None
        coded = self._sent_rows(part, *result.shape)
        elias_fano.encode(self.code, self.rows_in(part, result), coded, config)

    def blank(self, rows: int, k: int, device: torch.device) -> Tensor:
        part = super().blank(rows, k, device)
        if self.code is not None:
            part[self.header_words :] = 0
        return part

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
        """Write the ranks' rows to `out` in the batch's order, and decode and map them on the way.

        Args:
            places: int32 `[rows, 2]`, each row's rank and its index among that rank's rows. None
                if the ranks took the rows in turn.
        """
        (rows, k), code = out.shape, self.code
        if not rows:
            return
        if out.is_cuda:
            target = mismatch.target if self.header_words else None
            if code is None:
                launch_mapping(out, mapping, config, received, places, target)
            else:
                launch_decoding(code, out, mapping, config, received, places, target)
            return
        if self.header_words and mismatch.check_on_cpu(received)[1]:
            out.fill_(-1)
            return
        every, senders, words = torch.arange(rows), len(received), self._row_words(k)
        rank, index = (every % senders, every // senders) if places is None else places.T
        sent = received.narrow(1, self.header_words, self.rows_each(rows) * words)
        ordered = sent.unflatten(1, (-1, words))[rank, index]
        if code is None:
            out.copy_(ordered)
        else:
            elias_fano.decode_on_cpu(code, ordered, out)
        map_positions(out, mapping, config)

    def _row_words(self, k: int) -> int:
        return k if self.code is None else self.code.row_words

    def _sent_rows(self, part: Tensor, rows: int, k: int) -> Tensor:
        words, first = self._row_words(k), self.header_words if rows else 0
        return part.as_strided((self.rows_each(rows), words), (words, 1), first)


class CodedBroadcast(GatheredRows):
    """`Broadcast` for a large result: the leader sends every row, coded and with no header."""

    header_words = 0

    @property
    def needs_scores(self) -> bool:
        return self.rank == 0

    def rows_each(self, rows: int) -> int:
        return rows

    def exchange(self, group: Broadcaster, part: Tensor) -> Tensor:
        return group.broadcast(part)[None]


class Sharded(GatheredRows):
    """Rank r of n computes rows r, r + n, r + 2 n and so on.

    Neighbouring rows have much the same length. So however lengths rise down the batch, the ranks'
    work differs by at most one row for each sequence, and the host need not read the lengths.
    """

    def own_rows(self, rows: int) -> slice:
        return slice(min(self.rank, rows), rows, self.ranks)

    def rows_each(self, rows: int) -> int:
        return -(-rows // self.ranks)


def coded_if_large(mode: SyncMode, rows: int, k: int, bound: int | None) -> SyncMode:
    """Return the mode that sends the same rows in the Elias-Fano code, if that pays; else `mode`.

    Args:
        bound: every row is ascending positions below this. None if that is not certain.
    """
    if bound is None or (code := elias_fano.choose_code(rows, k, bound)) is None:
        return mode
    if isinstance(mode, Broadcast):
        return CodedBroadcast(mode.ranks, mode.rank, code=code)
    return replace(mode, code=code) if isinstance(mode, GatheredRows) else mode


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
