"""`Recorder` collects selections as they are made; `Replay` hands them out again."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_device, check_integer, check_tensor
from dsa_runtime.config.limits import MAX_K
from dsa_runtime.recordings.builder import RecordingBuilder
from dsa_runtime.recordings.contents import DenseIndices, PackedIndices
from dsa_runtime.recordings.errors import RecordingError, needing_memory
from dsa_runtime.recordings.possible_rows import check_form, check_windows
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.replay_checks import (
    check_facts,
    check_recording,
    check_schedule,
    check_sequence,
)
from dsa_runtime.recordings.report import ReplayReport
from dsa_runtime.reuse import MAX_LAYER
from dsa_runtime.tracing import between_graphs

_MAX_TOKENS = 2**31 - 1
_NAME = "the recording"


class Recorder:
    """A buffer on the device for `tokens` rows of every layer, in the order they are recorded.

    Each layer's count of rows is on the device too, so recording never waits for the GPU, and a
    captured graph appends on every replay.
    """

    def __init__(
        self, tokens: int, layers: int, k: int, device: torch.device | str = "cpu"
    ) -> None:
        tokens = check_integer("tokens", tokens, 1, _MAX_TOKENS)
        layers = check_integer("layers", layers, 1, MAX_LAYER)
        k = check_integer("k", k, 1, MAX_K)
        self.tokens, self.layers, self.k, self.device = tokens, layers, k, check_device(device)
        with torch.inference_mode(False), needing_memory(f"record {tokens} x {layers} rows of {k}"):
            # Rows that do not fit are written to one extra token, so that the GPU needs no check.
            self._rows = torch.empty(tokens + 1, layers, k, dtype=torch.int32, device=self.device)
            self._counts = torch.zeros(layers, dtype=torch.int64, device=self.device)
        self._facts: dict[str, Any] = {}

    def describe(self, facts: Mapping[str, Any]) -> None:
        """Add to the recording's `model`. A fact on which two calls disagree is left out."""
        for name, value in facts.items():
            if self._facts.setdefault(name, value) != value:
                self._facts[name] = None

    def record(self, layer: int, positions: Tensor) -> None:
        """Append int32 `[rows, k]` token positions, not cache slots, to a layer."""
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        positions = check_tensor("positions", positions, (torch.int32,), ["rows", "k"], self.device)
        _check_sizes("recorder", self, layer, positions.shape[1])
        count, rows = self._counts[layer], len(positions)
        if count.is_cpu:
            self._check_room(int(count) + rows)
        places = torch.arange(rows, device=self.device).add_(count).clamp_(max=self.tokens)
        self._rows[:, layer].index_copy_(0, places, positions)
        count += rows

    def take(self, *, partial: bool = False) -> Recording:
        """Wait for the current stream, return what is recorded, packed, and start again.

        Args:
            partial: after an overflow or an unfinished step, return the tokens that every layer
                holds and drop the rest, instead of raising `RecordingError`.
        """
        counts = self._counts.tolist()
        least, most = min(counts), max(counts)
        if not partial:
            self._check_room(most)
            if least != most:
                raise RecordingError(
                    f"layer {counts.index(most)} has recorded {most} tokens but layer "
                    f"{counts.index(least)} has {least}; finish the step, or take(partial=True)"
                )
        rows, sources = self._rows[: min(least, self.tokens)].unbind(1), [0]
        for layer in range(1, self.layers):  # comparing is quicker than compressing a repeat
            sources.append(sources[-1] if torch.equal(rows[layer], rows[layer - 1]) else layer)
        facts = {name: value for name, value in self._facts.items() if value is not None}
        model = RecordedModel(self.k, sources, facts)
        builder = RecordingBuilder(model)
        with torch.inference_mode(False):
            for layer in model.selecting:
                builder.append(layer, rows[layer])
        self.clear()
        return builder.finish()

    def clear(self) -> None:
        """Forget the recorded rows, such as those of a CUDA graph's warm-up."""
        self._counts.zero_()

    def _check_room(self, tokens: int) -> None:
        if tokens > self.tokens:
            raise RecordingError(
                f"the recorder has room for {self.tokens} tokens, not {tokens}; "
                "make it larger or take() more often; take(partial=True) returns those that fit"
            )


class Replay:
    """Each layer reads the recording's tokens in order, in batches of any size.

    A packed recording stays packed on `device`, and each batch is unpacked there.

    Args:
        model: a `ModelDescription`. A recording of another model or schedule of layers is refused.
        token_ids: the whole sequence. A recording of other or too few tokens is refused.
        overlap: have the indexer also make its own selection, so that `report` says how far the
            two agree. Its calls then need their queries and cache, and are collectives.
    """

    def __init__(
        self,
        recording: Recording,
        device: torch.device | str = "cpu",
        *,
        model: Any = None,
        token_ids: Tensor | None = None,
        overlap: bool = False,
    ) -> None:
        check_recording(_NAME, recording, None if model is None else RecordedModel.of(model))
        if token_ids is not None:
            check_sequence(_NAME, recording, token_ids)
        self.device, self._facts = check_device(device), recording.model or {}
        self._load(recording)
        self._next, self._calls = [0] * self.layers, 0
        self._read: set[int] = set()
        self._counted = np.zeros((self.layers, self.tokens), bool)
        self.measures_overlap, self.report = overlap, ReplayReport()

    def check_model(self, facts: Mapping[str, Any]) -> None:
        """Refuse a caller whose `facts` contradict the recording's `model`."""
        self._calls += 1
        check_facts(_NAME, self._facts, facts)

    @contextlib.contextmanager
    def expecting_use(self, source: Callable[[int], int] | None = None) -> Iterator[None]:
        """Raise `RecordingError` at the end of the block if nothing has asked for rows.

        `source` gives the layer whose selection a layer reuses. If the model never asks for a
        reusing layer's rows, the recording must not hold other rows for that layer.
        """
        before, self._read = self._calls, set()
        yield
        if source is not None:
            sources = list(range(self.layers))
            for layer in set(sources) - self._read:
                sources[layer] = source(layer) if source(layer) in self._read else layer
            check_schedule(_NAME, self._contents, sources)
        if self._calls == before:
            raise RecordingError(
                "the replay block has ended and nothing was replayed; inside the block, call "
                "select on the indexer that opened it"
            )

    @between_graphs
    def next(self, layer: int, rows: int, k: int, lengths: Tensor | None = None) -> Tensor:
        """The layer's next `[rows, k]` positions: a view, unless the recording is packed.

        Rows that cannot be a selection are refused. With the windows' `lengths`, this also waits
        for the device and refuses rows that do not fit those windows.
        """
        self._calls += 1
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        rows, k = check_integer("rows", rows, 0, _MAX_TOKENS), check_integer("k", k, 1, MAX_K)
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RecordingError("a graph would repeat the same tokens; replay outside the capture")
        self._follow_edits()
        _check_sizes("recording", self, layer, k)
        first = self._next[layer]
        if first + rows > self.tokens:
            raise RecordingError(
                f"the recording has {self.tokens} tokens, but layer {layer} asks for {rows} "
                f"after {first}; seek() to replay tokens again. A rollout has no row for its last "
                "token, so leave that token out"
            )
        positions = self._contents.rows(layer, first, first + rows, self.device)
        if lengths is not None:
            lengths = check_tensor("lengths", lengths, INDEX_DTYPES, [rows], self.device)
            check_windows(_NAME, positions, layer, first, lengths)
        wrong = self._malformed[layer][first : first + rows]
        check_form(_NAME, positions, layer, first, wrong)
        self._next[layer] += rows
        self._read.add(layer)
        return positions

    def count(self, layer: int, positions: Tensor, own: Tensor | None) -> None:
        """Report the rows that `next` has just returned, but not those that `seek` has repeated.

        `own` is the indexer's own selection of the same rows, if it has made one.
        """
        counted = self._counted[layer, self._next[layer] - len(positions) : self._next[layer]]
        is_new, counted[:] = ~counted, True
        self.report.replayed_rows += int(np.count_nonzero(is_new))
        if own is not None:
            rows = torch.from_numpy(is_new)
            self.report.add_overlap(layer, positions[rows], own[rows])

    def seek(self, token: int = 0) -> None:
        """Make every layer go on from `token`."""
        self._next = [check_integer("token", token, 0, self.tokens)] * self.layers

    def _load(self, recording: Recording) -> None:
        self._contents = recording.contents.to(self.device)
        self.tokens, self.layers, self.k = self._contents.shape
        # Malformed rows are listed on the host now, so that `next` need not wait for the device.
        self._malformed = self._contents.malformed_rows()
        # The CPU's replay shares a recording's tensor, also one that is unpacked and edited later.
        follows = self.device.type == "cpu" and isinstance(self._contents, PackedIndices)
        self._followed = recording if follows else None

    def _follow_edits(self) -> None:
        recording = self._followed
        if recording is not None and isinstance(recording.contents, DenseIndices):
            if recording.shape == self._contents.shape:
                self._load(recording)
            self._followed = None


def _check_sizes(name: str, holder: Recorder | Replay, layer: int, k: int) -> None:
    if layer >= holder.layers:
        raise RecordingError(f"the {name} has {holder.layers} layers, so no layer {layer}")
    if k != holder.k:
        raise RecordingError(f"the {name} has k={holder.k}, but this run has k={k}")
