"""Files that users stored with a release open, whole, in every later one.

The files in stored/ were written by the code that introduced each format, and are never edited.
"""

import shutil
from pathlib import Path

import pytest
import torch

from dsa_runtime import Recording, RecordingError
from dsa_runtime.adapters.recording import wait_for_recording

STORED = Path(__file__).with_name("stored")
_SHORT = [[0, -1, -1, -1], [0, 1, -1, -1], [0, 1, 2, -1], [0, 1, 2, 3]]
# Version 2's rows are of every kind that the format has: whole windows, coded, and verbatim.
_FIRST = [[0, -1, -1, -1], [0, 1, -1, -1], [3, 9, 10, 30], [7, 0, 5, 2], [1, 70000, -1, -1]]
_THIRD = [[-1, -1, -1, -1], [0, 1, 2, 3], [0, 2, 3, 5], [4, -1, 4, -9], [2**24 - 1, -1, -1, -1]]
CONTENTS = {
    "version-1": (
        [[*_SHORT, [1, 2, 3, 4], [2, 3, 4, 5]], [*_SHORT, [0, 1, 2, 3], [0, 1, 2, 3]]],
        None,
        None,
    ),
    "version-2": (
        [_FIRST, _FIRST, _THIRD, _FIRST],
        [11, -1, 2**40, 0, 7],
        {"model_type": "glm_moe_dsa", "index_topk": 4, "é": [1.5]},
    ),
}


@pytest.fixture
def folder(tmp_path):
    """A copy, as the folder into which a released engine recorded."""
    return shutil.copytree(STORED, tmp_path / "recordings")


@pytest.mark.parametrize("name", CONTENTS)
def test_a_stored_recording_opens_whole_and_can_be_saved_again(name, folder):
    layers, token_ids, model = CONTENTS[name]
    sizes = {"tokens": len(layers[0]), "layers": len(layers), "k": 4}
    Recording.load(folder / f"{name}.safetensors").save(folder / "again.safetensors")
    for recording in (
        Recording.load(folder / f"{name}.safetensors", **sizes),
        wait_for_recording(folder, name, timeout=0),
        Recording.load(folder / "again.safetensors", **sizes),
    ):
        assert recording.indices.dtype == torch.int32
        assert recording.indices.transpose(0, 1).tolist() == layers
        ids = recording.token_ids
        assert (None if ids is None else ids.tolist(), recording.model) == (token_ids, model)


def test_a_stored_error_file_gives_its_reason(folder):
    with pytest.raises(RecordingError, match="aborted before its tokens were all in the cache"):
        wait_for_recording(folder, "aborted", timeout=0)
