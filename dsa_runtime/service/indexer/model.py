"""The `indexer` model on rank 0: orders a sequence's steps, gives them pages, and batches them."""

import asyncio
from collections.abc import Sequence
from functools import partial

import numpy as np

from dsa_runtime.cache.page_book import slots_of
from dsa_runtime.protocol.messages import InferRequest
from dsa_runtime.protocol.refusal import ServiceError, quoted
from dsa_runtime.protocol.tensors import FP8, Array
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.dispatch.batching import Answer, QueuedRequest
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.indexer.executor import graph_name
from dsa_runtime.service.indexer.retries import EarlierRun, Retries
from dsa_runtime.service.indexer.sequences import ENDED, OpenSequence, Sequences
from dsa_runtime.service.indexer.step import (
    SIGNATURE,
    SequenceStep,
    Tokens,
    check_finite,
    read_step,
    read_tokens,
)
from dsa_runtime.service.indexer.turns import Turns
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Call, Model, off_loop

# Rows times context times heads in one launch: about a second on a core, less on a GPU. A longer
# step is cut up, so that it neither passes the timeout nor keeps the others waiting.
_LAUNCH_WORK = {"cpu": 1 << 26, "cuda": 1 << 35}
# These bound what one launch uploads.
_LAUNCH_KEYS, _LAUNCH_ROWS = 1 << 16, 1 << 12


class QueuedTokens(QueuedRequest):
    """Stores tokens of a step from `position` on, and selects for their queries."""

    model = "indexer"
    heads: int

    def __init__(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int, work: int
    ) -> None:
        self.tokens, self.options, self.verify = tokens, step.options, step.verify
        self.book, self.owner = sequence.book, (sequence.name, step.layer)
        self.positions = range(position, position + len(tokens.keys))
        self.rows, self.heads = (0, 0) if tokens.weights is None else tokens.weights.shape
        self.columns = self.positions.stop
        dtypes = tuple(values.dtype for values in tokens if values is not None)
        self.batch_key = (step.options, self.heads, dtypes) if self.rows else None
        self.graph = graph_name(self.heads, FP8 in dtypes)
        self._work = work

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns * self.heads <= self._work

    @staticmethod
    def pack(requests: Sequence["QueuedTokens"], rows: int, columns: int) -> dict[str, Array]:
        first, tokens = requests[0], requests[0].tokens
        if len(requests) > 1:  # only steps with queries share a launch
            columns_of = zip(*[request.tokens for request in requests], strict=True)
            tokens = Tokens(*map(np.concatenate, columns_of))
        if any(len(request.positions) == 1 for request in requests):
            check_finite(tokens)
        spans = {request.owner: request.positions for request in requests}
        table, owners, positions = first.book.locate(spans)
        places = np.array([slots_of(table, owners, positions), positions + 1, owners], np.int32)
        arrays = {name: values for name, values in tokens._asdict().items() if values is not None}
        return {**arrays, "per_row": places, "page_table": table}


class IndexerModel(Model):
    signature = SIGNATURE

    def __init__(
        self, dispatchers: Sequence[Dispatcher], abilities: Abilities, metrics: Metrics
    ) -> None:
        super().__init__(dispatchers, abilities)
        self._work = _LAUNCH_WORK[abilities.device_type]
        self._sequences = Sequences(len(dispatchers), abilities.config, metrics)
        self._turns, self._retries = Turns(), Retries()

    async def infer(self, call: Call) -> Answer:
        """A step runs even if its client has gone, since the steps behind it count on it."""
        async with await self._turns.line_for(call):
            request = await call.request()
            selects = "queries" in request.inputs
            options, group = self.options_of(request, selects), self.group_of(request)
            call.reserve(request.rows_of("queries", 3), options.k)
            step = read_step(request, options)
            if selects:
                self.abilities.check(np.dtype(np.float32), options)
            with self._sequences.hold(step, partial(self._place, group)) as sequence:
                return await self._step(request, step, sequence, group)

    async def _step(
        self,
        request: InferRequest,
        step: SequenceStep,
        sequence: OpenSequence | None,
        group: int | None,
    ) -> Answer:
        tokens, mark, fingerprint = await off_loop(
            request.values, read_tokens, step, request.inputs
        )
        earlier = self._retries.earlier(step, fingerprint, sequence.opening) if sequence else None
        if sequence is None or (earlier and earlier.opening is not sequence.opening):
            if answer := self._retries.closing_answers.get(fingerprint):
                return answer
            raise _too_late(step) if sequence else self._sequences.missing(step)
        if group not in (None, sequence.group):
            raise ServiceError(
                f"sequence {quoted(step.sequence)} lives on group {sequence.group}, not {group}"
            )
        answer = Answer(np.empty((0, step.options.k), np.int32), {"group": sequence.group})
        if step.truncate is not None:
            _truncate(sequence, step, step.truncate, earlier)
        else:
            position = _position(sequence, step, mark, earlier)
            if len(tokens.keys):
                answer = await self._append(sequence, step, tokens, position)
                sequence.last_steps[step.layer] = position, mark
        sequence.owners.add(step.owner)
        self._retries.note(step, fingerprint, sequence.opening, answer)
        if step.end:
            self._sequences.close(sequence, ENDED)
        return answer

    def _place(self, group: int | None) -> int:
        """The group that was asked for, or the least loaded of those that answer."""

        def load(group: int) -> tuple[bool, bool, int, int]:
            return not self.dispatchers[group].answering, *self._sequences.load(group)

        return min(range(len(self.dispatchers)), key=load) if group is None else group

    async def _append(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int
    ) -> Answer:
        length = sequence.length(step.layer)
        sequence.resize(step.layer, position + len(tokens.keys))
        try:
            answer = await self._run(sequence, step, tokens, position)
        except BaseException:
            sequence.resize(step.layer, length)
            raise
        answer.parameters["position"] = position
        return answer

    async def _run(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, position: int
    ) -> Answer:
        count, at_once = len(tokens.keys), _LAUNCH_KEYS
        if tokens.queries is not None:
            row_work = (position + count) * tokens.queries.shape[1]
            at_once = min(self._work // row_work or 1, _LAUNCH_ROWS)
        answers = []
        for first in range(0, count, at_once):
            part = tokens.part(first, at_once)
            queued = QueuedTokens(sequence, step, part, position + first, self._work)
            answers.append(await self.dispatchers[sequence.group].submit(queued))
        if len(answers) == 1:
            return answers[0]
        parameters = min((a.parameters for a in answers), key=lambda p: p.get("ranks_agree", True))
        indices = await asyncio.to_thread(np.concatenate, [a.indices for a in answers])
        return Answer(indices, parameters)


def _truncate(
    sequence: OpenSequence, step: SequenceStep, length: int, earlier: EarlierRun | None
) -> None:
    for layer in sequence.layers_past(length, step.named_layer):
        if earlier:  # these keys came after it
            raise _too_late(step)
        sequence.resize(layer, length)
        sequence.last_steps[layer] = None


def _position(
    sequence: OpenSequence, step: SequenceStep, mark: bytes, earlier: EarlierRun | None
) -> int:
    """Where a step's keys go. A retry stores the same keys in the same slots again."""
    length, last_step = sequence.length(step.layer), sequence.last_steps.get(step.layer)
    if earlier and earlier.position is not None:
        if (earlier.position, mark) != last_step:
            raise _too_late(step)
        return earlier.position
    position = length if step.position is None else step.position
    if position != length and (position, mark) != last_step:
        raise _out_of_place(step, length)
    return position


def _too_late(step: SequenceStep) -> ServiceError:
    return ServiceError(
        f"the request with id {quoted(step.request_id)} has run before, and sequence "
        f"{quoted(step.sequence)} has changed since; if this is a new step, give it a new id",
        409,
    )


def _out_of_place(step: SequenceStep, length: int) -> ServiceError:
    holds = f"layer {step.layer} of sequence {quoted(step.sequence)} holds {length} keys"
    if step.start:
        return ServiceError(
            f"sequence_start is set, but {holds}; end it first, or use another sequence_id"
        )
    return ServiceError(
        f"position is {step.position}, but {holds}, so its next step is at {length}; "
        "only the last step can be repeated, with the same keys"
    )
