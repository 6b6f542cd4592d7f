"""A rank's share of the keys, with our scorer on a GPU: launches made once for a layout."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.indexer.batch import Batch
from dsa_runtime.indexer.chunks import Chunks, query_floats, query_views, scratch_floats
from dsa_runtime.indexer.division.plan import RowPieces
from dsa_runtime.indexer.scorers.native import NativeScorer
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import ByLayout, Launch, layout_of
from dsa_runtime.kernels.common.chunk import UNPACKED
from dsa_runtime.kernels.division.launcher import (
    Divided,
    flat_table,
    launch_division,
    launch_selection,
    prepare_scoring_pieces,
)
from dsa_runtime.kernels.division.shapes import DivisionShape
from dsa_runtime.kernels.scoring.launcher import (
    ScoringSettings,
    ScoringTensors,
    describe_cache,
    has_wgmma,
    launch_scoring,
)

_Settings = tuple[DivisionShape, Divided]
_TOKENS_AT, _ENTRY_AT = (4 * RowPieces._fields.index(name) for name in ("tokens", "entry"))


class _PieceChunk(NamedTuple):
    """Some rows, and the bytes before them in the queries, the weights and the pieces."""

    score: Launch
    select: Launch
    offsets: list[int]


class _PreparedPieces(NamedTuple):
    """The scratch holds a chunk's scores, and all the quantised queries and their weights."""

    floats: int
    plan: Launch | None
    """None: there is one chunk, whose scorer plans."""
    quantise: Launch | None
    quantised_at: tuple[int, int]
    chunks: list[_PieceChunk]


class PieceLaunches:
    """The scorer is given every row, and most are empty. A piece's row of the page table is that
    of a `flat_table`, so nothing is copied."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._prepared = ByLayout[_PreparedPieces | None]()
        self._caches = ByLayout[Sequence[int]]()

    def select(
        self, batch: Batch, settings: _Settings, pieces: Tensor, lists: Tensor, part: Tensor
    ) -> bool:
        """Plan, score and select for a checked batch. False if `Chunks` must score it."""
        if not batch.is_quantised and batch.weights.dtype != torch.float32:
            batch = batch._replace(weights=batch.weights.float())
        cache, others = batch.cache, [settings, batch.weights.data_ptr() & 15]
        others += cache.key_format, cache.quantisation
        key, addresses = layout_of((batch.queries, batch.weights, *batch.windows[:3]), others)
        try:
            prepared = self._prepared[key]
        except KeyError:
            prepared = self._prepared.remember(key, self._prepare(batch, settings, pieces, part))
        if prepared is None:
            return False
        pages = cache.data
        where = pages.data_ptr(), pages.shape[0], pages.stride(0)
        words = self._caches.get(where) or self._caches.remember(
            where, describe_cache(pages, cache.key_format, self._chunks.kernels)
        )
        queries, weights, table, lengths, table_rows = addresses
        scratch = part.new_empty(prepared.floats)
        scores, planned, sent = scratch.data_ptr(), pieces.data_ptr(), part.data_ptr()
        planning: tuple[int, ...] = lengths, table_rows, planned, lists.data_ptr(), sent
        if prepared.plan is not None:
            prepared.plan(planning)
            planning = ()
        if prepared.quantise is not None:
            given, (queries, weights) = (queries, weights), prepared.quantised_at
            queries, weights = scores + queries, scores + weights
            prepared.quantise((*given, queries, weights))
        for score, select, (to_queries, to_weights, to_pieces) in prepared.chunks:
            own = planned + to_pieces
            windows = table, own + _TOKENS_AT, own + _ENTRY_AT
            rows = queries + to_queries, weights + to_weights, scores
            score((*rows, *windows, *UNPACKED, *words, *planning))
            select((scores, own, sent))
        return True

    def _prepare(
        self, batch: Batch, settings: _Settings, pieces: Tensor, part: Tensor
    ) -> _PreparedPieces | None:
        queries, weights, cache, windows = batch
        scorer, budget, kernels = self._chunks
        rows, heads = weights.shape
        columns, table = pages_for(windows.width) * PAGE_TOKENS, flat_table(windows.page_table)
        for_queries = 0 if batch.is_quantised else rows * query_floats(batch)
        floats = scratch_floats(budget, max(rows * columns + for_queries, 1))
        if (
            not (isinstance(scorer, NativeScorer) and heads in cache.key_format.head_counts)
            or windows.width <= settings[0].k  # nothing is scored
            or table is None
            or floats < columns + for_queries
            or (batch.is_quantised and not batch.is_dense)
        ):
            return None
        fitting, rows_each = min((floats - for_queries) // columns, rows), batch.rows_each
        if 0 < rows_each <= fitting < rows:
            fitting -= fitting % rows_each
        scratch = torch.empty(floats, dtype=torch.float32, device=part.device)
        quantise, into, room = None, (queries, weights), fitting * columns
        if not batch.is_quantised:
            into = query_views(batch, scratch, room)
            quantise = cache.key_format.prepare_queries(
                queries, weights, into, cache.quantisation, kernels
            )
        planning = windows.lengths, windows.table_rows, windows.page_table
        scorer_plans = fitting == rows and has_wgmma(describe_gpu(part.get_device(), kernels))
        chunks = []
        for first in range(0, rows, fitting):
            some = slice(first, first + fitting)
            own = RowPieces(*pieces[some].T)
            scores = scratch.as_strided((len(own.tokens), columns), (columns, 1))
            scoring = (
                ScoringTensors(into[0][some], into[1][some], scores, table, own.tokens, own.entry),
                ScoringSettings(cache.key_format, 0, rows_each, kernels),
            )
            if scorer_plans:
                score = prepare_scoring_pieces(scoring, planning, settings)
            else:
                score = launch_scoring.prepare(*scoring)
            select = launch_selection.prepare((scores, pieces, part), settings)
            offsets = [each[:first].nbytes for each in (*into, pieces)]
            chunks.append(_PieceChunk(score, select, offsets))
        plan = None if scorer_plans else launch_division.prepare(planning, settings)
        return _PreparedPieces(
            floats, plan, quantise, (4 * room, 4 * room + into[0].nbytes), chunks
        )
