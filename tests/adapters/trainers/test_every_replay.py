"""transformers, Megatron-Core, miles and `Replay` refuse the same recordings."""

import contextlib
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError, Replay
from dsa_runtime.adapters import megatron, miles, transformers
from dsa_runtime.models.families.registry import describe
from tests.adapters.test_transformers import build
from tests.adapters.trainers.real_megatron import (
    LAYERS,
    K,
    alone,
    needs_megatron,
    on_device,
    packing,
    random_recording,
    small_gpt,
    token_ids,
)

pytestmark = pytest.mark.xdist_group("transformers")

TOKENS, SOURCES = 24, [0, 0, 2, 2]
IDS = token_ids(1, TOKENS)[0] + 1  # 0 is transformers' pad id
IDS = IDS.masked_fill(IDS == 64, 1)
CONFIG = {
    **{"num_hidden_layers": LAYERS, "indexer_types": ["full", "shared"] * 2},
    **{"index_topk": K, "index_n_heads": 16, "index_head_dim": 128},
}
MODEL = describe({"model_type": "glm_moe_dsa", **CONFIG})


@dataclasses.dataclass
class Trainer:
    model: torch.nn.Module
    attach: object
    run: object
    """From a model, one row of ids and the lengths that are packed in it, to logits."""

    def __call__(self, ids=IDS, lengths=None, model=None):
        return self.run(model or self.model, ids[None], lengths)


def run_transformers(model, ids, lengths):
    if lengths is None:
        return model(ids, use_cache=False).logits
    edges = torch.tensor([0, *lengths]).cumsum(0).int()
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    packed = {"position_ids": positions, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
    return model(ids, **packed, use_cache=False).logits


def run_megatron(model, ids, lengths):
    return model(ids, None, None, packed_seq_params=lengths and packing(lengths, "cpu"))


@contextlib.contextmanager
def trainer_of(name):
    if name == "transformers":
        model = build("glm_moe_dsa", first_k_dense_replace=LAYERS, **CONFIG)
        yield Trainer(model, transformers.attach, run_transformers)
    else:
        with alone(), on_device("cpu"):
            model = small_gpt("cpu", dsa_indexer_topk_freq=2).eval()
            yield Trainer(model, megatron.attach, run_megatron)


@pytest.fixture(params=["transformers", pytest.param("megatron", marks=needs_megatron)])
def trainer(request):
    with trainer_of(request.param) as found, torch.no_grad():
        yield found


@pytest.fixture(
    params=["transformers", pytest.param("megatron", marks=needs_megatron), "miles", "Replay"]
)
def replay(request):
    """A function that replays one recording on one sequence."""

    def with_replay(recording, ids):
        rows = Replay(recording, model=MODEL, token_ids=ids)
        for layer in range(LAYERS):
            rows.next(layer, len(ids) - 1, K, torch.arange(1, len(ids)))

    def with_trainer(recording, ids):
        with found.attach(found.model) as ours, ours.replay([recording]), torch.no_grad():
            found(ids)

    if request.param == "Replay":
        yield with_replay
    elif request.param == "miles":
        yield lambda recording, ids: miles.replay_array(recording, ids, MODEL)
    else:
        with trainer_of(request.param) as found:
            yield with_trainer


def rollout(tokens=TOKENS - 1, seed=0, sources=SOURCES, ids=IDS, **facts):
    recording = random_recording(tokens, seed, sources=sources, ids=ids)
    recording.model = MODEL.facts() | facts
    return recording


def edited(token, layers, row):
    recording = rollout(TOKENS)
    recording.indices[token, layers] = torch.tensor(row, dtype=torch.int32)
    return recording


def test_a_recording_that_does_not_fit_is_refused(replay):
    other_tokens = IDS.clone()
    other_tokens[-2] = 63 if IDS[-2] != 63 else 62
    unshared = rollout(sources=range(LAYERS))
    for recording, message in [
        (rollout(0), "has 0 tokens, but its sequence has 24"),
        (rollout(6), "has 6 tokens, but its sequence has 24"),
        (rollout(TOKENS - 2), "has 22 tokens, but its sequence has 24"),
        (rollout(ids=other_tokens), "of other tokens: token 22"),
        (rollout(heads=4, head_size=32), "another model.* heads is 4 against 16"),
        (rollout(tokens_per_key=4), "another model.* tokens_per_key is 4 against 1"),
        (rollout(keep_last=2), "another model.* keep_last is 2 against 0"),
        (rollout(sources=[0, 0]), "has 2 layers and k=4"),
        (unshared, "its own for layer 1.* reuses layer 0"),
        (Recording(unshared.packed().indices), "its own for layer 1.* reuses layer 0"),
        (edited(9, [2, 3], [0, 1, 2, 10]), "token 9 of layer 2 has 4 positions up to 10"),
        (edited(9, [0, 1], [0, 1, 1, 2]), "holds position 1 more than once"),
    ]:
        with pytest.raises(RecordingError, match=message):
            replay(recording, IDS)


def test_a_later_part_is_refused_until_it_is_joined(replay):
    whole = rollout()
    with pytest.raises(RecordingError, match=r"starts at token 5; .* Recording\.join"):
        replay(whole[5:], IDS)
    replay(Recording.join([whole[:5], whole[5:]]), IDS)


def test_a_sample_may_be_cut_short_and_closed_with_another_token(replay):
    closed = torch.cat([IDS[:10], IDS[:1]])
    replay(rollout(), closed)
    replay(edited(TOKENS - 1, slice(None), [-1] * K), IDS)
    replay(rollout(arithmetic="vllm-v3.2"), IDS)
    with pytest.raises(RecordingError, match="token 10 was"):
        replay(rollout(), torch.cat([closed, IDS[11:12]]))


def test_the_rows_before_a_replaced_last_token_are_replayed(trainer):
    recording = rollout()
    with trainer.attach(trainer.model) as ours, ours.replay([recording]), ours.record() as again:
        trainer(torch.cat([IDS[:10], IDS[:1]]))
    assert torch.equal(again[0].indices[:10], recording.indices[:10])


def test_none_and_declared_padding_select_for_themselves(trainer):
    first, lengths = rollout(7), [12, 8, 4]
    with trainer.attach(trainer.model) as ours:
        with ours.record() as own:
            trainer(lengths=lengths)
        with (
            ours.replay([first, None, None], lengths=torch.tensor([8, 8, 0])) as report,
            ours.record(lengths=[8, 8, 0]) as again,
        ):
            trainer(lengths=lengths)
        short = pytest.raises(RecordingError, match="has 7 tokens, but its sequence has 12")
        with short, ours.replay([first, None, None]):
            trainer(lengths=lengths)
        with pytest.raises(DSAError, match="2 lengths"), ours.replay([None] * 3, lengths=[8, 8]):
            trainer(lengths=lengths)
    assert [each.shape[0] for each in again] == [8, 8, 0]
    assert torch.equal(again[0].indices[:7], first.indices)
    assert torch.equal(again[1].indices, own[1].indices)
    assert (report.replayed_rows, report.selected_rows, report.overlap) == (14, 18, None)


def test_the_report_has_the_overlap_with_the_models_own_selection(trainer):
    recording = rollout(TOKENS)
    with trainer.attach(trainer.model) as ours:
        with ours.record() as own:
            trainer()
        with ours.replay(own, overlap=True) as same:
            trainer()
        with ours.replay([recording]):
            expected = trainer()
        with ours.replay([recording], overlap=True) as report:
            assert torch.equal(trainer(), expected)
    assert (same.overlap, same.overlap_by_layer) == (1, {0: 1, 2: 1})
    assert report.overlap_by_layer[0] == pytest.approx(float(recording.compare(own[0]).overlap[0]))
    assert report.overlap == pytest.approx(sum(report.overlap_by_layer.values()) / 2)
    assert report.overlap < 0.8


def test_a_block_that_replays_nothing_is_refused(trainer):
    with trainer.attach(trainer.model) as ours:
        with pytest.raises(RecordingError, match="nothing was replayed"), ours.replay([rollout()]):
            build()(IDS[None])
        with pytest.raises(KeyError), ours.replay([rollout()]):
            raise KeyError


def copy_of(model):
    """Megatron's process groups cannot be copied."""
    collections = [each.pg_collection for each in model.modules() if hasattr(each, "pg_collection")]
    groups = [group for each in collections for group in vars(each).values()]
    return copy.deepcopy(model, {id(each): each for each in [*collections, *groups]})


@pytest.mark.parametrize("other", ["copy", "thread"])
def test_a_copy_or_another_thread_takes_no_part_in_a_block(trainer, other):
    with trainer.attach(trainer.model) as ours, ThreadPoolExecutor(1) as pool:
        twin = copy_of(trainer.model)

        def run_other(ids=IDS):
            if other == "copy":
                return trainer(ids, model=twin)
            return pool.submit(torch.no_grad()(trainer), ids).result()

        with ours.record() as expected:
            plain = trainer()
        with ours.record() as recordings:
            trainer()
            run_other(IDS.flip(0))
        assert recordings[0].compare(expected[0]) is None
        assert torch.equal(recordings[0].token_ids, IDS)
        nothing = pytest.raises(RecordingError, match="nothing was replayed")
        with nothing, ours.replay([rollout()]):
            assert torch.equal(run_other(), plain)


def test_a_copy_can_be_attached_and_threads_have_their_own_blocks(trainer):
    def recorded(attachment, model):
        with attachment.replay([rollout(TOKENS, seed=2)]), attachment.record() as found:
            trainer(model=model)
        return found[0]

    with trainer.attach(trainer.model) as ours, ThreadPoolExecutor(1) as pool:
        twin = copy_of(trainer.model)
        with trainer.attach(twin) as theirs, ours.replay([rollout(TOKENS)]), ours.record() as first:
            others = [recorded(theirs, twin), pool.submit(recorded, ours, trainer.model).result()]
            trainer()
    assert first[0].compare(rollout(TOKENS)) is None
    assert [each.compare(rollout(TOKENS, seed=2)) for each in others] == [None, None]
