"""`RecordingBuilder` gives the same recording however its rows arrive."""

import random

import pytest
import torch

from dsa_runtime import RecordingError
from dsa_runtime.recordings.builder import RecordingBuilder
from dsa_runtime.recordings.packed_layer import PackedLayer
from dsa_runtime.recordings.recorded_model import RecordedModel
from tests.selection_checks import seeded

MODEL = RecordedModel(4, [0, 0, None, 3, 4], {"heads": 2})


@pytest.mark.parametrize("seed", range(5))
def test_rows_may_come_in_any_parts_and_be_taken_back(seed, device):
    choices, builder, held = random.Random(seed), RecordingBuilder(MODEL), 0
    rows = torch.randint(-1, 500, (2000, 4, 4), generator=seeded(seed), dtype=torch.int32)
    rows[::2] = rows[::2].sort().values
    for _ in range(12):
        count, taken_back = choices.choice([1, 3, 70, 130]), choices.choice([0, 0, 2, 100])
        for layer in (0, 3):
            part = rows[held : held + count, layer].to(device)
            builder.append(layer, PackedLayer.pack(part) if choices.random() < 0.3 else part)
        builder.truncate(held := max(held + count - taken_back, 0))
    recording = builder.finish(torch.arange(held))
    nothing = torch.full((held, 4), -1)
    expected = [rows[:held, 0], rows[:held, 0], nothing, rows[:held, 3], nothing]
    assert torch.equal(recording.indices, torch.stack(expected, 1))
    assert recording.token_ids.tolist() == list(range(held))
    assert recording.model == {"heads": 2}


def test_layers_of_different_lengths_are_refused():
    builder = RecordingBuilder(MODEL)
    builder.append(0, torch.zeros(3, 4, dtype=torch.int32))
    builder.append(3, torch.zeros(2, 4, dtype=torch.int32))
    with pytest.raises(RecordingError, match="layer 3 has recorded 2 tokens but another"):
        builder.finish()
