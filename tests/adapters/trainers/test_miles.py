import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dsa_runtime.adapters import miles
from dsa_runtime.errors import DSAError
from tests.adapters.trainers.real_megatron import LAYERS, K, random_recording

needs_miles = pytest.mark.skipif(
    importlib.util.find_spec("miles_plugins") is None, reason="needs miles on PYTHONPATH"
)


@pytest.mark.parametrize("tokens", [13, 5, 1])
def test_the_array_has_a_row_for_all_but_the_last_token(tokens):
    recording = random_recording(12, 0, ids=torch.arange(12))
    size = recording.nbytes
    array = miles.replay_array(recording, list(range(tokens)))
    assert recording.nbytes == size
    assert array.dtype == np.int32
    assert np.array_equal(array, recording.indices[: tokens - 1])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [(list(range(14)), "has 12 tokens, but its sequence has 14"), ([0, 5, 2], "token 1 was 1")],
)
def test_another_sample_is_refused(tokens, message):
    with pytest.raises(DSAError, match=message):
        miles.replay_array(random_recording(12, 0, ids=torch.arange(12)), tokens)


@needs_miles
def test_both_of_its_backends_become_ours(monkeypatch):
    from miles_plugins.models import dsa_topk
    from miles_plugins.models.dsa_topk import get_dsa_topk_fn

    logits = torch.randn(2, 20, 20, generator=torch.Generator().manual_seed(0))
    logits.masked_fill_(torch.ones(20, 20, dtype=torch.bool).triu(1), -torch.inf)
    theirs = get_dsa_topk_fn("torch")(logits, 6)
    for name in ("torch_dsa_topk", "flashinfer_dsa_topk"):
        monkeypatch.setattr(dsa_topk, name, getattr(dsa_topk, name))
    miles.install(SimpleNamespace())
    for backend in ("torch", "flashinfer"):
        select = get_dsa_topk_fn(backend)
        assert torch.equal(select(logits, 6).sort().values, theirs.sort().values)
        assert select(torch.zeros(1, 50), 3).tolist() == [[0, 1, 2]]


@needs_miles
def test_its_replay_packs_our_arrays(monkeypatch):
    from miles.backends.training_utils import parallel, replay_data

    one = SimpleNamespace(rank=0, size=1)
    monkeypatch.setattr(parallel, "_parallel_state", SimpleNamespace(tp=one, cp=one))
    recordings, tokens = [random_recording(9, 0), random_recording(5, 1)], [[1] * 10, [2] * 6]
    arrays = map(miles.replay_array, recordings, tokens)
    batch = {"key": list(map(torch.from_numpy, arrays)), "tokens": list(map(torch.tensor, tokens))}
    found = []
    replay_data.fill_replay_data(
        args=SimpleNamespace(qkv_format="thd", allgather_cp=False, data_pad_size_multiplier=1),
        data_iterator=[SimpleNamespace(reset=lambda: None, get_next=lambda keys: batch)],
        register_replay_list_func=lambda _, rows, models: found.append(rows),
        **{"models": [], "num_microbatches": [1], "replay_list": []},
        **{"rollout_data": {"key": None}, "data_key": "key", "indices_are_token_positions": True},
    )
    first, second = (each.indices for each in recordings)
    last = torch.full((1, LAYERS, K), -1)
    assert torch.equal(
        found[0], torch.cat([first, last, second.where(second < 0, second + 10), last]).int()
    )
