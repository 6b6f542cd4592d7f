"""Watches what `generate` does between forward passes: to the cache, and to samples that end."""

import functools
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.trainers.blocks import Blocks
from dsa_runtime.adapters.transformers.generation import GenerationRecorder
from dsa_runtime.recordings.errors import RecordingError

_MOVING_ROWS = ("reorder_cache", "batch_select_indices")
_WATCHERS = "_dsa_runtime_blocks"  # a cache's list; pipeline stages in one process share a cache


def watch_cache(cache: Any, blocks: Blocks, watched: list[Any]) -> bool:
    """Follow `crop` and refuse to move rows, until `release_caches(blocks, watched)`.

    Returns whether the cache is new: neither watched nor a deep copy of a watched cache.
    """
    if is_new := not hasattr(cache, _WATCHERS):
        setattr(cache, _WATCHERS, [])
        cache.crop = functools.partial(_crop, cache)
        for name in _MOVING_ROWS:
            setattr(cache, name, functools.partial(_move_rows, cache, name))
    if not any(cache is each for each in watched):
        getattr(cache, _WATCHERS).append(blocks)
        watched.append(cache)
    return is_new


def release_caches(blocks: Blocks, watched: list[Any]) -> None:
    while watched:
        cache = watched.pop()
        getattr(cache, _WATCHERS).remove(blocks)
        if not getattr(cache, _WATCHERS):
            for name in (_WATCHERS, "crop", *_MOVING_ROWS):
                delattr(cache, name)


def watch_endings(criteria: Any, recorder: GenerationRecorder) -> Any:
    """A copy of `generate`'s stopping criteria that tells `recorder` which samples have ended.

    `generate` calls the criteria after each forward pass, and pads the rows that have ended.
    """
    ends: dict[int, int] = {}

    def call(watched: Any, *args: Any, **kwargs: Any) -> Tensor:
        has_ended: Tensor = type(criteria).__call__(watched, *args, **kwargs)
        # A lone row is never padded. Assisted generation has one, and also asks about its drafts.
        if len(has_ended) == len(lengths := recorder.lengths()) > 1:
            for row in has_ended.nonzero()[:, 0].tolist():
                ends.setdefault(row, lengths[row])
            recorder.end_samples(ends.items())
        return has_ended

    return type("WatchedCriteria", (type(criteria),), {"__call__": call})(criteria)


def _move_rows(cache: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if any(blocks.thread.recording for blocks in getattr(cache, _WATCHERS)):
        raise RecordingError(
            f"the cache's {name} moves sequences between rows, as beam search does, so they "
            "cannot be recorded; use num_beams=1, and keep each sequence in its row"
        )
    return getattr(type(cache), name)(cache, *args, **kwargs)


def _crop(cache: Any, /, *args: Any, **kwargs: Any) -> None:
    before = int(cache.get_seq_length())
    type(cache).crop(cache, *args, **kwargs)
    for blocks in getattr(cache, _WATCHERS):
        if isinstance(recorder := blocks.thread.recorder, GenerationRecorder):
            recorder.take_back(before - int(cache.get_seq_length()))
