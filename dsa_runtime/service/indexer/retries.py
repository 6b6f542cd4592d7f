"""Remembers recent steps of sequences, so that a client's retry is not taken for a new step."""

from typing import NamedTuple

from dsa_runtime.service.dispatch.batching import Answer
from dsa_runtime.service.indexer.recent import Recent
from dsa_runtime.service.indexer.sequences import Opening
from dsa_runtime.service.indexer.step import SequenceStep

_KEPT_STEPS = 1 << 16
# The answers to the last few closing steps are kept too, if they are small.
_KEPT_ANSWERS = 256
_KEPT_INDICES = 1 << 14


class EarlierRun(NamedTuple):
    opening: Opening
    position: int | None


class Retries:
    """Steps are known by their fingerprints, which cover the request's `id`."""

    def __init__(self) -> None:
        # Closing steps are kept apart, or the many others would soon push them out.
        self._runs = {end: Recent[EarlierRun](_KEPT_STEPS) for end in (False, True)}
        self.closing_answers = Recent[Answer](_KEPT_ANSWERS)

    def earlier(self, step: SequenceStep, fingerprint: bytes, now: Opening) -> EarlierRun | None:
        """When this very request ran before, in this sequence or in a former one of its name."""
        run = self._runs[step.end].get(fingerprint)
        if run is None or run.opening is now:
            return run
        # Two sequences that were opened under one request id: their client uses its ids again.
        again = now.request_id is not None and now.request_id == run.opening.request_id
        return None if again else run

    def note(self, step: SequenceStep, fingerprint: bytes, now: Opening, answer: Answer) -> None:
        if step.request_id is not None:
            run = EarlierRun(now, answer.parameters.get("position"))
            self._runs[step.end].put(fingerprint, run)
        if step.end and answer.indices.size <= _KEPT_INDICES:
            apart_from_its_launch = answer.indices.copy()
            self.closing_answers.put(fingerprint, Answer(apart_from_its_launch, answer.parameters))
