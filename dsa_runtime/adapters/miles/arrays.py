"""`replay_array`: a recording as the uncompressed array that miles's own replay takes."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_tensor
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.recordings.errors import needing_memory
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.replay_checks import (
    check_facts,
    check_recording,
    check_sequence,
    checked_rows,
)


def replay_array(
    recording: Recording, tokens: Sequence[int] | Tensor, model: ModelDescription | None = None
) -> NDArray[np.int32]:
    """A sample's `rollout_indexer_topk`: a new array of shape `(len(tokens) - 1, layers, k)`.

    Args:
        tokens: the sample's ids, prompt and response. The sample may have been cut short.
        model: the trained model, so that a recording of another model is refused.
    """
    name, known = "the recording", None if model is None else RecordedModel.of(model)
    given = np.array(tokens) if isinstance(tokens, list | tuple) else tokens
    ids = check_tensor("tokens", given, INDEX_DTYPES, ["tokens"], None)
    check_sample(name, recording, ids, known)
    _, layers, k = recording.shape
    windows = torch.arange(len(ids), device="cpu")[1:]
    with needing_memory(f"unpack {len(windows)} tokens of {layers} layers and k={k}"):
        array = torch.full((len(windows), layers, k), -1, dtype=torch.int32, device="cpu")
    for layer, source in enumerate(range(layers) if known is None else known.sources):
        if source is not None:
            array[:, layer] = checked_rows(name, recording, source, 0, windows)
    return array.numpy()


def check_sample(name: str, recording: Recording, ids: Tensor, model: RecordedModel | None) -> None:
    """Everything but the rows. miles replays token positions, and no pooled keys."""
    check_recording(name, recording, model)
    check_facts(name, recording.model or {}, {"tokens_per_key": 1})
    check_sequence(name, recording, ids)
