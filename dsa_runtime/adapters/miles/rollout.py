"""Takes a recording from SGLang's response, and keeps it on a miles `Sample`, still compressed.

Only the sample's `rollout_indexer_topk` reaches miles's trainer, and miles requires an int32 array
with a row for each token but the last. We store the recording's bytes in an array of that length.
"""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.recording.responses import START_FIELD, read_recording
from dsa_runtime.errors import ConfigError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording

_SIZE_BYTES = 8  # the array starts with the number of the recording's bytes


async def generate(input: Any) -> Any:
    """miles's single-turn rollout, with recording. Pass this as `--custom-generate-function-path`.

    A sample that resumes after a partial rollout asks only for its new rows.
    """
    theirs = find("miles.rollout.generate_hub.single_turn:generate")
    if input.evaluation:
        return await theirs(input)
    settings = vars(input.args)
    if not (settings.get("custom_megatron_init_path", True) or settings.get("debug_rollout_only")):
        raise ConfigError(
            "the trainer would not replay these recordings; pass --custom-megatron-init-path "
            "dsa_runtime.adapters.miles.install_replay, or call that from your own function"
        )
    sample, meta_infos = input.sample, []
    earlier = load_recording(sample)
    asked = {START_FIELD: 0 if earlier is None else earlier.stop}
    custom = (input.sampling_params.get("custom_params") or {}) | asked
    sampling_params = {**input.sampling_params, "custom_params": custom}
    update = sample.update_from_meta_info

    def note_response(args: Any, meta_info: dict[str, Any]) -> None:
        meta_infos.append(meta_info)
        update(args, meta_info)

    sample.update_from_meta_info = note_response  # miles returns the sample, not the response
    try:
        output = await theirs(dataclasses.replace(input, sampling_params=sampling_params))
    finally:
        del sample.update_from_meta_info
    parts = [] if earlier is None else [earlier]
    try:
        parts += map(read_recording, meta_infos)
    except RecordingError:
        # An aborted request may have no recording. Its rows are asked for again when it resumes.
        if sample.status is not sample.Status.ABORTED:
            raise
    if parts:
        store_recording(sample, Recording.join(parts))
    return output


def store_recording(sample: Any, recording: Recording) -> None:
    """Put `recording` on a sample, for `install_replay`. Call this once its tokens are final."""
    data, rows = recording.to_bytes(), len(sample.tokens) - 1
    if rows < 1:
        raise RecordingError(f"a sample needs 2 tokens to hold a recording, but has {rows + 1}")
    stored = len(data).to_bytes(_SIZE_BYTES, "little") + data
    array = np.zeros((rows, 1, -(-len(stored) // (4 * rows))), np.int32)
    array.reshape(-1).view(np.uint8)[: len(stored)] = np.frombuffer(stored, np.uint8)
    sample.rollout_indexer_topk = array


def load_recording(sample: Any) -> Recording | None:
    """The recording that `store_recording` put on a sample, or None if it has none."""
    array = sample.rollout_indexer_topk
    return None if array is None else from_array(array)


def from_array(array: ArrayLike) -> Recording:
    stored = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    size = int.from_bytes(stored[:_SIZE_BYTES].tobytes(), "little")
    if not 0 < size <= len(stored) - _SIZE_BYTES:
        raise RecordingError(
            "the sample's rollout_indexer_topk holds no whole recording; "
            "call store_recording after the last change to the sample's tokens"
        )
    return Recording.from_bytes(stored[_SIZE_BYTES:][:size].data)
