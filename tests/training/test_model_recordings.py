"""What a transformers model records is packed, and its file says which model and tokens it was."""

import pytest
import torch

from dsa_runtime import Recording
from dsa_runtime.adapters.transformers import attach
from tests.adapters.test_transformers import SIZES, build, prompts

pytestmark = pytest.mark.xdist_group("transformers")


@torch.no_grad()
def test_a_models_recording_is_packed_and_describes_the_model(tmp_path):
    model, ids = build(), prompts()[0]
    with attach(model) as ours, ours.record() as recordings:
        model(ids[None])
    recordings[0].save(tmp_path / "r")
    loaded = Recording.load(tmp_path / "r")
    assert recordings[0].nbytes < loaded.indices.nbytes
    assert torch.equal(loaded.token_ids, ids)
    assert loaded.model == {
        "heads": SIZES["index_n_heads"],
        "head_size": SIZES["index_head_dim"],
        "tokens_per_key": 1,
        "keep_first": 0,
        "keep_last": 0,
        "expansion": "none",
    }
