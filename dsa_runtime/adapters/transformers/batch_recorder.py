"""`BatchRecorder`: gathers a model's selections, call by call, into a recording for each sequence.

A later call may go on with a sequence, take back its last tokens as rejected drafts do, or run it
again from the start as the next turn of a conversation does. Anything else would lose tokens that
are already recorded, and is refused.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.transformers.token_positions import QueryRows
from dsa_runtime.recordings.recording import UNKNOWN_TOKEN, Recording, RecordingError

_EMBEDDING_VALUES = 8  # enough to tell one token's from another's


class _Token(NamedTuple):
    id: int
    embedding: list[float]
    """The start of the first indexer's input, for calls that have no ids."""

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
    selections: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    """For each layer, every call's token positions and their rows. Later calls overwrite."""

    def not_in(self, tokens: Sequence[_Token]) -> list[_Token]:
        """The recorded tokens from the first one that differs from `tokens` on."""
        same = 0
        while same < min(len(tokens), len(self.tokens)) and self.tokens[same].matches(tokens[same]):
            same += 1
        return self.tokens[same:]

    def is_filler(self, last: Sequence[_Token]) -> bool:
        """Whether these can be what `generate` feeds a row that ends: its last token, then pads."""
        generated = len(self.tokens) - len(last) >= self.prompt
        return generated and all(last[-1].matches(token) for token in last[1:])


class BatchRecorder:
    """Keeps everything on the CPU. `sources[layer]` is the layer that selects for it, if any."""

    def __init__(self, sources: Sequence[int | None], k: int) -> None:
        self._sources, self._k = sources, k
        self._sequences: list[_Sequence] = []
        self._first_layer: int | None = None

    def write(
        self, layer: int, rows: QueryRows, columns: Tensor, inputs: Tensor, ids: Tensor | None
    ) -> None:
        """Keep `columns`. The layer's `inputs` and the token `ids` have one for each of `rows`."""
        self._sequences = self._sequences or [_Sequence() for _ in range(rows.sequences)]
        if rows.sequences != len(self._sequences):
            raise RecordingError(
                f"the recording began with {len(self._sequences)} sequences, but this call has "
                f"{rows.sequences}; record one batch at a time"
            )
        if self._first_layer in (None, layer):
            self._first_layer = layer
            self._follow(rows, inputs, ids)
        positions = rows.to_positions(columns).cpu()
        positions = torch.nn.functional.pad(positions, (0, self._k - columns.shape[1]), value=-1)
        for number, own, tokens in rows.by_sequence():
            calls = self._sequences[number].selections.setdefault(layer, [])
            calls.append((tokens, positions[own]))

    def take_back(self, count: int) -> None:
        """Forget the last `count` tokens of every sequence."""
        for sequence in self._sequences:
            del sequence.tokens[max(len(sequence.tokens) - count, 0) :]

    def recordings(self) -> list[Recording]:
        """A layer that reuses a selection repeats it. Any other that did not select holds -1."""
        with torch.inference_mode(False), torch.device("cpu"):
            return [self._recording(sequence) for sequence in self._sequences]

    def _recording(self, sequence: _Sequence) -> Recording:
        count = len(sequence.tokens)
        indices = torch.full((count, len(self._sources), self._k), -1, dtype=torch.int32)
        for layer, source in enumerate(self._sources):
            if source is not None and source != layer:
                indices[:, layer] = indices[:, source]
            for tokens, positions in sequence.selections.get(layer, ()):
                indices[tokens[tokens < count], layer] = positions[tokens < count]
        ids = [token.id for token in sequence.tokens]
        known = any(each != UNKNOWN_TOKEN for each in ids)
        return Recording(indices, token_ids=torch.tensor(ids) if known else None)

    def _follow(self, rows: QueryRows, inputs: Tensor, ids: Tensor | None) -> None:
        """Bring each sequence's tokens up to date with a call, or refuse it and change nothing."""
        embeddings = inputs[:, :_EMBEDDING_VALUES].float().tolist()
        known = [UNKNOWN_TOKEN] * len(embeddings) if ids is None else ids.tolist()
        given = {
            number: (int(tokens[0]), [_Token(known[row], embeddings[row]) for row in own.tolist()])
            for number, own, tokens in rows.by_sequence()
        }
        for number, (first, _) in given.items():
            if first > (recorded := len(self._sequences[number].tokens)):
                raise RecordingError(
                    f"sequence {number} goes on at token {first}, but {recorded} are recorded; "
                    "fill its cache inside the record block"
                )
        again = {number: tokens for number, (first, tokens) in given.items() if first == 0}
        # Without a cache, a step of generation runs every sequence again with one more token.
        one_step = all(
            first + len(tokens) == len(self._sequences[number].tokens) + 1
            for number, (first, tokens) in given.items()
        )
        self._check_nothing_is_lost(again, may_drop_filler=not one_step)
        for number, (first, tokens) in given.items():
            sequence = self._sequences[number]
            sequence.tokens[first:] = tokens
            if not one_step:
                sequence.prompt = len(sequence.tokens)

    def _check_nothing_is_lost(self, again: dict[int, list[_Token]], may_drop_filler: bool) -> None:
        lost = {number: self._sequences[number].not_in(tokens) for number, tokens in again.items()}
        # Rows that have ended are filled only for as long as another row goes on.
        may_drop_filler &= not all(lost.values())
        for number, tokens in lost.items():
            if tokens and not (may_drop_filler and self._sequences[number].is_filler(tokens)):
                first = len(self._sequences[number].tokens) - len(tokens)
                raise RecordingError(
                    f"row {number} now holds another sequence than the one recorded, from token "
                    f"{first} on; record one batch at a time, and no beam search"
                )
