"""The situations in which a request must get the answer that it gets alone."""

import contextlib
import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from bench.engines.tiny_model import CONFIG, prompt

NEW_TOKENS, MOST_OTHERS = 24, 60
CONTEXT, CACHE_TOKENS, CHUNK = 16384, 131072, 2048
GRAPH_SIZES = [1, 4, 16, 64]
LENGTHS = 20, CONFIG["index_topk"] - 8, CONFIG["index_topk"] + 8, 12000
"""The second prompt grows past k while it is answered."""

AS_IN_DECODE = "sparse, with the kernel of a decode step"

_PAGE = 64  # a shorter prefix is never cached
_LONGEST_OTHER = 4000


class Setup(NamedTuple):
    """One start of an engine."""

    model: str
    """A key of `MODELS`, or in SGLang of `REFUSED`."""
    cache: str
    """Either "bf16" or "fp8"."""
    ranks: int = 1
    sync: str = "auto"
    crowds: int = 20
    brief: bool = False
    """Whether to leave out prefix hits, pre-emption and eager steps."""
    undone_at_start: str = ""
    """A fixed choice that the engine starts without."""
    undone_later: Sequence[str] = ()
    """Fixed choices that are undone one at a time, in eager steps, after the other cases."""


class Other(NamedTuple):
    """A request whose answer is not looked at."""

    prompt: list[int]
    new: int
    arrives: int
    """When the watched request has this many tokens. If negative, before the watched request."""


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int = 0
    """The prompt's tokens that the prefix cache had."""
    preemptions: int = 0


class Finding(NamedTuple):
    case: str
    undone: str
    """The fixed choice that was undone, if any."""
    compared: int
    differing: int
    detail: str = ""


class Engine(Protocol):
    def answer(
        self, tokens: list[int], others: Sequence[Other] = (), preempt: bool = False
    ) -> Answer:
        """`NEW_TOKENS` greedy tokens. With `preempt`, the request loses its cache midway."""

    def score(self, tokens: list[int]) -> list[float]:
        """The log-probabilities of the last `NEW_TOKENS` tokens, from a prefill."""

    def forget_prefixes(self) -> None: ...

    def eagerly(self, undone: str = "") -> contextlib.AbstractContextManager[None]:
        """Within the block no graph is replayed, and the choice `undone` follows the batch."""

    def prefill_paths(self) -> list[str]:
        """For each prefill since the last call, `AS_IN_DECODE` or what else the engine chose.

        FlashMLA's sparse kernels run all the same, so that an engine can be tested without others.
        """


class Cases:
    """Each method compares the answers of one kind of case with those given alone."""

    def __init__(self, engine: Engine, undone: str, lengths: Sequence[int] = LENGTHS) -> None:
        self._engine, self._undone = engine, undone
        self._prompts = [prompt(length, length) for length in lengths]
        engine.prefill_paths()
        self._alone = [self._afresh(each) for each in self._prompts]

    def again(self, case: str = "alone") -> Finding:
        """The detail is a digest of the answers, by which two engines can be compared."""
        found = self._compare(case, enumerate(map(self._afresh, self._prompts)))
        digest = hashlib.sha256(repr([each[:2] for each in self._alone]).encode()).hexdigest()
        return found._replace(detail=found.detail or digest[:16])

    def crowds(self, seeds: Iterable[int]) -> Finding:
        turns = [(seed % len(self._prompts), _crowd(seed)) for seed in seeds]
        answers = ((n, self._afresh(self._prompts[n], crowd)) for n, crowd in turns)
        return self._compare("in a crowd", answers)

    def prefix_hits(self) -> Finding:
        """Of half the prompt, and then of all of it."""
        answers = []
        for number, tokens in enumerate(self._prompts):
            if len(tokens) > 2 * _PAGE:
                self._afresh(tokens[: len(tokens) // 2] + prompt(0, 30))
                answers += [(number, self._engine.answer(tokens)) for _ in range(2)]
        if not all(answer.cached for _, answer in answers):
            raise RuntimeError("the prefix cache missed a prompt that it had just seen")
        return self._compare("after a prefix hit", answers)

    def preempted(self) -> Finding:
        answers = [self._afresh(each, preempt=True) for each in self._prompts]
        if not all(each.preemptions for each in answers):
            raise RuntimeError("a request had finished before it could be pre-empted")
        return self._compare("pre-empted", enumerate(answers))

    def scored(self) -> Finding:
        answers = []
        for tokens, alone in zip(self._prompts, self._alone, strict=True):
            self._engine.forget_prefixes()
            answers.append(Answer(alone.tokens, self._engine.score(tokens + alone.tokens)))
        return self._compare("scored by a prefill", enumerate(answers))

    def paths(self) -> Finding:
        paths = self._engine.prefill_paths()
        others = [path for path in paths if path != AS_IN_DECODE]
        detail = ", ".join(dict.fromkeys(others))
        return Finding(
            "prefills attend as in decode", self._undone, len(paths), len(others), detail
        )

    def _afresh(
        self, tokens: list[int], others: Sequence[Other] = (), preempt: bool = False
    ) -> Answer:
        self._engine.forget_prefixes()
        return self._engine.answer(tokens, others, preempt)

    def _compare(self, case: str, answers: Iterable[tuple[int, Answer]]) -> Finding:
        """`answers` has the number of each answer's prompt."""
        compared, differences = 0, []
        for number, answer in answers:
            alone, compared = self._alone[number], compared + 1
            pairs = zip(range(NEW_TOKENS), *answer[:2], *alone[:2], strict=True)
            wrong = [place for place, *both in pairs if both[:2] != both[2:]]
            if wrong:
                differences.append(f"{len(self._prompts[number])} tokens from {wrong[0]}")
        return Finding(case, self._undone, compared, len(differences), ", ".join(differences))


def findings(engine: Engine, setup: Setup) -> Iterator[Finding]:
    """Runs the cases. The crowds come four at a time, one for each length of prompt."""
    cases, turn = Cases(engine, setup.undone_at_start), len(LENGTHS)
    yield cases.again()
    yield cases.scored()
    for first in range(0, setup.crowds, turn):
        yield cases.crowds(range(first, min(first + turn, setup.crowds)))
    yield cases.paths()
    if not setup.brief:
        yield cases.prefix_hits()
        yield cases.preempted()
        with engine.eagerly():
            yield cases.again("without graphs")
    for choice in setup.undone_later:
        with engine.eagerly(choice):
            undone = Cases(engine, choice, LENGTHS[::3])
            yield undone.scored()
            yield undone.crowds(range(4))
            yield undone.paths()


def _crowd(seed: int) -> list[Other]:
    """The first crowds are the smallest and the largest. Short prompts are the more common."""
    draw = random.Random(seed)
    count = {1: MOST_OTHERS, 2: 1}.get(seed) or draw.randint(1, MOST_OTHERS)
    return [
        Other(
            prompt(draw.getrandbits(32), round(_LONGEST_OTHER ** draw.random())),
            draw.randint(1, NEW_TOKENS),
            draw.choice([-1, 0, draw.randrange(NEW_TOKENS - 4)]),
        )
        for _ in range(count)
    ]
