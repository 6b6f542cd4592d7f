"""The `indexer` model on rank 0: orders a sequence's steps, gives them pages, and batches them."""

import asyncio
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from dsa_runtime.cache.page_book import slots_of
from dsa_runtime.protocol.messages import InferRequest
from dsa_runtime.protocol.refusal import ServiceError, quoted
from dsa_runtime.protocol.tensors import Array
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.dispatch.batching import Answer, QueuedRequest
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.indexer.sequences import OpenSequence, Sequences
from dsa_runtime.service.indexer.step import (
    SIGNATURE,
    SequenceStep,
    Tokens,
    check_finite,
    read_step,
    read_tokens,
)
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Caller, Model, off_loop

# Rows times context times heads in one launch: about a second on a core, less on a GPU. A longer
# step is cut up, so that it neither passes the timeout nor keeps the others waiting.
_LAUNCH_WORK = {"cpu": 1 << 26, "cuda": 1 << 35}
# These bound what one launch uploads.
_LAUNCH_KEYS, _LAUNCH_ROWS = 1 << 16, 1 << 12
# The answers to the last few closing steps, if they are small, are kept for a retry.
_KEPT_ANSWERS = 256
_KEPT_INDICES = 1 << 14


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
        self.graph = f"{self.heads} heads"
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
        self._last_answers: OrderedDict[Hashable, Answer] = OrderedDict()

    async def infer(self, request: InferRequest, caller: Caller) -> Answer:
        """A step runs even if its client has gone, since the steps behind it count on it."""
        selects = "queries" in request.inputs
        options, group = self.options_of(request, selects), self.group_of(request)
        caller.reserve(request.rows_of("queries", 3), options.k)
        step = read_step(request, options)
        if selects:
            self.abilities.check(np.dtype(np.float32), options)
        place = partial(self._place, group) if step.start else None
        async with self._sequences.hold(step.sequence, place) as sequence:
            tokens, mark = await off_loop(request.values, read_tokens, request.inputs)
            if sequence is None:
                if (answer := self._last_answers.get((step, mark))) is None:
                    raise self._sequences.missing(step.sequence)
                return answer
            if group not in (None, sequence.group):
                raise ServiceError(
                    f"sequence {quoted(step.sequence)} lives on group {sequence.group}, not {group}"
                )
            answer = await self._append(sequence, step, tokens, mark)
            sequence.started = True
            if step.end:
                self._sequences.close(sequence, "has ended")
                self._keep(step, mark, answer)
            return answer

    def _place(self, group: int | None) -> int:
        """The group that was asked for, or the least loaded of those that answer."""

        def load(group: int) -> tuple[bool, bool, int, int]:
            return not self.dispatchers[group].answering, *self._sequences.load(group)

        return min(range(len(self.dispatchers)), key=load) if group is None else group

    async def _append(
        self, sequence: OpenSequence, step: SequenceStep, tokens: Tokens, mark: bytes
    ) -> Answer:
        length = sequence.length(step.layer)
        position = length if step.position is None else step.position
        # A retry stores the same keys in the same slots again, and selects as before.
        if position != length and (position, mark) != sequence.last_steps.get(step.layer):
            raise _out_of_place(step, length)
        if not len(tokens.keys):
            return Answer(np.empty((0, step.options.k), np.int32), {"group": sequence.group})
        sequence.resize(step.layer, position + len(tokens.keys))
        try:
            answer = await self._run(sequence, step, tokens, position)
        except BaseException:
            sequence.resize(step.layer, length)
            raise
        sequence.last_steps[step.layer] = position, mark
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

    def _keep(self, step: SequenceStep, mark: bytes, answer: Answer) -> None:
        if answer.indices.size <= _KEPT_INDICES:
            kept = Answer(answer.indices.copy(), answer.parameters)  # apart from its launch
            self._last_answers[step, mark] = kept
            if len(self._last_answers) > _KEPT_ANSWERS:
                self._last_answers.popitem(last=False)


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
