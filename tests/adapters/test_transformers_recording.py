"""What a record block keeps, and which recordings a model refuses to replay."""

import copy

import pytest
import torch
from torch.nn.functional import pad as pad_right

from dsa_runtime import Recording, RecordingError
from dsa_runtime.adapters.transformers import attach
from dsa_runtime.adapters.transformers.layout import MaskedLayout
from tests.adapters.small_models import small_model
from tests.adapters.test_transformers import (
    LAYERS,
    K,
    build,
    cache_of,
    padded,
    prompts,
    scramble_indexers,
)

pytestmark = pytest.mark.xdist_group("transformers")

GREEDY = {"do_sample": False, "suppress_tokens": [0], "pad_token_id": 0}


def recorded(ours, run):
    with ours.record() as recordings, torch.no_grad():
        run()
    return recordings


def assert_same(recordings, expected):
    for recording, wanted in zip(recordings, expected, strict=True):
        assert torch.equal(recording.indices, wanted.indices)


@pytest.mark.parametrize("changed", [0, 9, 17])
def test_a_recording_of_other_tokens_is_refused(changed, tmp_path, device):
    model, ids = build().to(device), prompts(device)[0][None]
    other = ids.clone()
    other[0, changed] = 1
    with attach(model) as ours:
        recordings = recorded(ours, lambda: model(ids))
        message = f"sequence 0: .* token {changed} was {ids[0, changed]} and is now 1"
        with pytest.raises(RecordingError, match=message), ours.replay(recordings):
            model(other)
        for parameter in model.parameters():
            parameter.data.neg_()
        recordings[0].save(tmp_path / "r")
        with ours.replay(recordings):
            model(ids)
            model(inputs_embeds=model.get_input_embeddings()(other))
        loaded = Recording.load(tmp_path / "r")
        with pytest.raises(RecordingError, match=message), ours.replay([loaded]):
            model(other)
        with ours.replay([Recording(loaded.indices)]):
            model(other)


@torch.no_grad()
def test_tokens_are_checked_by_sequence_and_after_a_cache():
    model, ids = build(), prompts()[0]
    batch = torch.stack([ids, torch.cat([ids[:10], ids[10:].flip(0)])])
    with attach(model) as ours, ours.replay(recorded(ours, lambda: model(batch))[::-1]):
        cache = cache_of(model(batch[:, :10]))
        with pytest.raises(RecordingError, match="token 10 was"):
            model(batch[:, 10:11], **cache)


@pytest.mark.parametrize(
    ("token", "row", "message"),
    [
        (12, [0, 1, 2, 2, 5, 7, 8, 9], "holds position 2 more than once"),
        (12, [9, 1, 2, 3, 5, 7, 8, 9], "holds position 9 more than once"),
        (12, [0, 1, 2, 3, 5, 7, 8, 13], "has 8 positions up to 13"),
        (2, [0, -1, 1, 2, -1, -1, -1, -1], "has a position after a -1"),
        (2, [0, 1, 2, -1, -1, -1, -1, -9], "holds -9"),
    ],
)
def test_an_impossible_row_is_refused_and_an_unordered_one_is_not(token, row, message):
    model, ids = build(), prompts()[0][None]
    with attach(model) as ours:
        expected, (recording,) = model(ids).logits, recorded(ours, lambda: model(ids))
        recording.indices[K:] = recording.indices[K:].flip(2)
        with ours.replay([recording]):
            assert torch.equal(model(ids).logits, expected)
            recording.indices[token, 1] = torch.tensor(row)
            with pytest.raises(RecordingError, match=f"token {token} of layer 1 {message}"):
                model(ids)


def end_first_row_at(length):
    transformers = pytest.importorskip("transformers")

    def has_ended(ids, scores, **_):
        return torch.tensor([ids.shape[1] >= length, False], device=ids.device)

    return transformers.StoppingCriteriaList([has_ended])


@pytest.mark.parametrize("filler", [1, 4])
@pytest.mark.parametrize("second_turn", ["afresh", "uncached", "same cache"])
def test_a_conversation_records_what_one_pass_selects(second_turn, filler, device):
    model, (first, reply, second) = build().to(device), prompts(device)
    batch, options = padded([first, second], "left"), GREEDY | {"eos_token_id": 1}
    options |= {"use_cache": second_turn != "uncached", "suppress_tokens": [0, 1]}
    with attach(model) as ours:
        with ours.record() as recordings:
            turn = model.generate(
                **batch,
                **options,
                max_new_tokens=3 + filler,
                stopping_criteria=end_first_row_at(len(first) + 2),
                return_dict_in_generate=True,
            )
            ids = torch.cat([turn.sequences, reply[:2].expand(2, -1)], 1)
            assert ids[0].eq(0).sum() == filler + 1
            if second_turn == "same cache":
                batch = {"input_ids": ids, "attention_mask": ids.ne(0).long(), **cache_of(turn)}
            else:
                batch = padded([row[row != 0] for row in ids], "left")
            ids = model.generate(**batch, **options, max_new_tokens=2)
        whole = padded([row[row != 0][:-1] for row in ids], "right")
        assert_same(recordings, recorded(ours, lambda: model(**whole)))
        with ours.replay(recordings):
            model(**whole)


def test_a_second_batch_that_starts_alike_is_no_conversation():
    model, ids = build(), prompts()[0].repeat(2, 1)
    other = ids.clone()
    other[0, -1] = 1
    with attach(model) as ours, ours.record():
        model(ids)
        with pytest.raises(RecordingError, match=r"row 0 now holds another .* from token 18"):
            model(other)


@torch.no_grad()
def test_rejected_drafts_at_the_end_are_not_recorded():
    model, ids = build(), prompts()[0][None]
    with attach(model) as ours:
        with ours.record() as recordings:
            (cache,) = cache_of(model(torch.cat([ids[:, :-1], ids[:, :3]], 1))).values()
            cache.crop(-3)
        assert_same(recordings, recorded(ours, lambda: model(ids[:, :-1])))
        with ours.replay(recordings):
            model(ids)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
def test_pipeline_stages_record_and_replay_their_own_layers(kind):
    model, ids, stages, calls = build(kind), prompts()[0][None], [], []
    layers = model.model.layers
    for layer in layers:
        layer.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
    with attach(model) as ours:
        (whole,) = recorded(ours, lambda: model(ids, use_cache=False))
    calls = calls[:LAYERS]

    def run(part):
        return [layer(*args, **kwargs) for layer, args, kwargs, _ in calls[part]]

    parts = slice(0, 1), slice(1, LAYERS)  # GLM's second stage starts with a layer that reuses
    for part in parts:
        with attach(layers[part]) as ours:
            stages += recorded(ours, lambda part=part: run(part))
    assert torch.equal(torch.maximum(*(stage.indices for stage in stages)), whole.indices)
    scramble_indexers(model, 1)
    for part, stage in zip(parts, stages, strict=True):
        with attach(layers[part]) as ours, ours.replay([stage]):
            torch.testing.assert_close(run(part), [result for *_, result in calls[part]])
    with attach(model) as ours, ours.replay(stages[:1]):  # noqa: SIM117
        with pytest.raises(RecordingError, match=r"token 0 of layer . has nothing"):
            model(ids)


def test_layers_that_are_left_on_the_meta_device_and_never_run_do_no_harm():
    model, ids = build(), prompts()[0][None]
    absent = model.model.layers[0].to("meta")
    absent.forward = lambda hidden, **_: hidden
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids, use_cache=False))
        assert recording.indices[-1].ge(0).all(1).tolist() == [False, True, True]
        with pytest.raises(RecordingError, match="other tokens"), ours.replay([recording]):
            model(ids.flip(1), use_cache=False)


@pytest.mark.parametrize("queries", [7, 3])
def test_an_early_releases_dense_mask_gives_each_token_its_position(queries):
    real = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 1, 0]]).bool()
    mask = (torch.ones(7, 7).tril().bool() & real[:, None])[:, -queries:]
    rows, found = MaskedLayout(torch.zeros(mask.shape), mask), [[], []]
    for run in rows.runs(None):
        found[run.sequence] += range(run.first, run.stop)
    assert found == ([[0, 1, 2, 3, 4]] * 2 if queries == 7 else [[2, 3, 4], [4]])
    columns = torch.tensor([[2, 5, 6]]).expand(2 * queries, -1)
    positions = rows.to_positions(columns)
    assert positions[[queries - 1, -2]].tolist() == [[0, 3, 4], [2, 4, -1]]
    assert torch.equal(rows.to_indices(positions), columns.masked_fill(positions < 0, -1))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("pad", [0, 1, 77], ids=["config's", "eos", "call's"])
def test_a_sample_that_ends_early_has_rows_for_its_own_tokens_only(pad, use_cache, device):
    model, (first, _, second) = build().to(device), prompts(device)
    options = {"do_sample": False, "suppress_tokens": [0, 1, 77], "use_cache": use_cache}
    options |= {"eos_token_id": 1, "pad_token_id": pad, "max_new_tokens": 6}
    options |= padded([first, second], "left")
    options["stopping_criteria"] = end_first_row_at(len(first) + 2)
    with attach(model) as ours:
        with ours.record() as recordings:
            ids = model.generate(**options)
        assert [each.shape[0] for each in recordings] == [len(first) + 1, len(second) + 5]
        assert torch.equal(recordings[0].token_ids, ids[0, : len(first) + 1].cpu())
        scramble_indexers(model, 1)
        with ours.replay(recordings):
            assert torch.equal(model.generate(**options), ids)
            # The pads after the first sample are not masked.
            model(ids, attention_mask=pad_right(options["attention_mask"], (0, 6), value=1))


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_later_turn_keeps_the_rows_that_produced_a_token(use_cache):
    model, (first, reply, second) = build(), prompts()
    options = GREEDY | {"eos_token_id": 1, "suppress_tokens": [0, 1], "use_cache": use_cache}
    ending = {"stopping_criteria": end_first_row_at(len(first) + 2), "max_new_tokens": 5}

    def first_turn():
        return model.generate(**padded([first, second], "left"), **options, **ending)

    def second_turn():
        batch = padded([torch.cat([row[row != 0], reply]) for row in ids], "left")
        return model.generate(**batch, **options, max_new_tokens=3)

    with attach(model) as ours:
        earlier = recorded(ours, first_turn)
        with ours.record() as recordings:
            ids = first_turn()
            scramble_indexers(model, 1)
            second_turn()
        later = recorded(ours, second_turn)
    for recording, one, two in zip(recordings, earlier, later, strict=True):
        expected = torch.cat([one.indices, two.indices[len(one.indices) :]])
        assert torch.equal(recording.indices, expected)
    assert earlier[0].compare(later[0]).token < len(first), "the update has to matter"


@pytest.mark.parametrize("reuse", ["copy", "crop"])
@pytest.mark.parametrize("do_sample", [True, False])
@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_samples_from_one_prompts_cache_are_refused(reuse, do_sample, batch):
    model, ids = build(), prompts()[0].repeat(batch, 1)
    options = {"max_new_tokens": 4, "do_sample": do_sample, "attention_mask": torch.ones_like(ids)}

    def sample():
        own = copy.deepcopy(cache) if reuse == "copy" else cache
        generated = model.generate(ids, **own, **options)
        next(iter(own.values())).crop(-4)
        return generated

    with attach(model) as ours, ours.record() as recordings:
        cache = cache_of(model(ids[:, :-1]))
        first = sample()
        with pytest.raises(RecordingError, match="several samples share a prompt's cache"):
            sample()
    assert torch.equal(recordings[0].token_ids, first[0, :-1])


@pytest.mark.parametrize("second_turn", ["afresh", "same cache"])
@torch.no_grad()
def test_a_hand_written_loop_may_pad_a_row_that_has_ended(second_turn):
    model, ids = build(), prompts()[0].repeat(2, 1)
    ids[0, 12:15] = 0
    mask = ids.ne(0).long()
    with attach(model) as ours, ours.record() as recordings:
        cache = cache_of(model(ids[:, :10]))
        for token in range(10, 15):
            model(ids[:, token : token + 1], **cache)
        if second_turn == "afresh":
            model(ids, attention_mask=mask)
        else:
            model(ids[:, 15:], attention_mask=mask, **cache)
    assert [each.token_ids.tolist() for each in recordings] == [r[r != 0].tolist() for r in ids]


@torch.no_grad()
def test_a_prompts_last_token_must_match_once_generation_goes_on():
    model, ids = build(), prompts()[0][None]
    with attach(model) as ours, ours.replay(recorded(ours, lambda: model(ids))):
        cache = cache_of(model(torch.cat([ids[:, :9], ids[:, :1]], 1)))
        with pytest.raises(RecordingError, match="token 9 was"):
            model(ids[:, 10:12], **cache)


@pytest.mark.parametrize("action", ["record", "replay"])
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("deepseek_v32", ["position_ids"]),
        ("deepseek_v4", ["position_ids"]),
        ("deepseek_v4", ["cu_seq_lens_q", "cu_seq_lens_k"]),
    ],
)
@torch.no_grad()
def test_packing_that_transformers_does_not_separate_is_named(kind, names, action):
    model, sequences = small_model(kind) if kind == "deepseek_v4" else build(), prompts()[:2]
    edges = torch.tensor([0, 19, 24], dtype=torch.int32)
    given = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], edges)
    given["position_ids"] = torch.cat([torch.arange(19), torch.arange(5)])[None]
    with attach(model) as ours:
        recordings = recorded(ours, lambda: model(**padded(sequences, "right")))
        block = ours.record() if action == "record" else ours.replay(recordings)
        with pytest.raises(RecordingError, match=r"token 19 of row 0.* does not separate"), block:
            model(torch.cat(sequences)[None], **{name: given[name] for name in names})


def test_a_selection_in_a_layer_that_takes_none_is_refused():
    model, ids = small_model("dots3_note"), prompts()[0][None] % 100
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids))
        recording.indices[:, 1] = recording.indices[:, 0]
        refused = pytest.raises(RecordingError, match=r"layer 1, .* takes no selection")
        with refused, ours.replay([recording]):
            model(ids)


@torch.no_grad()
def test_a_cache_that_holds_other_tokens_than_those_recorded_is_refused():
    model, ids = build(), torch.stack([prompts()[0], prompts()[0].flip(0)])
    foreign = cache_of(model(ids.flip(0)))
    with attach(model) as ours, ours.record():
        own = cache_of(model(ids))
        with pytest.raises(RecordingError, match="batch_select_indices moves sequences"):
            next(iter(own.values())).batch_select_indices(torch.tensor([1, 1]))
        with pytest.raises(RecordingError, match="from another cache"):
            model(ids[:, :1], **foreign)


@torch.no_grad()
def test_two_stages_in_one_process_follow_the_same_cache():
    model, ids = build(), prompts()[0][None]
    with attach(model.model.layers[:1]) as first, attach(model.model.layers[1:]) as second:  # noqa: SIM117
        with first.record() as early, second.record() as late:
            (cache,) = cache_of(model(ids)).values()
            cache.crop(-3)
    assert early[0].shape == late[0].shape == (16, LAYERS, K)
    assert "crop" not in vars(cache)


@torch.no_grad()
def test_a_cut_sample_may_end_in_eos_and_pad_ids():
    model, ids = build(), prompts()[0][None]
    cut = torch.cat([ids[:, :10], torch.tensor([[1, 0, 0]])], 1)
    with attach(model) as ours, ours.replay(recorded(ours, lambda: model(ids))) as report:
        model(cut)
        assert report.replayed_rows == 10 * LAYERS
        with pytest.raises(RecordingError, match="token 10 was"):
            model(torch.cat([cut, ids[:, :1]], 1))


@torch.no_grad()
def test_the_token_before_an_eos_that_is_also_the_pad_id_is_not_the_last():
    model, ids = build(eos_token_id=[5, 0]), prompts()[0][None]
    closed = pad_right(ids[:, :10], (0, 3))
    with attach(model) as ours:
        (whole,) = recorded(ours, lambda: model(ids))
        with ours.replay([whole]) as report:
            model(closed)
            assert report.replayed_rows == 10 * LAYERS
            with pytest.raises(RecordingError, match="token 9 was"):
                model(closed.index_fill(1, torch.tensor(9), 1))
        short = pytest.raises(RecordingError, match="has 9 tokens, but its sequence has 11")
        with short, ours.replay([whole[:9]], lengths=[11]):
            model(closed)
