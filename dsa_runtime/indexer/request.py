"""`Request`: the arguments of one indexer call, and their checks."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor, check_integer, count_rows
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.windows import Windows, check_windows
from dsa_runtime.config.limits import MAX_K, MAX_ROWS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.indexer.batch import Batch, check_batch
from dsa_runtime.indexer.key_blocks import KeyBlocks, check_blocks
from dsa_runtime.jit.launch import Tensors
from dsa_runtime.topk.overlap import overlaps_itself
from dsa_runtime.topk.request import (
    UNMAPPED,
    IndexMap,
    Rules,
    check_mapping,
    check_per_row,
    check_rules,
    prepare_output,
)

OUT_PLACE, PAGES_PLACE = 10, 5
"""The indices of `out` and of the cache's pages among the tensors of `Request.arguments`."""
_NO_WINDOWS = None, None, None, None


class OutputForm(enum.Enum):
    """What a call's result lists."""

    POSITIONS = enum.auto()
    """The selected keys' positions in their windows."""
    SLOTS = enum.auto()
    """The selected keys' slots in the indexer's own cache."""
    TOKENS = enum.auto()
    """The tokens that those keys stand for, as positions or as slots of the attention's cache."""


class Output(NamedTuple):
    """Where the result goes, and in which form. `Indexer.select` documents the first four."""

    out: Tensor | None = None
    slots: bool = False
    slot_table: Tensor | None = None
    slot_page_size: int = 64
    expands: bool = False
    """Whether pooled keys are expanded to their tokens."""
    tokens: Tensor | None = None
    """Each row's length in tokens, if the expansion appends the tokens after the last key."""
    keeps_positions: bool = False
    """Whether the positions are needed too, in a tensor of their own, to be reused or recorded."""

    @property
    def form(self) -> OutputForm:
        if self.expands or self.slot_table is not None:
            return OutputForm.TOKENS
        return OutputForm.SLOTS if self.slots else OutputForm.POSITIONS


class Request(NamedTuple):
    """One call. Its fields may hold anything until it has passed `check_request`."""

    queries: Any
    weights: Any
    cache: Any
    windows: Any
    """The windows count keys, which may be pooled, and not tokens."""
    rules: Rules
    grouping: Grouping
    output: Output
    rows: int | None = None
    phase: str | None = None
    publish: KeyBlocks | None = None
    within: KeyBlocks | None = None
    whole_lengths: Tensor | None = None
    """Under context parallelism, the whole rows' lengths. The windows are then this rank's."""
    interleave: int | None = None

    @property
    def batch(self) -> Batch:
        return Batch(self.queries, self.weights, self.cache, self.windows)

    @property
    def mapping(self) -> IndexMap:
        """How this rank turns positions into the slots that the caller asked for."""
        output, table = self.output, self.output.slot_table
        if not output.slots:
            return UNMAPPED
        own: IndexMap = self.windows.mapping
        return own if table is None else IndexMap(table, output.slot_page_size, own.table_rows)

    @property
    def has_own_output(self) -> bool:
        """Whether the result is made from the positions, and not by mapping them in place."""
        output = self.output
        has_blocks = self.publish is not None or self.within is not None
        return output.keeps_positions or has_blocks or output.form is OutputForm.TOKENS

    def for_positions(self) -> "Request":
        """Return the request for this one's positions, in a new tensor."""
        unknown = self.rows is None and self.windows is None and self.queries is None
        rows = count_rows((self.output.out, 2)) if unknown else self.rows
        return self._replace(output=Output(tokens=self.output.tokens), rows=rows)

    def shape(self) -> tuple[int, int]:
        """Return `(rows, k)`, from as few arguments as can tell it."""
        if (rows := self.rows) is None:
            lengths = self.windows.lengths if isinstance(self.windows, Windows) else None
            rows = count_rows(
                (self.whole_lengths, 1), (lengths, 1), (self.queries, 3), (self.output.out, 2)
            )
        if rows is None:
            raise ArgumentError(
                "pass windows (a Windows with lengths of shape [rows]), "
                "or rows if nothing is scored here"
            )
        return check_integer("rows", rows, 0, MAX_ROWS), check_integer("k", self.rules.k, 1, MAX_K)

    def exchanged_shape(self, device: torch.device) -> tuple[int, int]:
        """Return the shape that ranks exchange. Published blocks follow each row's positions."""
        rows, k = self.shape()
        if self.publish is None:
            return rows, k
        return rows, k + check_blocks("publish", self.publish, rows, device).blocks.shape[1]

    def without_scoring(self) -> "Request":
        """Return the request without the arguments that only a rank that scores would read."""
        windows, output = self.windows if self.output.slots else None, self.output
        rows, k = self.shape()
        rules = Rules(k, None, 0, 0)
        return Request(
            None, None, None, windows, rules, self.grouping, output, rows, None, self.publish
        )

    def check_lengths(self, rows: int, device: torch.device) -> Tensor | None:
        """Return the whole rows' lengths in keys, or None if the caller passed no windows."""
        if self.whole_lengths is not None:
            return check_per_row("lengths", self.whole_lengths, rows, device)
        if self.windows is None:
            return None
        return check_windows(self.windows, rows, device, None).lengths

    def arguments(self) -> tuple[Tensors, list[Any]]:
        """Return every tensor and every setting, as `CallMemo` takes them. This never raises."""
        queries, weights, cache, windows = self.queries, self.weights, self.cache, self.windows
        rules, output, rows, phase = self.rules, self.output, self.rows, self.phase
        publish, within, interleave = self.publish, self.within, self.interleave
        out, slots, slot_table, page_size, expands, tokens, keeps = output
        table, lengths, table_rows, longest = windows if type(windows) is Windows else _NO_WINDOWS
        k, _, first, last = rules
        # 8.0 and True equal integers but are refused, so types count.
        settings: list[Any] = [rules, rows, phase, slots, page_size, expands, keeps, longest]
        settings += type(k), type(first), type(last), type(rows), type(page_size), type(longest)
        settings += type(windows), interleave, type(interleave)
        if isinstance(weights, Tensor) and weights.layout is torch.strided:
            settings.append(weights.data_ptr() & 15)  # a scorer reads them only if they are aligned
        pages = blocks = None
        if isinstance(cache, PagedKeyCache):
            pages = cache.data
            settings += cache.key_format, cache.quantisation, cache.tokens_per_key
        if publish is not None or within is not None:
            given = within if publish is None else publish
            blocks, size = given if type(given) is KeyBlocks else (None, None)
            settings += publish is None, size, type(size)
        batch = queries, weights, table, lengths, table_rows, pages
        return (*batch, slot_table, tokens, self.whole_lengths, blocks, out), settings


def check_request(request: Request, device: torch.device, scores: bool) -> Request:
    """Refuse wrong arguments, and return the request with plain tensors and integers.

    Args:
        scores: whether this rank scores. If not, it has no queries, weights or cache to check.
    """
    rows, k = request.shape()
    if not scores:
        request = request.without_scoring()
    request = request._replace(rows=None if request.rows is None else rows)
    request = _check_output(request, rows, k, device)
    if request.publish is not None:
        request = request._replace(publish=_check_published(request.publish, rows, device))
    return _check_scoring(request, rows, device) if scores else request


def _check_scoring(request: Request, rows: int, device: torch.device) -> Request:
    whole_lengths, within, rules = request.whole_lengths, request.within, request.rules
    if whole_lengths is not None:
        whole_lengths = check_per_row("lengths", whole_lengths, rows, device)
    queries, weights, cache, windows = check_batch(*request.batch, device)
    request.grouping.check_cache(cache)
    if queries.shape[0] != rows:
        origin = "rows is" if whole_lengths is None else "lengths has"
        raise ArgumentError(f"{origin} {rows}, but queries has {queries.shape[0]}")
    if within is not None:
        if request.publish is not None:
            raise ArgumentError("pass publish or within, not both: blocks come from whole rows")
        within = check_blocks("within", within, rows, device)
        if device.type == "cpu":
            within.check_order()
    k, first, last = check_rules(*rules)
    return request._replace(
        queries=queries,
        weights=weights,
        windows=windows,
        rules=Rules(k, rules.tie_break, first, last),
        within=within,
        whole_lengths=whole_lengths,
    )


def _check_output(request: Request, rows: int, k: int, device: torch.device) -> Request:
    grouping, windows = request.grouping, request.windows
    out, slots, table, page_size, expands, tokens, keeps = request.output
    if expands and grouping.longest_tail and tokens is None:
        raise ArgumentError("pass windows on every rank: a row's length gives its tail")
    if tokens is not None:
        tokens = check_per_row("lengths", tokens, rows, device)
    if out is not None:
        out = prepare_output(out, rows, grouping.result_width(k) if expands else k, device)
    if slots:
        windows = check_windows(windows, rows, device, None)
    if table is not None:
        if not slots:
            raise ArgumentError("slot_table is given, but slots is False")
        try:
            mapping = check_mapping(IndexMap(table, page_size, windows.table_rows), rows, device)
        except ArgumentError as error:
            raise ArgumentError(f"slot_table and slot_page_size: {error}") from None
        table, page_size = mapping.page_table, mapping.page_size
    elif slots and expands and grouping.tokens_per_key > 1:
        raise ArgumentError(
            "the windows' page table holds pooled keys, and the result lists tokens; "
            "with slots=True, pass the attention's page table as slot_table"
        )
    page_size = Output().slot_page_size if table is None else page_size
    output = Output(out, bool(slots), table, page_size, expands, tokens, keeps)
    return request._replace(windows=windows, output=output)


def _check_published(given: KeyBlocks, rows: int, device: torch.device) -> KeyBlocks:
    size = check_blocks("publish", given, rows, device).size
    blocks = as_tensor("publish.blocks", given.blocks, written=True)
    if overlaps_itself(blocks):
        raise ArgumentError(f"publish.blocks has strides {blocks.stride()}, so it shares memory")
    return KeyBlocks(blocks, size)
