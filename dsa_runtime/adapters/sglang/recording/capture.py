"""`read_indexer_topk`: what SGLang returns for `return_indexer_topk`, as a `Recording`."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.arguments import INDEX_DTYPES, check_flag, check_integer, check_tensor
from dsa_runtime.config.limits import MAX_COLUMNS, MAX_K
from dsa_runtime.errors import ArgumentError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.possible_rows import check_rows
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.reuse import MAX_LAYER

_FIELD = "indexer_topk"


def read_indexer_topk(
    response: Mapping[str, Any],
    layers: int,
    k: int,
    *,
    token_ids: Sequence[int] | Tensor | None = None,
    tokens_per_key: int = 1,
    ascending: bool = False,
) -> Recording:
    """A packed recording. Rows that cannot be token positions, such as cache slots, are refused.

    Args:
        response: one request's result, or its `meta_info`.
        layers: how many of the model's layers have an indexer or reuse one's selection.
        token_ids: the prompt and the output, with or without the last token.
        tokens_per_key: 4 for DeepSeek V4, whose rows count compressed entries.
        ascending: sort each row. SGLang's rows are in no order, and compress only if sorted.
    """
    layers, k = check_integer("layers", layers, 1, MAX_LAYER), check_integer("k", k, 1, MAX_K)
    tokens_per_key = check_integer("tokens_per_key", tokens_per_key, 1, MAX_COLUMNS)
    ascending = check_flag("ascending", ascending)
    if not isinstance(response, Mapping):
        raise ArgumentError(f"response must be one request's dict, got {type(response).__name__}")
    info = response.get("meta_info", response)
    indices = _decode(info, layers, k)
    tokens = len(indices)
    lengths = torch.arange(1, tokens + 1, device="cpu") // tokens_per_key
    for layer, rows in enumerate(indices.unbind(1)):
        if ascending:  # as unsigned numbers, so that -1 comes last
            rows.numpy().view(np.uint32).sort()
        try:
            check_rows(_FIELD, rows, layer, 0, lengths)
        except RecordingError as error:
            raise RecordingError(
                f"{error}. Check layers and k, and start SGLang with SGLANG_DSA_FUSE_TOPK=0, "
                "without which it returns cache slots"
            ) from None
    return Recording(indices, token_ids=_fed_tokens(token_ids, tokens)).packed()


def _decode(info: Any, layers: int, k: int) -> Tensor:
    if not isinstance(info, Mapping) or not isinstance(text := info.get(_FIELD), str | bytes):
        raise RecordingError(
            f"the response has no {_FIELD}; start SGLang with --enable-return-indexer-topk, "
            "and set return_indexer_topk in the request"
        )
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError as error:
        raise RecordingError(f"{_FIELD} is no base64: {error}") from None
    tokens, rest = divmod(len(data), 4 * layers * k)
    counts = [info.get(name) for name in ("prompt_tokens", "completion_tokens")]
    wanted = tokens if None in counts else sum(counts) - 1  # type: ignore[arg-type]
    if rest or tokens != wanted:
        many = "whole" if None in counts else wanted
        raise RecordingError(
            f"{_FIELD} has {len(data)} bytes, which is not {many} tokens of {layers} layers "
            f"and k={k}"
        )
    return torch.from_numpy(np.frombuffer(data, "<i4").astype(np.int32).reshape(tokens, layers, k))


def _fed_tokens(token_ids: Any, tokens: int) -> Tensor | None:
    if token_ids is None:
        return None
    given = np.array(token_ids) if isinstance(token_ids, list | tuple) else token_ids
    ids = check_tensor("token_ids", given, INDEX_DTYPES, ["tokens"], None)
    if len(ids) not in (tokens, tokens + 1):
        raise RecordingError(f"{_FIELD} is of {tokens + 1} tokens, but token_ids has {len(ids)}")
    return ids[:tokens]
