"""The steps that select from scores which the caller has computed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import as_tensor, check_integer, count_rows
from dsa_runtime.config.limits import MAX_K, MAX_ROWS
from dsa_runtime.errors import ArgumentError
from dsa_runtime.jit.launch import Tensors
from dsa_runtime.sync.context_parallel import ContextParallel, SliceCandidates, WholeRows
from dsa_runtime.sync.describing import describe_lengths, describe_sent_indices, describe_values
from dsa_runtime.sync.gathered_rows import GatheredRows, Sharded, coded_if_large, write_header
from dsa_runtime.sync.header import HEADER_WORDS, CallDigest, digest_settings
from dsa_runtime.sync.modes import SyncMode
from dsa_runtime.sync.received_rows import check_received
from dsa_runtime.sync.step import Pending, Step, StepContext
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.host_checks import check_host_values
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import (
    OUT_PLACE,
    UNMAPPED,
    IndexMap,
    Rules,
    Selection,
    check_mapping,
    check_per_row,
    check_rules,
    check_selection,
    prepare_output,
)
from dsa_runtime.topk.run import run_selection
from dsa_runtime.tracing import mark_written


@dataclass(slots=True)
class _Exchanging(Pending[Tensor]):
    """Puts the result together in `out` after the collective, and applies `mapping`."""

    context: StepContext
    out: Tensor
    mapping: IndexMap
    candidates: SliceCandidates | None = None

    def assemble(self, received: Tensor) -> Tensor:
        # The kernel that assembles also maps, unless the audit has to see positions first.
        context, out = self.context, self.out
        mapping = UNMAPPED if context.audits else self.mapping
        if self.candidates is not None:
            self.candidates.merge(received, out, mapping, context.mismatch)
        elif isinstance(self.mode, GatheredRows):
            self.mode.reorder(received, None, out, mapping, context.mismatch, context.kernels)
        else:
            map_positions(out, mapping, context.kernels)
        return out

    def finish(self, selection: Tensor) -> Tensor:
        if self.context.audits:
            map_positions(selection, self.mapping, self.context.kernels)
        return selection


@dataclass(slots=True)
class _Following(Pending[Tensor]):
    """A follower on the CPU, which checks the positions against its `lengths`, then maps them."""

    unmapped: _Exchanging
    mapping: IndexMap
    lengths: Tensor

    def assemble(self, received: Tensor) -> Tensor:
        return self.unmapped.assemble(received)

    def finish(self, selection: Tensor) -> Tensor:
        check_received(selection, self.lengths)
        map_positions(selection, self.mapping, self.unmapped.context.kernels)
        return selection


@dataclass(slots=True)
class ScoresStep(Step[Tensor]):
    """The step of `TopKRuntime.select`, whose arguments come as `Selection.of` takes them.

    The scores hold every row. If `rows` is given, they may hold only this rank's rows, or be None.
    """

    context: StepContext
    mode: SyncMode
    tensors: Tensors
    numbers: list[Any]
    rows: int | None = None
    phase: str | None = None
    backend: str | Backend | None = None

    def result_shape(self) -> tuple[int, int]:
        scores, lengths, out = self.tensors[0], self.tensors[1], self.tensors[OUT_PLACE]
        if self.rows is not None:
            rows = check_integer("rows", self.rows, 0, MAX_ROWS)
        elif type(scores) is Tensor and len(shape := scores.shape) == 2:
            rows = shape[0]  # the usual case, without the cost of a search
        elif (found := count_rows((scores, 2), (lengths, 1), (out, 2))) is not None:
            rows = found
        elif scores is None:
            raise ArgumentError("with scores=None, pass rows so that the result's shape is known")
        else:
            got = list(as_tensor("scores", scores).shape)
            raise ArgumentError(f"scores must be a tensor of shape [rows, cols], got {got}")
        return rows, check_integer("k", self.numbers[0], 1, MAX_K)

    def mode_for(self, rows: int, k: int) -> SyncMode:
        if self.backend is not None and self.backend != "native":
            return self.mode
        return coded_if_large(self.mode, rows, k, self.context.position_bound)

    def whole_windows(self) -> tuple[int, Tensor]:
        """Return the columns of the scores and each row's length, on a rank that has every row."""
        request, rows = Selection.of(self.tensors, self.numbers), self.result_shape()[0]
        columns = _check_placement(request.scores, self.context.device, (rows,)).shape[1]
        return columns, self._lengths(request, columns)

    def _lengths(self, request: Selection, columns: int) -> Tensor:
        lengths, starts = self._check_windows(request)
        if lengths is not None:
            return lengths
        whole = torch.full((self.result_shape()[0],), columns, device=self.context.device)
        return whole if starts is None else whole - starts

    def describe(self) -> dict[str, str]:
        context, request, details = self.context, Selection.of(self.tensors, self.numbers), {}
        lengths, starts = self._check_windows(request)
        if request.scores is not None and self.mode.needs_scores:
            lengths = self._lengths(request, request.scores.shape[1])
        if lengths is not None:
            details["lengths"] = describe_lengths(lengths)
        if lengths is not None and self.mode.needs_scores:
            starts = torch.zeros_like(lengths) if starts is None else starts * (lengths > 0)
            details["row_starts"] = describe_values("row_starts", starts)
            details["rules"] = _checked_rules(request).describe()
            details["backend"] = f"backend {context.backend_for(self.phase, self.backend).name!r}"
        if context.maps_in(self.mode) and self.mode.communicates and not self.mode.merges:
            mapping = check_mapping(request.mapping, self.result_shape()[0], context.device)
            details["form"] = "positions" if mapping.is_identity else "mapped indices"
            if lengths is not None:
                details["mapping"] = describe_sent_indices(mapping, lengths)
        coded = self.mode_for(*self.result_shape()) is not self.mode
        details["code"] = "compressed rows" if coded else "int32 rows, as for another backend"
        return details

    def compute(self) -> Pending[Tensor]:
        context, (rows, k) = self.context, self.result_shape()
        mode = self.mode_for(rows, k)
        request, out = Selection.of(self.tensors, self.numbers), self._prepare_output(rows, k)
        mapping = self._check_mapping(request.mapping, out)
        part = out if mode.part_is_result else out.new_empty(mode.part_shape(rows, k))
        if rows and isinstance(mode, Sharded):  # first, because `out` may overlap the lengths
            self._write_header(request, rows, part)
        if mode.needs_scores:
            self._select(request, rows, mode.rows_in(part, out))
            if isinstance(mode, GatheredRows) and mode.code:
                mode.encode(part, out, context.kernels)
        elif out.is_cpu and request.lengths is not None and not context.maps_in(mode):
            lengths = check_per_row("lengths", request.lengths, rows, out.device).clone()
            unmapped = _Exchanging(mode, part, context, out, UNMAPPED)
            return _Following(mode, part, unmapped, mapping, lengths)
        later = UNMAPPED if context.maps_in(mode) else mapping
        return _Exchanging(mode, part, context, out, later)

    def _write_header(self, request: Selection, rows: int, part: Tensor) -> None:
        if request.scores is None and request.lengths is None:  # a rank that has no row
            part[:HEADER_WORDS] = 0
            return
        sends_slots = self.context.maps_in(self.mode) and not request.mapping.is_identity
        digest = CallDigest(digest_settings(_checked_rules(request).describe(), sends_slots))
        shape = rows, 0 if request.scores is None else request.scores.shape[1]
        write_header(part, shape, self._check_windows(request), digest, self.context.kernels)

    def _check_windows(self, request: Selection) -> tuple[Tensor | None, Tensor | None]:
        """Return the whole batch's lengths and row_starts."""
        rows, device = self.result_shape()[0], self.context.device
        lengths, starts = request.lengths, request.row_starts
        return (
            None if lengths is None else check_per_row("lengths", lengths, rows, device),
            None if starts is None else check_per_row("row_starts", starts, rows, device),
        )

    def _prepare_output(self, rows: int, k: int) -> Tensor:
        given = self.tensors[OUT_PLACE]
        out = prepare_output(given, rows, k, self.context.device)
        if given is not None:
            mark_written(out)
        return out

    def _check_mapping(self, mapping: IndexMap, out: Tensor) -> IndexMap:
        """Return the mapping for use after the collective, by when `out` has been written."""
        if mapping is UNMAPPED:
            return mapping
        mapping = check_mapping(mapping, out.shape[0], out.device)
        return mapping if self.tensors[OUT_PLACE] is None else mapping.apart_from(out)

    def _select(self, request: Selection, rows: int, part: Tensor) -> None:
        """Write this rank's rows to the start of `part`."""
        backend, own = self.context.backend_for(self.phase, self.backend), self.mode.own_rows(rows)
        count, device = len(range(rows)[own]), part.device
        if request.scores is None and not count:
            return
        if self.context.max_length is not None:
            scores = _check_placement(request.scores, device, (rows, count))
            self.context.check_width("scores", scores.shape[1])
        if count < rows:
            request, part = _take_rows(request, own, rows, device), part[:count]
        if not self.context.maps_in(self.mode):
            request = request.unmapped()
        try:
            run_selection(backend, request, part)
        except ArgumentError:  # if scores does not fit the part, blame scores and not `out`
            _check_placement(request.scores, device, (count,))
            raise


class SlicedScoresStep(ScoresStep):
    """`TopKRuntime.select_context_parallel`: the scores are this rank's slice of the columns."""

    __slots__ = ()
    mode: ContextParallel

    def describe(self) -> dict[str, str]:
        return {"interleave": self.mode.describe(), **ScoresStep.describe(self)}

    def compute(self) -> Pending[Tensor]:
        context, (rows, k) = self.context, self.result_shape()
        request, out = Selection.of(self.tensors, self.numbers), self._prepare_output(rows, k)
        mapping = self._check_mapping(request.mapping, out)
        backend = context.backend_for(self.phase, merges=True)
        request = check_selection(request)
        if request.lengths is None:
            raise ArgumentError("lengths is needed: a slice does not tell where the whole row ends")
        scores = _check_placement(request.scores, context.device, (rows,))
        digest = CallDigest(digest_settings(request.rules.describe(), self.mode.describe()))
        windows = request.lengths, request.row_starts
        whole = WholeRows(*windows, request.rules, digest, scores.shape[1])
        candidates = SliceCandidates(self.mode, whole, mapping, context.kernels)
        if candidates.needs_scores:
            candidates.select(backend, slice(None), scores)
        return _Exchanging(self.mode, candidates.part, context, out, mapping, candidates)


def _checked_rules(request: Selection) -> Rules:
    k, first, last = check_rules(*request.rules)
    return Rules(k, request.tie_break, first, last)


def _take_rows(request: Selection, own: slice, rows: int, device: torch.device) -> Selection:
    """Return the request for this rank's rows. Errors give the whole batch's row numbers."""
    count = len(range(rows)[own])
    scores = _check_placement(request.scores, device, (rows, count))
    if len(scores) == rows:
        whole, scores = scores, scores[own]
    else:  # the checks look only at the shape of the other rows
        row = scores[:1] if count else scores.new_empty((1, scores.shape[1]))
        whole = row.expand(rows, -1)
    request = check_selection(request._replace(scores=whole))
    if scores.is_cpu:
        check_host_values(request)
    return request.take(own)._replace(scores=scores)


def _check_placement(given: Tensor | None, device: torch.device, counts: tuple[int, ...]) -> Tensor:
    if given is None:
        raise ArgumentError("this rank computes rows, so scores must be a tensor, got NoneType")
    scores = as_tensor("scores", given)
    if scores.device != device:
        raise ArgumentError(
            f"scores is on {scores.device}, but the runtime is on {device}; "
            "move it, or set the config's device"
        )
    if scores.dim() != 2 or scores.shape[0] not in counts:
        shapes = " or ".join(f"[{count}, cols]" for count in dict.fromkeys(counts))
        raise ArgumentError(f"scores must have shape {shapes}, got {list(scores.shape)}")
    return scores
