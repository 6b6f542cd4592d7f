"""The checks of every replay: the model, the layers, the length, the tokens and the rows.

`Replay` and the adapters for transformers, Megatron-Core and miles all call these. A fact that the
recording or the caller does not know is not compared. `name` is the recording's name in messages.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_tensor
from dsa_runtime.errors import ArgumentError
from dsa_runtime.recordings.contents import Contents, DenseIndices
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.joining import model_difference
from dsa_runtime.recordings.possible_rows import check_rows
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording

# Other entries of `Recording.model`, such as the rollout's arithmetic, do not identify a model.
_COMPARED = ("tokens_per_key", "expansion", "heads", "head_size", "keep_first", "keep_last")


def check_recording(name: str, recording: object, model: RecordedModel | None) -> Recording:
    """Refuse what cannot be replayed on `model`, whatever the batch."""
    if not isinstance(recording, Recording):
        raise ArgumentError(f"replay takes Recordings, got {type(recording).__name__}")
    if recording.start:
        raise RecordingError(
            f"{name} is a later part, which starts at token {recording.start}; "
            "join it to the earlier parts with Recording.join, and replay the whole"
        )
    if model is not None:
        _, layers, k = recording.shape
        if (layers, k) != (len(model.sources), model.k):
            raise RecordingError(
                f"{name} has {layers} layers and k={k}, "
                f"but the model has {len(model.sources)} layers and k={model.k}"
            )
        check_facts(name, recording.model or {}, model.facts)
        check_schedule(name, recording.contents, model.sources)
    return recording


def check_facts(name: str, recorded: Mapping[str, Any], running: Mapping[str, Any]) -> None:
    """Refuse a recording whose `model` contradicts what is known of the running model."""
    compared = {key: recorded[key] for key in _COMPARED if key in recorded}
    if difference := model_difference(compared, running):
        raise RecordingError(
            f"{name} is of another model than the one that runs: {difference}; "
            "replay a recording on the model that made it"
        )


def check_sequence(name: str, recording: Recording, token_ids: Tensor) -> None:
    """Refuse a recording that is not of these tokens. The last token may be any."""
    ids = check_tensor("token_ids", token_ids, INDEX_DTYPES, ["tokens"], None)
    check_length(name, recording, len(ids))
    recording.check_tokens(ids[:-1])


def check_length(name: str, recording: Recording, tokens: int) -> None:
    """A rollout never feeds its last token back, so only that token may lack a row."""
    if recording.shape[0] < tokens - 1:
        raise RecordingError(
            f"{name} has {recording.shape[0]} tokens, but its sequence has {tokens}; only the "
            "last token and declared padding may lack a row"
        )


def checked_rows(
    name: str, recording: Recording, layer: int, first: int, windows: Tensor
) -> Tensor:
    """The rows of the tokens from `first` on, which must fit windows of these lengths.

    The rows are on the device of `windows`, and this waits for that device.
    """
    rows = recording.rows(layer, first, first + len(windows), windows.device)
    check_rows(name, rows, layer, first, windows)
    return rows


def check_schedule(name: str, contents: Contents, sources: Sequence[int | None]) -> None:
    """Only layers that select read the recording, so the rest may not hold rows of their own."""
    for layer, source in enumerate(sources):
        if source == layer or (source is not None and _repeats(contents, layer, source)):
            continue
        if not _is_empty(contents, layer):
            does = "takes no selection" if source is None else f"reuses layer {source}'s"
            raise RecordingError(
                f"{name} has a selection of its own for layer {layer}, but in this model that "
                f"layer {does}; build the model with the rollout's schedule of layers"
            )


def _repeats(contents: Contents, layer: int, source: int) -> bool:
    if isinstance(contents, DenseIndices):
        return torch.equal(contents.tensor[:, layer], contents.tensor[:, source])
    one, other = (contents.stored[contents.sources[each]] for each in (layer, source))
    return one is other or one.same_as(other)


def _is_empty(contents: Contents, layer: int) -> bool:
    if isinstance(contents, DenseIndices):
        return not (contents.tensor[:, layer] >= 0).any()
    counts = contents.stored[contents.sources[layer]].table[0]
    return not counts.any()
