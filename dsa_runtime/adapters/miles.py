"""For the miles trainer: our top-k in place of its own, and a recording as its replay's array."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.adapters.finding import find
from dsa_runtime.arguments import INDEX_DTYPES, check_tensor
from dsa_runtime.errors import UnavailableError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.recordings.replay_checks import (
    check_facts,
    check_recording,
    check_sequence,
    checked_rows,
)
from dsa_runtime.training.masked_logits import masked_topk

_TOPK = "miles_plugins.models.dsa_topk"
_BACKENDS = ("torch", "flashinfer")


def dsa_topk(logits: Tensor, topk: int) -> Tensor:
    """What miles's `get_dsa_topk_fn` returns: int32 `[..., topk]`, never a column that is -inf."""
    return masked_topk(logits, topk)


def install(args: object = None) -> None:
    """Make each of miles's top-k backends ours. Pass this as `--custom-megatron-init-path`.

    miles's models import `get_dsa_topk_fn` by name, so we replace the functions that it returns.
    """
    module = find(_TOPK)
    for backend in _BACKENDS:
        setattr(module, f"{backend}_dsa_topk", dsa_topk)
        if module.get_dsa_topk_fn(backend) is not dsa_topk:
            raise UnavailableError(f"this miles does not select with {_TOPK}.{backend}_dsa_topk")


def replay_array(
    recording: Recording, tokens: Sequence[int] | Tensor, model: ModelDescription | None = None
) -> NDArray[np.int32]:
    """A sample's `rollout_indexer_topk`: a new array of shape `(len(tokens) - 1, layers, k)`.

    Args:
        tokens: the sample's ids, prompt and response. The sample may have been cut short.
        model: the trained model, so that a recording of another model is refused.
    """
    name, known = "the recording", None if model is None else RecordedModel.of(model)
    check_recording(name, recording, known)
    check_facts(name, recording.model or {}, {"tokens_per_key": 1})  # miles replays only tokens
    given = np.array(tokens) if isinstance(tokens, list | tuple) else tokens
    ids = check_tensor("tokens", given, INDEX_DTYPES, ["tokens"], None)
    check_sequence(name, recording, ids)
    _, layers, k = recording.shape
    windows = torch.arange(len(ids), device="cpu")[1:]
    array = torch.full((len(windows), layers, k), -1, dtype=torch.int32, device="cpu")
    for layer, source in enumerate(range(layers) if known is None else known.sources):
        if source is not None:
            array[:, layer] = checked_rows(name, recording, source, 0, windows)
    return array.numpy()
