"""Joining the parts of one sequence's recording, such as the turns of a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_runtime.recordings.contents import PackedIndices
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.file_format import UNKNOWN_TOKEN, StoredRecording


def join(parts: Sequence[StoredRecording]) -> StoredRecording:
    """Each part adds the rows of the tokens that no earlier part has."""
    first = parts[0]
    stop, model, new_rows = first.start, None, []
    for number, part in enumerate(parts):
        if part.contents.shape[1:] != first.contents.shape[1:]:
            sizes = ("{1} layers and k={2}".format(*each.contents.shape) for each in (part, first))
            raise RecordingError("part {} has {}, but part 0 has {}".format(number, *sizes))
        if part.start < first.start:
            raise RecordingError(
                f"part {number} starts at token {part.start}, before part 0, which starts at "
                f"{first.start}; give the parts in order"
            )
        if part.start > stop:
            raise RecordingError(
                f"there is a gap: part {number} starts at token {part.start}, but the parts before "
                f"it stop at {stop}; ask for each turn's recording from the last one's `stop` on"
            )
        if difference := model_difference(part.model, model):
            raise RecordingError(
                f"part {number} is of another model than those before it: {difference}"
            )
        if part.model is not None:
            model = (model or {}) | part.model
        new_rows.append((part.contents.packed(), slice(stop - part.start, None)))
        stop = max(stop, part.start + part.contents.shape[0])
    token_ids = _joined_token_ids(parts, stop)
    return StoredRecording(PackedIndices.join(new_rows), token_ids, model, first.start)


def model_difference(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> str:
    """Where two `Recording.model`s disagree, in words. A missing fact is no difference."""
    one, other = one or {}, other or {}
    names = (name for name in one if name in other and one[name] != other[name])
    return "; ".join(f"{name} is {one[name]!r} against {other[name]!r}" for name in names)


def _joined_token_ids(parts: Sequence[StoredRecording], stop: int) -> Tensor | None:
    if all(part.token_ids is None for part in parts):
        return None
    start = parts[0].start
    joined = np.full(stop - start, UNKNOWN_TOKEN, np.int64)
    for number, part in enumerate(parts):
        if part.token_ids is None:
            continue
        own = part.token_ids.numpy()
        earlier = joined[part.start - start :][: len(own)]
        np.copyto(earlier, own, where=earlier == UNKNOWN_TOKEN)
        if len(differing := np.flatnonzero((earlier != own) & (own != UNKNOWN_TOKEN))):
            at = differing[0]
            raise RecordingError(
                f"part {number} is of other tokens: token {part.start + at} is {own[at]}, but an "
                f"earlier part has {earlier[at]}; slice the earlier part to the tokens they share"
            )
    return torch.from_numpy(joined)
