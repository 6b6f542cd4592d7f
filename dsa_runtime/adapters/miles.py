"""For the miles trainer: our top-k in place of its own, and a recording as its replay's array."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsa_runtime.adapters.finding import find
from dsa_runtime.arguments import INDEX_DTYPES, check_tensor
from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.recordings.recording import Recording, RecordingError
from dsa_runtime.training.masked_logits import masked_topk

_TOPK = "miles_plugins.models.dsa_topk"
_BACKENDS = ("torch", "flashinfer")


def dsa_topk(logits: Tensor, topk: int) -> Tensor:
    """What miles's `get_dsa_topk_fn` returns: int32 `[..., topk]`, never a column that is -inf."""
    return masked_topk(logits, topk)


def install(args: object = None) -> None:
    """Make each of miles's top-k backends ours. It suits `--custom-megatron-init-path`.

    Its models import `get_dsa_topk_fn` by name, so we replace the functions that it returns.
    """
    module = find(_TOPK)
    for backend in _BACKENDS:
        setattr(module, f"{backend}_dsa_topk", dsa_topk)
        if module.get_dsa_topk_fn(backend) is not dsa_topk:
            raise UnavailableError(f"this miles does not select with {_TOPK}.{backend}_dsa_topk")


def replay_array(recording: Recording, tokens: Sequence[int] | Tensor) -> NDArray[np.int32]:
    """A sample's `rollout_indexer_topk`: `(len(tokens) - 1, layers, k)`.

    The array is a copy, and a packed recording stays packed.

    Args:
        tokens: the sample's ids, prompt and response. It may have been cut short since.
    """
    if not isinstance(recording, Recording):
        raise ArgumentError(f"recording must be a Recording, got {type(recording).__name__}")
    given = np.array(tokens) if isinstance(tokens, list | tuple) else tokens
    ids = check_tensor("tokens", given, INDEX_DTYPES, ["tokens"], None)[:-1]
    recorded, layers, k = recording.shape
    if recorded < len(ids):
        raise RecordingError(
            f"the recording has {recorded} tokens, but the sample needs {len(ids)}: "
            "all but its last"
        )
    recording.check_tokens(ids)
    array = torch.empty(len(ids), layers, k, dtype=torch.int32, device="cpu")
    for layer in range(layers):
        array[:, layer] = recording.rows(layer, 0, len(ids))
    return array.numpy()
