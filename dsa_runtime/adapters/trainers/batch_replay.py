"""`BatchReplay`: the state of one replay block."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.report import ReplayReport


@dataclass(eq=False)
class BatchReplay:
    """One replay block. Megatron also stores on this object the selections that layers share."""

    recordings: Sequence[Recording | None]
    lengths: Sequence[int] | None
    """The number of real tokens in each sequence, if the user gave them."""
    k: int
    measures_overlap: bool = False
    report: ReplayReport = field(default_factory=ReplayReport)
    is_used: bool = False
    """Whether the attached model has run with these recordings."""
    wrong_last_tokens: dict[tuple[int, int], str] = field(default_factory=dict)
    """By sequence and length: why the last token's row was not replayed."""
