"""Models other than V3.2's kind in an `EngineRecorder`: pooled keys, and two attentions a layer."""

import pytest
import torch

from dsa_runtime import Recording, RecordingError
from dsa_runtime.adapters.transformers import attach
from tests.adapters.engines.installed import let_torchvision_import
from tests.adapters.recording.test_recorder import Engine
from tests.adapters.small_models import SOURCES, small_model
from tests.models.configs import config_of
from tests.recordings.rows import causal


def run(engine, rows, token_ids, layers, cuts):
    """Steps that end at `cuts`, in which each of `layers` selects its `rows`."""
    tokens = torch.arange(len(rows))
    for step in tokens.tensor_split(cuts):
        engine.recorder.begin_step(100 - step, token_ids[step], step)
        for layer in layers:
            engine.recorder.observe(layer, rows[step, layer])
        engine.recorder.end_step()


def response(engine, token_ids, start):
    request, ticket = engine.admit("any", start, len(token_ids))
    engine.recorder.finish(
        request, token_ids[start:].tolist(), 100 - torch.arange(start, len(token_ids))
    )
    data, reason = ticket.redeem()
    if data is None:
        raise RecordingError(reason)
    return Recording.from_bytes(data)


@pytest.mark.parametrize("kind", ["deepseek_v4", "glm5_next"])
def test_pooled_keys_are_recorded_in_turns_and_replay_in_transformers(kind):
    let_torchvision_import()
    model, ids = small_model(kind), torch.arange(2, 63)
    selecting = [layer for layer, source in enumerate(SOURCES[kind]) if source == layer]
    with attach(model) as ours, torch.no_grad():
        with ours.record() as recorded:
            expected = model(ids[None]).logits
        engine, rows = Engine(None, "cpu", model_config=model.config), recorded[0].indices
        run(engine, rows[:60], ids, selecting, [2, 30, 31, 32, 33, 34])
        joined = Recording.join([response(engine, ids[:33], 0), response(engine, ids[:60], 33)])
        assert torch.equal(joined.indices, rows[:60])
        assert joined.model["tokens_per_key"] == 4
        for name, weight in model.named_parameters():  # the model would now select otherwise
            if "indexer" in name:
                weight.normal_()
        assert not torch.equal(model(ids[None]).logits[:, :60], expected[:, :60])
        with ours.replay([joined]):
            assert torch.equal(model(ids[None]).logits[:, :60], expected[:, :60])
    run(engine, causal(0, 60, 3)[:, None].expand(-1, 4, -1), ids, selecting, [])
    with pytest.raises(RecordingError, match=r"token 0 in layer \d is not k ascending positions"):
        response(engine, ids[:60], 0)  # token positions are no pooled keys
    engine.recorder.close()


def test_both_attentions_of_a_longcat_layer_are_recorded_and_an_unknown_one_is_not_dropped():
    config = config_of("longcat_flash", num_hidden_layers=2)  # as SGLang's config class has it
    del config["num_layers"]
    engine, ids = Engine(None, "cpu", model_config=config), torch.arange(40)
    rows = torch.stack([causal(seed, 40, 8) for seed in range(5)], 1)
    run(engine, rows, ids, range(4), [30])
    assert torch.equal(response(engine, ids, 0).indices, rows[:, :4])
    run(engine, rows, ids, range(5), [])
    assert "after layer 4 selected" in engine.admit("any", 0)[1].redeem().error
    engine.recorder.close()
