import argparse
import asyncio
import base64
import importlib.util
import itertools
import json
import pickle
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from dsa_runtime.adapters import miles
from dsa_runtime.adapters.finding import find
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


@pytest.fixture
def rollout_side(monkeypatch):
    """miles's own modules. Its chat templates need its fork of SGLang, and are not used here."""
    pytest.importorskip("ray")
    monkeypatch.setitem(sys.modules, "miles.utils.chat_template_utils", mock.MagicMock())
    return importlib.import_module("miles.rollout.generate_hub.single_turn")


def rolled_out(single_turn, monkeypatch, recording, turns, init_path="install_replay"):
    """A sample after miles's rollout, from a server that answers with these tokens and reasons."""
    from miles.rollout.base_types import GenerateFnInput
    from miles.rollout.inference_rollout.compatibility import load_generate_function
    from miles.utils.types import Sample

    ids, starts, answers = recording.token_ids.tolist(), [], iter(turns)

    async def post(url, payload, headers):
        assert not payload["return_indexer_topk"]
        starts.append(payload["sampling_params"]["custom_params"]["dsa_recording_start"])
        stop, reason, has_recording = next(answers)
        data = base64.b64encode(recording[starts[-1] : stop - 1].to_bytes()).decode()
        meta = {"dsa_recording": data} if has_recording else {"dsa_recording_error": "too late"}
        meta["output_token_logprobs"] = [(0.0, id) for id in ids[len(payload["input_ids"]) : stop]]
        return {"text": "x", "meta_info": meta | {"finish_reason": {"type": reason}}}

    monkeypatch.setattr(single_turn, "post", post)
    args = argparse.Namespace(
        **dict.fromkeys(["sglang_router_ip", "sglang_router_port", "sglang_router_policy"]),
        **dict.fromkeys(["rollout_max_context_len", "sglang_speculative_algorithm"]),
        **dict.fromkeys(["use_rollout_routing_replay", "use_rollout_indexer_replay"], False),
        rollout_max_response_len=100,
        custom_megatron_init_path=init_path,
    )
    tokenizer = SimpleNamespace(encode=lambda *_, **__: ids[:3])
    state, sample = (
        SimpleNamespace(args=args, tokenizer=tokenizer, processor=None),
        Sample(prompt=""),
    )
    generate = load_generate_function("dsa_runtime.adapters.miles.generate")
    for _ in turns:
        asyncio.run(generate(GenerateFnInput(state, sample, {"max_new_tokens": 100}, False)))
        sample.validate()
    return sample, starts


@needs_miles
def test_a_partial_rollout_asks_only_for_its_new_rows(rollout_side, monkeypatch):
    recording = random_recording(20, 0, ids=torch.arange(20))
    turns = [(6, "abort", True), (9, "abort", False), (15, "stop", True)]
    sample, starts = rolled_out(rollout_side, monkeypatch, recording, turns)
    assert starts == [0, 5, 5]
    assert torch.equal(miles.load_recording(sample).indices, recording.indices[:14])
    with pytest.raises(DSAError, match="no recording: too late"):
        rolled_out(rollout_side, monkeypatch, recording, [(6, "stop", False)])
    with pytest.raises(DSAError, match="trainer would not replay"):
        rolled_out(rollout_side, monkeypatch, recording, turns, init_path=None)


@pytest.mark.parametrize("tokens", [2, 13, 5000])
def test_a_sample_holds_the_compressed_bytes_until_it_is_cut(tokens):
    sample, recording = SimpleNamespace(tokens=[1] * tokens), random_recording(12, 0)
    miles.store_recording(sample, recording)
    assert len(sample.rollout_indexer_topk) == tokens - 1
    assert sample.rollout_indexer_topk.nbytes < len(recording.to_bytes()) + 4 * tokens + 8
    assert miles.load_recording(sample).compare(recording) is None
    sample.rollout_indexer_topk = sample.rollout_indexer_topk[: tokens // 100]
    with pytest.raises(DSAError, match="call store_recording after the last change"):
        miles.load_recording(sample)


SAMPLES = [torch.arange(n) for n in (10, 6, 9)]
REPLAYING = (1, 3)


@pytest.fixture
def trainer(rollout_side, monkeypatch, tmp_path):
    """miles's actor and layers need GPUs, so stand-ins hold the functions that they call."""
    from miles.backends.training_utils import data, log_utils, parallel, replay_data
    from miles.utils import replay_base
    from miles_plugins.models import dsa_topk

    name = "miles.backends.megatron_utils.actor"
    source = Path(replay_data.__file__).parents[1].joinpath("megatron_utils/actor.py").read_text()
    assert "replay_data import fill_replay_data" in source
    actor = ModuleType(name)
    actor.fill_replay_data = replay_data.fill_replay_data
    assert "  log_perf_data(rollout_id, self.args, extra_metrics=" in source
    actor.log_perf_data = log_utils.log_perf_data
    monkeypatch.setitem(sys.modules, name, actor)
    ops, kernels = "miles_plugins.models.glm5.ops", mock.MagicMock()
    for direction in ("fwd", "bwd"):
        monkeypatch.setitem(sys.modules, f"{ops}.tilelang_indexer_{direction}", kernels)
    scoring = mock.Mock(side_effect=lambda q, k, *_, **__: torch.zeros(len(q), len(k)))
    monkeypatch.setattr(find(f"{ops}.indexer"), "indexer_fwd_interface", scoring)
    layers = SimpleNamespace(lighting_indexer=find(f"{ops}.indexer:lighting_indexer"))
    monkeypatch.setitem(sys.modules, "miles_plugins.models.glm5.glm5", layers)
    source = Path(dsa_topk.__file__).with_name("glm5").joinpath("glm5.py").read_text()
    assert source.count("= fused_select_topk(") == source.count("_, topk_indices = fused_sel") == 2
    manager = replay_base.indexer_replay_manager
    for attribute, value in {"enabled": True, "stage": "replay_forward", "replays": []}.items():
        monkeypatch.setattr(manager, attribute, value)
    for backend in ("torch_dsa_topk", "flashinfer_dsa_topk"):
        monkeypatch.setattr(dsa_topk, backend, getattr(dsa_topk, backend))
    one, two = SimpleNamespace(rank=0, size=1), SimpleNamespace(rank=0, size=2)
    state = SimpleNamespace(tp=two, cp=one, effective_dp_cp=one, is_pp_last_stage=True)
    monkeypatch.setattr(parallel, "_parallel_state", state)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(
        replay_base.Replay, "record", lambda own, rows: own.top_indices_list.append(rows)
    )
    # Its aliases would replace transformers' own models for the other tests.
    monkeypatch.setattr("miles.utils.hf_config.register_hf_config_aliases", lambda: None)
    config = {"model_type": "glm_moe_dsa", "num_hidden_layers": LAYERS, "index_topk": K}
    (tmp_path / "config.json").write_text(json.dumps(config))
    args = SimpleNamespace(qkv_format="thd", context_parallel_size=1, hf_checkpoint=str(tmp_path))
    args.allgather_cp, args.data_pad_size_multiplier = False, 4

    def fill(arrays, replaying=REPLAYING):
        """Start a rollout of two micro-batches."""
        manager.replays.clear()
        queues, layer = [manager.create_replay(each) for each in replaying], torch.nn.Module()
        layer.self_attention = torch.nn.Module()
        rollout = {"rollout_indexer_topk": list(map(torch.from_numpy, arrays)), "tokens": SAMPLES}
        iterator = data.DataIterator(rollout, micro_batch_indices=[[2, 0], [1]])
        actor.fill_replay_data(
            **{"args": args, "data_iterator": [iterator], "num_microbatches": [2]},
            models=[layer],
            **{"rollout_data": rollout, "data_key": manager.data_key, "replay_list": queues},
            register_replay_list_func=replay_data.register_replay_list_sequential,
            **{"if_sp_region": False, "indices_are_token_positions": True},
        )

    def run(stage="replay_forward"):
        """What miles's layers get from its indexer in one pass over the rollout."""
        found, manager.stage = [], stage
        for rows, queue in itertools.product((24, 8), manager.replays):
            manager.set_current(queue)
            inputs = [torch.zeros(rows, 1)] * 5
            found.append(layers.lighting_indexer(*inputs, K, topk_backend="torch")[1])
        manager.clear_all_forward()
        return found

    return SimpleNamespace(args=args, actor=actor, scoring=scoring, fill=fill, run=run)


def stored(recordings):
    samples = [SimpleNamespace(tokens=ids) for ids in SAMPLES]
    for sample, recording in zip(samples, recordings, strict=True):
        miles.store_recording(sample, recording)
    return [sample.rollout_indexer_topk for sample in samples]


def rollout():
    return [random_recording(n, n, ids=torch.arange(n)) for n in (9, 5, 12)]


@needs_miles
def test_its_replay_gets_from_compressed_recordings_what_it_gets_from_arrays(trainer):
    recordings, args = rollout(), trainer.args
    trainer.fill(map(miles.replay_array, recordings, SAMPLES))
    expected = trainer.run()
    miles.install_replay(args)
    assert args.use_indexer_replay and args.use_rollout_indexer_replay  # noqa: PT018
    trainer.fill(stored(recordings))
    for stage in ("replay_forward", "replay_forward", "replay_backward"):
        torch.testing.assert_close(trainer.run(stage), expected)
    assert trainer.scoring.call_count == 4, "only miles's own replay scores"
    assert trainer.run("fallthrough")[0][-1].tolist() == list(range(K))  # as the reference model
    with pytest.raises(DSAError, match="nothing would be replayed"):
        trainer.fill(stored(recordings), replaying=())
    with pytest.raises(DSAError, match="has 5 tokens, but its sequence has 9"):
        trainer.fill(stored([recordings[1]] * 3))
    recordings[0].model = {"heads": 3}
    with pytest.raises(DSAError, match="another model"):
        trainer.fill(stored(recordings))


@needs_miles
@pytest.mark.parametrize("overlap", [False, True])
def test_its_log_counts_each_row_of_a_rollout_once(trainer, overlap, monkeypatch):
    def gather(gathered, report, group):
        """A second data-parallel rank has replayed the same."""
        gathered[:] = report, pickle.loads(pickle.dumps(report))

    def causal_ties(queries, *_, **__):
        """The model's own selection is then the first K tokens of the row's sample."""
        sizes = {24: (9, 10, 5), 8: (6, 2)}[len(queries)]
        return torch.block_diag(*(torch.ones(n, n).tril() for n in sizes)).log()

    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr("miles.utils.distributed_utils.GLOO_GROUP", SimpleNamespace(size=lambda: 2))
    monkeypatch.setattr("miles.utils.tracking_utils.tracking.log", log := mock.Mock())
    trainer.args.wandb_always_use_train_step, trainer.scoring.side_effect = False, causal_ties
    recordings = rollout()
    trainer.fill(map(miles.replay_array, recordings, SAMPLES))
    attended = trainer.run()
    rows = torch.cat([each.indices[:n] for each, n in zip(recordings, (9, 5, 8), strict=True)])
    expected = {"perf/theirs": 1, "rollout/dsa_replayed_rows": 2 * len(rows) * len(REPLAYING)}
    if overlap:
        names = {"": list(REPLAYING), **{f"_layer_{layer}": layer for layer in REPLAYING}}
        for name, layers in names.items():
            positions = rows[:, layers][rows[:, layers] >= 0]
            expected[f"rollout/dsa_overlap{name}"] = float((positions < K).double().mean())
        assert expected["rollout/dsa_overlap"] < 0.9
    (miles.install_replay_with_overlap if overlap else miles.install_replay)(trainer.args)
    for step in range(2):
        trainer.scoring.reset_mock()
        trainer.fill(stored(recordings))
        trainer.run("fallthrough")  # the reference model
        for stage in ("replay_forward", "replay_forward", "replay_backward"):
            torch.testing.assert_close(trainer.run(stage), attended)
        assert trainer.scoring.call_count == 4 + 4 * overlap
        trainer.actor.log_perf_data(step, trainer.args, extra_metrics={"perf/theirs": 1})
        assert log.call_args.args[1] == pytest.approx(expected | {"rollout/step": step})
