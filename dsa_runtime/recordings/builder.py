"""`RecordingBuilder`: makes one sequence's `Recording` from the rows that its layers selected.

`Recorder`, the trainers' adapters and the engines' writer process all feed this class.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_runtime.recordings.contents import PackedIndices
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording

# Compressing has a fixed cost, so fewer rows than this are kept as they are until `finish`.
_FEWEST_ROWS_TO_COMPRESS = 64


class RecordingBuilder:
    """Holds each layer's rows in host memory, in the order of their tokens."""

    def __init__(self, model: RecordedModel) -> None:
        self._model = model
        self._parts: defaultdict[int, list[Tensor | PackedLayer]] = defaultdict(list)
        self.counts: Counter[int] = Counter()
        """How many rows each layer has."""

    def append(self, layer: int, rows: Tensor | PackedLayer) -> None:
        """Add the next tokens' int32 `[rows, k]` positions. This waits for their device."""
        if isinstance(rows, Tensor):
            is_short = len(rows) < _FEWEST_ROWS_TO_COMPRESS
            rows = rows.to("cpu", copy=True) if is_short else PackedLayer.pack(rows)
        self._parts[layer].append(rows)
        self.counts[layer] += _length(rows)

    def truncate(self, tokens: int) -> None:
        """Keep only the rows of the first `tokens` tokens."""
        for layer, parts in self._parts.items():
            while self.counts[layer] > tokens:
                last = parts.pop()
                self.counts[layer] -= _length(last)
                if (kept := tokens - self.counts[layer]) > 0:
                    self.append(layer, last[:kept])

    def finish(self, token_ids: Tensor | None = None, start: int = 0) -> Recording:
        """The compressed recording. `token_ids` is int64 `[tokens]`, on the CPU.

        A layer that reuses a selection repeats its source. A layer whose source was given no
        rows, such as a dense layer or one of another pipeline stage, holds -1.
        """
        tokens = max(self.counts.values(), default=0)
        for layer, count in self.counts.items():
            if count != tokens:
                raise RecordingError(
                    f"layer {layer} has recorded {count} tokens but another layer has {tokens}; "
                    "let every forward pass finish"
                )
        with torch.inference_mode(False), torch.device("cpu"):
            given: dict[int | None, PackedLayer] = {
                layer: self._joined(parts) for layer, parts in self._parts.items()
            }
            if absent := set(self._model.sources) - set(given):
                nothing = torch.tensor(-1, dtype=torch.int32).expand(tokens, self._model.k)
                given |= dict.fromkeys(absent, PackedLayer.pack(nothing))
        contents = PackedIndices.of(given[source] for source in self._model.sources)
        return Recording.from_contents(contents, token_ids, dict(self._model.facts) or None, start)

    def _joined(self, parts: list[Tensor | PackedLayer]) -> PackedLayer:
        packed = list(_compressed(parts or [torch.empty(0, self._model.k, dtype=torch.int32)]))
        if len(packed) == 1:
            return packed[0]
        return PackedLayer.join(packed)


def _compressed(parts: list[Tensor | PackedLayer]) -> Iterator[PackedLayer]:
    """`parts` in order, with each run of plain tensors compressed as one."""
    for _, group in itertools.groupby(parts, type):
        run = list(group)
        yield from (each for each in run if isinstance(each, PackedLayer))
        if tensors := [each for each in run if isinstance(each, Tensor)]:
            yield PackedLayer.pack(torch.cat(tensors))


def _length(rows: Tensor | PackedLayer) -> int:
    return len(rows) if isinstance(rows, Tensor) else rows.tokens
