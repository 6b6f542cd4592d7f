"""`GenerationRecorder`: follows a batch's sequences through the forward passes of `generate`.

A later pass may go on with a sequence, or run it again from the start, as the next turn of a
conversation does. Rejected drafts and the padding after a sample's end are dropped. A pass that
would lose any other recorded token is refused.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dsa_runtime.adapters.trainers.batch_recorder import BatchRecorder
from dsa_runtime.adapters.trainers.layout import TokenLayout, TokenRun
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.file_format import UNKNOWN_TOKEN
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording

_EMBEDDING_VALUES = 8  # enough to tell one token's embedding from another's


class _Token(NamedTuple):
    id: int
    embedding: list[float]
    """The start of the first indexer's input, which identifies a token whose id is unknown."""

    def matches(self, other: "_Token") -> bool:
        if UNKNOWN_TOKEN not in (self.id, other.id):
            return self.id == other.id
        return all(  # up to rounding, which on a GPU depends on the batch's shape
            math.isclose(a, b, rel_tol=0.02, abs_tol=1e-4) or (math.isnan(a) and math.isnan(b))
            for a, b in zip(self.embedding, other.embedding, strict=True)
        )


@dataclass
class _Sequence:
    tokens: list[_Token] = field(default_factory=list)
    prompt: int = 0
    """The tokens after this many came one at a time, as generated ones do."""
    before_pass: int = 0
    """How many tokens there were before the latest forward pass."""
    end: int | None = None
    """If `generate` has ended the sample: the position of its last token. Padding follows."""

    @property
    def kept(self) -> list[_Token]:
        """The tokens whose rows belong in the recording."""
        return self.tokens[: self.end]

    def common_prefix(self, tokens: Sequence[_Token]) -> int:
        pairs = enumerate(zip(self.kept, tokens, strict=False))
        shorter = min(len(self.kept), len(tokens))
        return next((at for at, (old, new) in pairs if not old.matches(new)), shorter)

    def is_padded_from(self, position: int) -> bool:
        """Whether the rest can be a last token and then pads, fed by the user's own decode loop."""
        rest = self.kept[position:]
        return position >= self.prompt and all(rest[-1].matches(token) for token in rest[1:])


class GenerationRecorder(BatchRecorder):
    def __init__(self, model: RecordedModel, lengths: Sequence[int] | None) -> None:
        super().__init__(model, lengths)
        self._sequences: list[_Sequence] = []

    def lengths(self) -> list[int]:
        """How many tokens each sequence has fed to the model."""
        return [len(sequence.tokens) for sequence in self._sequences]

    def end_samples(self, ends: Iterable[tuple[int, int]]) -> None:
        """Until the next pass, these sequences have their last token at these positions."""
        for number, end in ends:
            self._sequences[number].end = end

    def take_back(self, count: int) -> None:
        """The cache has dropped its last `count` tokens.

        Rejected drafts all come from the latest pass, and are forgotten. Earlier tokens are part
        of a sample, so they stay, and a pass that replaces them is refused.
        """
        lengths = [length - count for length in self.lengths()]
        if all(n >= each.before_pass for n, each in zip(lengths, self._sequences, strict=True)):
            for number, length in enumerate(lengths):
                self._truncate(number, length)

    def recordings(self) -> list[Recording]:
        for number, sequence in enumerate(self._sequences):
            self._truncate(number, len(sequence.kept))
            self._token_ids[number] = [token.id for token in sequence.tokens]
        return super().recordings()

    def _begin_pass(
        self, layer: int, layout: TokenLayout, runs: list[TokenRun], hidden: Tensor
    ) -> None:
        self._sequences = self._sequences or [_Sequence() for _ in range(layout.sequences)]
        if layout.sequences != len(self._sequences):
            raise RecordingError(
                f"the recording began with {len(self._sequences)} sequences, but this call has "
                f"{layout.sequences}; record one batch at a time"
            )
        embeddings = hidden.flatten(0, 1)[:, :_EMBEDDING_VALUES].float().tolist()
        ids = layout.token_ids
        known = [UNKNOWN_TOKEN] * len(embeddings) if ids is None else ids.tolist()
        firsts: dict[int, int] = {}
        given: defaultdict[int, list[_Token]] = defaultdict(list)
        for run in runs:
            firsts.setdefault(run.sequence, run.first)
            given[run.sequence] += map(_Token, known[run.rows], embeddings[run.rows])
        # Without a cache, a step of generation runs every sequence again with one more token.
        lengths = self.lengths()
        is_one_step = all(firsts[n] + len(given[n]) == lengths[n] + 1 for n in given)
        if layout.has_new_cache and any(0 < firsts[n] <= lengths[n] for n in firsts):
            raise RecordingError(
                "this call goes on from another cache than the one whose tokens are recorded; "
                "fill its cache inside the record block"
            )
        staying = self._restarted({n: given[n] for n in given if not firsts[n]}, is_one_step)
        staying |= {n: self._continued(n, first) for n, first in firsts.items() if first}
        for number, tokens in given.items():
            sequence = self._sequences[number]
            self._truncate(number, staying[number])
            sequence.tokens += tokens[staying[number] - firsts[number] :]
            sequence.before_pass, sequence.end = staying[number], None
            if not is_one_step:
                sequence.prompt = len(sequence.tokens)

    def _continued(self, number: int, first: int) -> int:
        """How many recorded tokens stay, for a sequence that goes on from a cache at `first`."""
        sequence = self._sequences[number]
        if first > (recorded := len(sequence.tokens)):
            raise RecordingError(
                f"sequence {number} goes on at token {first}, but {recorded} are recorded; "
                "fill its cache inside the record block"
            )
        may_be_padding = first >= (recorded if sequence.end is None else sequence.end)
        if not (may_be_padding or self._ended_in_a_loop(number, first)):
            raise RecordingError(
                f"sequence {number} goes back to token {first}, but {recorded} are recorded, as "
                "when several samples share a prompt's cache; record the samples as one batch, "
                "or each in its own block with its prompt"
            )
        return first

    def _ended_in_a_loop(self, number: int, first: int) -> bool:
        """Whether the user's own loop fed pads from `first` on, while another row went on."""
        sequence = self._sequences[number]
        rest = sequence.tokens[first:]
        is_one_pad = all(rest[0].matches(token) for token in rest)
        return len(self._sequences) > 1 and first > sequence.prompt and is_one_pad

    def _restarted(self, given: dict[int, list[_Token]], is_one_step: bool) -> dict[int, int]:
        """How many recorded tokens stay, for each sequence that runs again from its start."""
        staying = {n: self._sequences[n].common_prefix(tokens) for n, tokens in given.items()}
        losing = [n for n in given if staying[n] < len(self._sequences[n].kept)]
        # A row that has ended is padded only for as long as another row goes on.
        may_drop_padding = not is_one_step and len(losing) < len(given)
        for number in losing:
            if not (may_drop_padding and self._sequences[number].is_padded_from(staying[number])):
                raise RecordingError(
                    f"row {number} now holds another sequence than the one recorded, from token "
                    f"{staying[number]} on; record one batch at a time, and no beam search"
                )
        return staying

    def _truncate(self, number: int, tokens: int) -> None:
        del self._sequences[number].tokens[tokens:]
        self._builders[number].truncate(tokens)
