"""The `indexer` model on rank 0: orders a sequence's steps, gives them pages, and batches them.

The ranks count only keys. Rank 0 counts tokens and expands pooled indices to token indices, so
steps with pooled keys run in the same CUDA graphs as all other steps.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.cache.page_allocator import slots_of
from dsa_runtime.protocol.messages import InferRequest
from dsa_runtime.protocol.refusal import ServiceError, quoted
from dsa_runtime.protocol.tensors import BF16, FP8, Array, to_tensor
from dsa_runtime.service.backend_support import BackendSupport
from dsa_runtime.service.dispatch.batching import Answer, QueuedRequest
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.indexer.executor import graph_name, graphs_take_only_bf16
from dsa_runtime.service.indexer.ordering import SequenceLocks
from dsa_runtime.service.indexer.retries import EarlierRun, Retries
from dsa_runtime.service.indexer.sequences import ENDED, LayerLength, OpenSequence, Sequences
from dsa_runtime.service.indexer.step import (
    SIGNATURE,
    UNPOOLED,
    SequenceStep,
    Tokens,
    check_finite,
    read_step,
    read_tokens,
)
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Call, Model, offload

# The most rows x keys x heads in one batch: about a second on a CPU core, and less on a GPU. A
# longer step is split, so that it neither passes the timeout nor keeps other requests waiting.
_BATCH_WORK = {"cpu": 1 << 26, "cuda": 1 << 35}
# The most keys, or the most query rows, that one batch uploads.
_BATCH_KEYS, _BATCH_QUERIES = 1 << 16, 1 << 12


class QueuedTokens(QueuedRequest):
    """A part of a step, which stores keys from `position` on and selects for their queries.

    `position` counts tokens if there are queries, and (pooled) keys if there are none.
    """

    model = "indexer"
    heads: int

    def __init__(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int, work: int
    ) -> None:
        self.tokens, self.options, self.verify = tokens, step.options, step.verify
        self.allocator, self.layer_name = sequence.allocator, (sequence.name, step.layer)
        self.positions = range(position, position + len(tokens.keys))
        self.rows, self.heads = (0, 0) if tokens.weights is None else tokens.weights.shape
        self.grouping = step.grouping if self.rows else UNPOOLED
        self.columns = self.positions.stop // self.grouping.tokens_per_key or 1
        dtypes = tuple(values.dtype for values in tokens if values is not None)
        self.batch_key = (step.options, self.grouping, self.heads, dtypes) if self.rows else None
        self.graph = graph_name(self.heads, FP8 in dtypes)
        self._work = work

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns * self.heads <= self._work

    @staticmethod
    def build_inputs(
        requests: Sequence["QueuedTokens"], rows: int, columns: int
    ) -> dict[str, Array]:
        first, tokens = requests[0], requests[0].tokens
        if len(requests) > 1:  # only steps with queries share a batch
            columns_of = zip(*[request.tokens for request in requests], strict=True)
            tokens = Tokens(*map(np.concatenate, columns_of))
        if any(len(request.positions) == 1 for request in requests):
            check_finite(tokens)
        spans = {request.layer_name: request.positions for request in requests}
        table, table_rows, positions = first.allocator.locate(spans)
        size, lengths = first.grouping.tokens_per_key, positions + 1
        slots = slots_of(table, table_rows, positions // size)
        if size > 1:
            slots[lengths % size > 0] = -1  # a pooled key is stored with its last token
            table = np.ascontiguousarray(table[:, : pages_for(columns)])
        places = np.array([slots, first.grouping.keys_seen(lengths), table_rows], np.int32)
        arrays = {name: values for name, values in tokens._asdict().items() if values is not None}
        return {**arrays, "per_row": places, "page_table": table}


class IndexerModel(Model):
    signature = SIGNATURE

    def __init__(
        self, dispatchers: Sequence[Dispatcher], support: BackendSupport, metrics: Metrics
    ) -> None:
        super().__init__(dispatchers, support)
        self._work = _BATCH_WORK[support.device_type]
        self._bf16_graphs = graphs_take_only_bf16(support.config)
        self._sequences = Sequences(len(dispatchers), support.config, metrics)
        self._locks, self._retries = SequenceLocks(), Retries()

    async def infer(self, call: Call) -> Answer:
        """A step runs even if its client has disconnected, since later steps may rely on it."""
        async with await self._locks.lock_for(call):
            request = await call.request()
            selects = "queries" in request.inputs
            options, group = self.options_of(request, selects), self.group_of(request)
            step = read_step(request, options)
            call.reserve(request.rows_of("queries", 3), step.grouping.result_width(options.k))
            if selects:
                self.support.check(np.dtype(np.float32), options)
            with self._sequences.hold(step, partial(self._place, group)) as sequence:
                return await self._step(request, step, sequence, group)

    async def _step(
        self,
        request: InferRequest,
        step: SequenceStep,
        sequence: OpenSequence | None,
        group: int | None,
    ) -> Answer:
        tokens, keys_digest, fingerprint = await offload(
            request.values, read_tokens, step, request.inputs
        )
        earlier = self._retries.earlier(step, fingerprint, sequence) if sequence else None
        if sequence is None or (earlier and earlier.incarnation is not sequence.incarnation):
            kept = self._retries.closing_answers.get(fingerprint)
            if kept and self._sequences.has_ended(step):
                return kept
            raise _stale_retry(step) if sequence else self._sequences.missing(step)
        if step.start and sequence.first_step is not None:
            _check_repeated_start(sequence, step, fingerprint)
        if group not in (None, sequence.group):
            raise ServiceError(
                f"sequence {quoted(step.sequence)} lives on group {sequence.group}, not {group}"
            )
        answer, appended_at = _no_rows(sequence, step), None
        if step.truncate is not None:
            _truncate(sequence, step, step.truncate, earlier)
        else:
            position = _position(sequence, step, keys_digest, earlier)
            if tokens.length(step) or len(tokens.keys):
                answer, appended_at = await self._append(sequence, step, tokens, position), position
                sequence.last_steps[step.layer] = position, keys_digest
            answer.parameters["position"] = position
        if sequence.first_step is None:
            sequence.first_step = fingerprint
        self._retries.note(step, fingerprint, EarlierRun(sequence.incarnation, appended_at), answer)
        if step.end:
            self._sequences.close(sequence, ENDED)
        return answer

    def _place(self, group: int | None) -> int:
        """The group that was asked for, or the least loaded of the groups that are answering."""

        def load(group: int) -> tuple[bool, bool, int, int]:
            return not self.dispatchers[group].answering, *self._sequences.load(group)

        return min(range(len(self.dispatchers)), key=load) if group is None else group

    async def _append(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int
    ) -> Answer:
        before = sequence.holds(step.layer)
        sequence.resize(step.layer, _length_after(sequence, step, tokens, position))
        try:
            return await self._run(sequence, step, tokens, position)
        except BaseException:
            sequence.resize(step.layer, before)
            raise

    async def _run(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int
    ) -> Answer:
        """Run a step in parts that each fit a batch, and join the parts' rows."""
        grouping, size = step.grouping, step.grouping.tokens_per_key
        if tokens.queries is None:
            position, at_once = position // size, _BATCH_KEYS
        else:
            row_work = (sequence.holds(step.layer).keys or 1) * tokens.queries.shape[1]
            at_once = min(self._work // row_work or 1, _BATCH_QUERIES)
            tokens = await offload(tokens.keys.size, tokens.with_key_per_token, position, size)
        answers = []
        for first in range(0, len(tokens.keys), at_once):
            part = tokens.part(first, at_once)
            queued = QueuedTokens(sequence, step, part, position + first, self._work)
            if self._bf16_graphs and not part.are_in(BF16, FP8):
                queued.graph = ""
            answer = await self.dispatchers[sequence.group].submit(queued)
            if grouping.expands and queued.rows:
                given = grouping, answer.indices, queued.positions
                answer = answer._replace(
                    indices=await offload(answer.indices.size * size, _expand, *given)
                )
            answers.append(answer)
        if tokens.queries is None:
            return _no_rows(sequence, step)
        if len(answers) == 1:
            return answers[0]
        parameters = min((a.parameters for a in answers), key=lambda p: p.get("ranks_agree", True))
        indices = await asyncio.to_thread(np.concatenate, [a.indices for a in answers])
        return Answer(indices, parameters)


def _no_rows(sequence: OpenSequence, step: SequenceStep) -> Answer:
    """The answer to a step without queries. It has the columns and parameters of any other."""
    k, verified = step.options.k, {"ranks_agree": True} if step.verify else {}
    indices = np.empty((0, step.grouping.result_width(k) if k else 0), np.int32)
    return Answer(indices, {"group": sequence.group, **verified})


def _check_repeated_start(sequence: OpenSequence, step: SequenceStep, fingerprint: bytes) -> None:
    """Refuse `sequence_start` on an open sequence, unless it comes from the client that opened it.

    Without an owner, the only sign of that client is a retry of its first step, in every part.
    """
    can_be_retry = step.request_id is not None or step.position is not None
    if step.owner is None and not (can_be_retry and fingerprint == sequence.first_step):
        raise ServiceError(
            f"sequence_start is set, but sequence {quoted(step.sequence)} is already open; use "
            "another sequence_id, or if the sequence is yours, leave out sequence_start or end it "
            "first"
        )


def _length_after(
    sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int
) -> LayerLength:
    """The layer's length after the step. Refuses a step with the wrong number of keys."""
    size, length = step.grouping.tokens_per_key, tokens.length(step)
    before, after = sequence.holds(step.layer), LayerLength(position + length, size)
    if before.tokens and before.tokens_per_key != size:
        raise ServiceError(
            f"tokens_per_key is {size}, but layer {step.layer} of sequence "
            f"{quoted(step.sequence)} has a key for every {before.tokens_per_key}; "
            "send the same with each step"
        )
    if (finished := after.keys - position // size) != len(tokens.keys):
        raise ServiceError(
            f"keys has {len(tokens.keys)} rows, but {length} tokens from position {position} "
            f"finish {finished} groups of {size} tokens; send one pooled key for each such group"
        )
    return after


def _expand(grouping: Grouping, entries: Array, positions: range) -> Array:
    lengths = torch.arange(positions.start + 1, positions.stop + 1)
    return grouping.expand(to_tensor(entries), lengths).contiguous().numpy()


def _truncate(
    sequence: OpenSequence, step: SequenceStep, length: int, earlier: EarlierRun | None
) -> None:
    for layer in sequence.layers_past(length, step.named_layer):
        if earlier:  # this is a retry, and these keys were appended after its first run
            raise _stale_retry(step)
        sequence.cut(layer, length)
        sequence.last_steps[layer] = None


def _position(
    sequence: OpenSequence, step: SequenceStep, keys_digest: bytes, earlier: EarlierRun | None
) -> int:
    """Where a step's keys go. A retry stores the same keys in the same slots again."""
    length, last_step = sequence.holds(step.layer).tokens, sequence.last_steps.get(step.layer)
    if earlier and earlier.position is not None:
        if (earlier.position, keys_digest) != last_step:
            raise _stale_retry(step)
        return earlier.position
    position = 0 if step.start else length if step.position is None else step.position
    if position != length and (position, keys_digest) != last_step:
        raise _wrong_position(step, sequence.holds(step.layer))
    return position


def _stale_retry(step: SequenceStep) -> ServiceError:
    return ServiceError(
        f"the request with id {quoted(step.request_id)} has run before, and sequence "
        f"{quoted(step.sequence)} has changed since; if this is a new step, give it a new id",
        409,
    )


def _wrong_position(step: SequenceStep, held: LayerLength) -> ServiceError:
    holds = f"layer {step.layer} of sequence {quoted(step.sequence)} holds {held}"
    if step.start:
        return ServiceError(
            f"sequence_start is set, but {holds}; end it first, or use another sequence_id"
        )
    return ServiceError(
        f"position is {step.position}, but {holds}, so its next step is at {held.tokens}; "
        "only the last step can be repeated, with the same keys"
    )
