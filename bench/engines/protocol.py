"""What passes between a whole engine's process and the test or benchmark that started it."""

from typing import NamedTuple

TOKENS_A_TICK = 32
MOST_SEQUENCES = 16
DRAFT_TOKENS = 2


class Setup(NamedTuple):
    """What both engines are told, each in its own terms."""

    context: int = 16384
    cache_tokens: int = 65536
    chunk: int = 2048
    """The most tokens in a step."""
    drafts: bool = False
    """Speculate with the model's draft layer."""
    compares: bool = False
    """Run the engine's own scorer and top-k after each of our selections, in graphs too."""


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """Empty unless they were asked for."""
    cached: int
    """The prompt's tokens that the prefix cache had."""
    ticks: list[tuple[int, float]]
    """About every `TOKENS_A_TICK` tokens, their number so far and the time."""


class Call(NamedTuple):
    """Of `Indexer.select`, on the host. A graph's replays make none."""

    step: str
    """One of "prefill", "decode", "mixed", "verify" and "draft"."""
    captured: bool
    sync: str
    ranks: int


class Comparison(NamedTuple):
    """Of our sets with the engine's, over some rows of more than k keys."""

    step: str
    replayed: bool
    rows: int
    differing: int
    gap: float
    """The furthest that a key in only one set is from the k-th score, over the row's largest."""
