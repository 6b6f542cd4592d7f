"""Remembers recent steps of sequences, so that a client's retry is not taken for a new step."""

from typing import NamedTuple

from dsa_runtime.service.dispatch.batching import Answer
from dsa_runtime.service.indexer.bounded_dict import BoundedDict
from dsa_runtime.service.indexer.sequences import Incarnation, OpenSequence
from dsa_runtime.service.indexer.step import SequenceStep

_KEPT_STEPS = 1 << 16
# A step with sequence_end cannot run again, so the last few answers are kept, if they are small.
_KEPT_ANSWERS = 256
_KEPT_INDICES = 1 << 14


class EarlierRun(NamedTuple):
    incarnation: Incarnation
    position: int | None  # where the step's tokens went, or None if it had none


class Retries:
    """Steps are looked up by their fingerprint: a hash of the request, including its `id`."""

    def __init__(self) -> None:
        # Closing steps are kept apart, or the many others would soon push them out.
        self._runs = {end: BoundedDict[EarlierRun](_KEPT_STEPS) for end in (False, True)}
        self.closing_answers = BoundedDict[Answer](_KEPT_ANSWERS)

    def earlier(
        self, step: SequenceStep, fingerprint: bytes, sequence: OpenSequence
    ) -> EarlierRun | None:
        """The earlier run of this same request, in this sequence or a former one of its name."""
        now = sequence.incarnation
        run = self._runs[step.end].get(fingerprint)
        if run is None or run.incarnation is now:
            return run
        # If both sequences were started with the same request id, the client is a program that is
        # running again with the same ids, and its steps are new.
        again = now.request_id is not None and now.request_id == run.incarnation.request_id
        return None if again else run

    def note(self, step: SequenceStep, fingerprint: bytes, run: EarlierRun, answer: Answer) -> None:
        if step.request_id is not None:
            self._runs[step.end][fingerprint] = run
        if step.end and answer.indices.size <= _KEPT_INDICES:
            # The indices are a view, which would keep their whole batch in memory.
            self.closing_answers[fingerprint] = answer._replace(indices=answer.indices.copy())
