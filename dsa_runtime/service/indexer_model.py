"""The `indexer` model on rank 0: orders a sequence's steps, gives them pages, and batches them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from dsa_runtime.indexer.layout import PAGE_TOKENS, pages_for
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatcher import Dispatcher
from dsa_runtime.service.indexer_step import (
    SIGNATURE,
    Step,
    Tokens,
    answer_shape,
    read_step,
    read_tokens,
)
from dsa_runtime.service.jobs import Answer, Job
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Model, is_bulky, off_loop
from dsa_runtime.service.protocol import InferRequest
from dsa_runtime.service.refusal import ServiceError, quoted, too_large
from dsa_runtime.service.sequences import Layer, OpenSequence, Pages, Sequences
from dsa_runtime.service.tensors import to_tensor
from dsa_runtime.topk.request import MAX_COLUMNS

# Rows times context times heads in one launch: about a second on a core, less on a GPU. A longer
# step is cut up, so that it neither passes the timeout nor keeps the others waiting.
_LAUNCH_WORK = {"cpu": 1 << 26, "cuda": 1 << 35}
# These bound what one launch uploads.
_LAUNCH_KEYS, _LAUNCH_ROWS = 1 << 16, 1 << 12
# The answers to the last few closing steps, if they are small, are kept for a retry.
_KEPT_ANSWERS = 256
_KEPT_INDICES = 1 << 14


class IndexerJob(Job):
    """Stores `tokens[part]` of a step that starts at `position`, and selects for their queries."""

    model = "indexer"

    def __init__(
        self, step: Step, tokens: Tokens, part: slice, position: int, pages: Pages, work: int
    ) -> None:
        self.step, self.verify, self.pages = step, step.verify, pages
        self.first, self.columns = position + part.start, position + part.stop
        self.inputs = {"keys": tokens.keys}
        self.rows = self.heads = 0
        self.batch_key = None
        if tokens.queries is not None and tokens.weights is not None:
            self.inputs |= {"queries": tokens.queries, "weights": tokens.weights}
            self.rows, self.heads = part.stop - part.start, tokens.queries.shape[1]
            dtypes = [values.dtype for values in self.inputs.values()]
            self.batch_key = (self.model, step.k, step.phase, self.heads, *dtypes)
        if part.stop - part.start < len(tokens.keys):
            self.inputs = {name: values[part] for name, values in self.inputs.items()}
        self._work = work

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns * self.heads <= self._work

    @staticmethod
    def pack(batch: Sequence["IndexerJob"]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        first, context = batch[0], max(job.columns for job in batch)
        table = np.zeros((len(batch), pages_for(context)), np.int32)
        for row, job in zip(table, batch, strict=True):
            row[: len(job.pages)] = job.pages[: len(row)]
        positions = np.concatenate([np.arange(job.first, job.columns) for job in batch])
        owners = np.arange(len(batch)).repeat([job.columns - job.first for job in batch])
        slots = table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        arrays = {
            name: np.concatenate([job.inputs[name] for job in batch]) if len(batch) > 1 else values
            for name, values in first.inputs.items()
        }
        arrays["places"] = np.array([slots, positions + 1, owners], np.int32)
        arrays["page_table"] = table
        tensors = {name: to_tensor(values) for name, values in arrays.items()}
        rows = sum(job.rows for job in batch)
        shape = {"rows": rows, "columns": context, "heads": first.heads}
        return {**shape, "k": first.step.k, "phase": first.step.phase}, tensors


class IndexerModel(Model):
    signature = SIGNATURE

    def __init__(
        self,
        dispatchers: Sequence[Dispatcher],
        config: ServiceConfig,
        abilities: Abilities,
        metrics: Metrics,
    ) -> None:
        super().__init__(dispatchers, config, abilities)
        self._work = _LAUNCH_WORK[abilities.device_type]
        self._sequences = Sequences(len(dispatchers), config)
        self._last_answers: OrderedDict[Hashable, Answer] = OrderedDict()
        for group in range(len(dispatchers)):
            metrics.sequences.labels(group).set_function(partial(self._gauge, group, "sequences"))
            for state in ("used", "free"):
                gauge = metrics.cache_pages.labels(group, state)
                gauge.set_function(partial(self._gauge, group, state))

    def answer_shape(self, request: InferRequest) -> tuple[int, int]:
        return answer_shape(request)

    async def infer(self, request: InferRequest, client_gone: Callable[[], bool]) -> Answer:
        """A step runs even if its client has gone, since the steps behind it count on it."""
        step, group = read_step(request, self.phase_of(request)), self.group_of(request)
        if "queries" in request.inputs:
            self.abilities.check_k(step.phase, step.k)
        place = partial(self._place, group) if step.start else None
        async with self._sequences.turn(step.sequence, place) as sequence:
            tokens = await off_loop(is_bulky(request), read_tokens, request.inputs)
            if sequence is None:
                if (answer := self._last_answers.get((step, tokens.digest))) is None:
                    raise self._sequences.missing(step.sequence)
                return answer
            if group not in (None, sequence.group):
                raise ServiceError(
                    f"sequence {quoted(step.sequence)} lives on group {sequence.group}, not {group}"
                )
            answer = await self._append(sequence, step, tokens)
            sequence.started = True
            if step.end:
                self._sequences.close(sequence, "has ended")
                self._keep(step, tokens, answer)
            return answer

    def _place(self, group: int | None) -> int:
        """The group that was asked for, or the one with the fewest sequences, then pages."""

        def load(group: int) -> tuple[bool, bool, int, int]:
            pool = self._sequences.pools[group]
            nearly_full = pool.free < pool.total // 8
            return not self.dispatchers[group].answering, nearly_full, pool.sequences, -pool.free

        return min(range(len(self.dispatchers)), key=load) if group is None else group

    async def _append(self, sequence: OpenSequence, step: Step, tokens: Tokens) -> Answer:
        layer = sequence.layers.get(step.layer) or Layer()
        position = layer.length if step.position is None else step.position
        end, pool = position + len(tokens.keys), self._sequences.pools[sequence.group]
        # A retry stores the same keys in the same slots again, and selects as before.
        if position != layer.length and (position, tokens.digest) != layer.last_step:
            raise _out_of_place(step, layer.length)
        if end > MAX_COLUMNS:
            raise too_large(f"the sequence would hold {end} keys; the limit is {MAX_COLUMNS}")
        if end == position:
            return Answer(np.empty((0, step.k), np.int32), {"group": sequence.group})
        pool.resize(layer, end)
        try:
            answer = await self._run(sequence.group, step, tokens, position, layer.pages)
            layer.length, layer.last_step = end, (position, tokens.digest)
            sequence.layers[step.layer] = layer
        finally:
            pool.resize(layer, layer.length)
        answer.parameters["position"] = position
        return answer

    async def _run(
        self, group: int, step: Step, tokens: Tokens, position: int, pages: Pages
    ) -> Answer:
        count, at_once = len(tokens.keys), _LAUNCH_KEYS
        if tokens.queries is not None:
            row_work = (position + count) * tokens.queries.shape[1]
            at_once = min(max(1, self._work // row_work), _LAUNCH_ROWS)
        answers = []
        for first in range(0, count, at_once):
            part = slice(first, min(first + at_once, count))
            job = IndexerJob(step, tokens, part, position, pages, self._work)
            if not self.abilities.can_batch(step.phase):
                job.batch_key = None
            answers.append(await self.dispatchers[group].submit(job))
        if len(answers) == 1:
            return answers[0]
        parameters = min((a.parameters for a in answers), key=lambda p: p.get("ranks_agree", True))
        return Answer(
            await off_loop(True, np.concatenate, [a.indices for a in answers]), parameters
        )

    def _keep(self, step: Step, tokens: Tokens, answer: Answer) -> None:
        if answer.indices.size <= _KEPT_INDICES:
            kept = Answer(answer.indices.copy(), answer.parameters)  # apart from its batch
            self._last_answers[step, tokens.digest] = kept
            if len(self._last_answers) > _KEPT_ANSWERS:
                self._last_answers.popitem(last=False)

    def _gauge(self, group: int, quantity: str) -> int:
        self._sequences.expire()
        pool = self._sequences.pools[group]
        values = {"sequences": pool.sequences, "free": pool.free, "used": pool.total - pool.free}
        return values[quantity]


def _out_of_place(step: Step, length: int) -> ServiceError:
    holds = f"layer {step.layer} of sequence {quoted(step.sequence)} holds {length} keys"
    if step.start:
        return ServiceError(
            f"sequence_start is set, but {holds}; end it first, or use another sequence_id"
        )
    return ServiceError(
        f"position is {step.position}, but {holds}, so its next step is at {length}; "
        "only the last step can be repeated, with the same keys"
    )
