"""Watches what `generate` does between forward passes: to the cache, and to samples that end."""

import functools
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.trainers.blocks import Blocks
from dsa_runtime.adapters.transformers.generation import GenerationRecorder
from dsa_runtime.recordings.errors import RecordingError


def watch_cache(cache: Any, blocks: Blocks, watched: list[Any]) -> None:
    """Follow `crop` and refuse `reorder_cache`, until `release_caches(watched)`."""
    if not any(cache is each for each in watched):
        cache.reorder_cache = functools.partial(_reorder, blocks, cache)
        cache.crop = functools.partial(_crop, blocks, cache)
        watched.append(cache)


def release_caches(watched: list[Any]) -> None:
    while watched:
        cache = watched.pop()
        del cache.reorder_cache, cache.crop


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


def _reorder(blocks: Blocks, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    if blocks.thread.recording:
        raise RecordingError(
            "beam search moves sequences between rows, so it cannot be recorded; use num_beams=1"
        )
    return type(cache).reorder_cache(cache, *args, **kwargs)


def _crop(blocks: Blocks, cache: Any, /, *args: Any, **kwargs: Any) -> None:
    before = int(cache.get_seq_length())
    type(cache).crop(cache, *args, **kwargs)
    if isinstance(recorder := blocks.thread.recorder, GenerationRecorder):
        recorder.take_back(before - int(cache.get_seq_length()))
