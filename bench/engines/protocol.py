"""What passes between a whole engine's process and the test or benchmark that started it."""

from typing import NamedTuple

TOKENS_A_TICK = 32
MOST_SEQUENCES = 16
DRAFT_TOKENS = 2
COSTS_FILE = "costs.json"
"""In the folder of metrics: the `Costs` that sync "auto" is to take for its measured ones."""


class Setup(NamedTuple):
    """What both engines are told, each in its own terms."""

    context: int = 16384
    cache_tokens: int = 65536
    chunk: int = 2048
    """The most tokens in a step."""
    drafts: bool = False
    """Speculate with the model's draft layer."""
    graphs: bool = True
    """Capture the engine's default CUDA graphs. False: every step is eager."""
    untested: bool = False
    """Have the plug-in take the engine for an untested release, and run its start-up trials."""


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """Empty unless they were asked for."""
    cached: int
    """The prompt's tokens that the prefix cache had."""
    ticks: list[tuple[int, float]]
    """About every `TOKENS_A_TICK` tokens, their number so far and the time."""
    recorded: int = 0
    """The tokens in its recording, if it asked for one."""
