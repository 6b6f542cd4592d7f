"""The `indexer` model on rank 0: orders a sequence's steps, gives them pages, and batches them."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial

import numpy as np

from dsa_runtime.cache.key_format import PAGE_TOKENS, pages_for
from dsa_runtime.protocol.messages import InferRequest
from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.dispatch.jobs import Answer, Job, Packed
from dsa_runtime.service.indexer.sequences import Layer, OpenSequence, Pages, Sequences
from dsa_runtime.service.indexer.step import (
    SIGNATURE,
    Step,
    Tokens,
    answer_shape,
    check_finite,
    read_step,
    read_tokens,
)
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Model, is_bulky
from dsa_runtime.settings.limits import MAX_COLUMNS

# Rows times context times heads in one launch: about a second on a core, less on a GPU. A longer
# step is cut up, so that it neither passes the timeout nor keeps the others waiting.
_LAUNCH_WORK = {"cpu": 1 << 26, "cuda": 1 << 35}
# These bound what one launch uploads.
_LAUNCH_KEYS, _LAUNCH_ROWS = 1 << 16, 1 << 12
# The answers to the last few closing steps, if they are small, are kept for a retry.
_KEPT_ANSWERS = 256
_KEPT_INDICES = 1 << 14


class IndexerJob(Job):
    """Stores tokens of a step from `position` on, and selects for their queries."""

    model = "indexer"

    def __init__(self, step: Step, tokens: Tokens, position: int, pages: Pages, work: int) -> None:
        self.step, self.tokens, self.verify, self.pages = step, tokens, step.verify, pages
        keys, queries, weights = tokens
        self.first, self.columns = position, position + len(keys)
        self._work = work
        if queries is None or weights is None:
            self.rows = self.heads = 0
            self.batch_key = None
        else:
            self.rows, self.heads = weights.shape
            dtypes = keys.dtype, queries.dtype, weights.dtype
            self.batch_key = (step.k, step.phase, self.heads, dtypes)

    def fits(self, rows: int, columns: int) -> bool:
        return rows * columns * self.heads <= self._work

    @staticmethod
    def pack(batch: Sequence["IndexerJob"], rows: int, columns: int) -> Packed:
        first, width = batch[0], pages_for(columns)
        table = np.zeros((len(batch), width), np.int32)
        for owner, job in enumerate(batch):
            table[owner, : len(job.pages)] = job.pages[:width]
        counts = [job.columns - job.first for job in batch]
        owners = np.arange(len(batch)).repeat(counts)
        behind = np.array([job.columns for job in batch]) - np.array(counts).cumsum()
        lengths = behind[owners] + np.arange(1, len(owners) + 1)
        pages, offsets = np.divmod(lengths - 1, PAGE_TOKENS)
        slots = table[owners, pages] * PAGE_TOKENS + offsets
        arrays = {"places": np.array([slots, lengths, owners], np.int32), "page_table": table}
        tokens = first.tokens
        if len(batch) > 1:  # only steps with queries are batched
            tokens = Tokens(*map(np.concatenate, zip(*[job.tokens for job in batch], strict=True)))
        if 1 in counts:
            check_finite(tokens)
        arrays["keys"] = tokens.keys
        if tokens.queries is not None and tokens.weights is not None:
            arrays["queries"], arrays["weights"] = tokens.queries, tokens.weights
        return {"heads": first.heads, "k": first.step.k, "phase": first.step.phase}, arrays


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
        sequence = await self._sequences.hold(step.sequence, place)
        try:
            if is_bulky(request):
                tokens, mark = await asyncio.to_thread(read_tokens, request.inputs)
            else:
                tokens, mark = read_tokens(request.inputs)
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
        finally:
            if sequence is not None:
                self._sequences.release(sequence)

    def _place(self, group: int | None) -> int:
        """The group that was asked for, or the one with the fewest sequences, then pages."""

        def load(group: int) -> tuple[bool, bool, int, int]:
            pool = self._sequences.pools[group]
            nearly_full = pool.free < pool.total // 8
            return not self.dispatchers[group].answering, nearly_full, pool.sequences, -pool.free

        return min(range(len(self.dispatchers)), key=load) if group is None else group

    async def _append(
        self, sequence: OpenSequence, step: Step, tokens: Tokens, mark: bytes
    ) -> Answer:
        layer = sequence.layers.get(step.layer) or Layer()
        position = layer.length if step.position is None else step.position
        end, pool = position + len(tokens.keys), self._sequences.pools[sequence.group]
        # A retry stores the same keys in the same slots again, and selects as before.
        if position != layer.length and (position, mark) != layer.last_step:
            raise _out_of_place(step, layer.length)
        if end > MAX_COLUMNS:
            raise too_large(f"the sequence would hold {end} keys; the limit is {MAX_COLUMNS}")
        if end == position:
            return Answer(np.empty((0, step.k), np.int32), {"group": sequence.group})
        pool.resize(layer, end)
        try:
            answer = await self._run(sequence.group, step, tokens, position, layer.pages)
        except BaseException:
            pool.resize(layer, layer.length)
            raise
        layer.length, layer.last_step = end, (position, mark)
        sequence.layers[step.layer] = layer
        answer.parameters["position"] = position
        return answer

    def _run(
        self, group: int, step: Step, tokens: Tokens, position: int, pages: Pages
    ) -> Awaitable[Answer]:
        count, at_once = len(tokens.keys), _LAUNCH_KEYS
        if tokens.queries is not None:
            row_work = (position + count) * tokens.queries.shape[1]
            at_once = min(self._work // row_work or 1, _LAUNCH_ROWS)
        if count <= at_once:
            return self._submit(group, IndexerJob(step, tokens, position, pages, self._work))
        jobs = [
            IndexerJob(step, tokens.part(first, at_once), position + first, pages, self._work)
            for first in range(0, count, at_once)
        ]
        return self._run_in_turn(group, jobs)

    async def _run_in_turn(self, group: int, jobs: list[IndexerJob]) -> Answer:
        answers = [await self._submit(group, job) for job in jobs]
        parameters = min((a.parameters for a in answers), key=lambda p: p.get("ranks_agree", True))
        indices = await asyncio.to_thread(np.concatenate, [a.indices for a in answers])
        return Answer(indices, parameters)

    def _submit(self, group: int, job: IndexerJob) -> Awaitable[Answer]:
        if not self.abilities.can_batch(job.step.phase):
            job.batch_key = None
        return self.dispatchers[group].submit(job)

    def _keep(self, step: Step, mark: bytes, answer: Answer) -> None:
        if answer.indices.size <= _KEPT_INDICES:
            kept = Answer(answer.indices.copy(), answer.parameters)  # apart from its batch
            self._last_answers[step, mark] = kept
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
