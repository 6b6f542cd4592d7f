"""The models that pool tokens into keys, leave layers without an indexer, or take images."""

import contextlib
import functools
import math

import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.adapters.transformers import attach
from dsa_runtime.adapters.transformers.partial_scoring import PartialScoring
from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.models.families.registry import describe
from tests.adapters.small_models import GROUP, LAYERS, SOURCES, K, small_model, with_image
from tests.adapters.test_transformers import build, cache_of, indexers, padded
from tests.adapters.test_transformers_recording import assert_same, recorded
from tests.selection_checks import seeded

pytestmark = pytest.mark.xdist_group("transformers")

BY_HEAD = "minimax_m3_vl"
RECORDED = [kind for kind in SOURCES if kind != BY_HEAD]
POOLING = ["deepseek_v4", "glm5_next", "qwen4"]
LENGTHS, NEW = (27, 2, 17), 3
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "suppress_tokens": [0, *range(120, 128)]}
LOGITS = {"output_logits": True, "return_dict_in_generate": True}

shared_model = functools.cache(small_model)


def prompts(device="cpu"):
    return [torch.randint(2, 120, (n,), generator=seeded(n)).to(device) for n in LENGTHS]


def on(device, kind):
    return (
        shared_model(kind) if torch.device(device).type == "cpu" else small_model(kind).to(device)
    )


@contextlib.contextmanager
def changed_inputs(model, change):
    """Changes what every indexer projects, and nothing else in the model."""
    with contextlib.ExitStack() as hooks:
        for indexer in indexers(model):
            for name in ("wq_b", "q_b_proj", "index_qk_proj", "q_proj"):
                if layer := getattr(indexer, name, None):
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, y: change(y)))
        yield


def scrambled(model):
    return changed_inputs(model, lambda queries: queries.flip(-1))


@contextlib.contextmanager
def watching(model):
    """What each indexer last handed to attention, by layer."""
    seen = {}
    with contextlib.ExitStack() as hooks:
        for each in indexers(model):
            hook = each.register_forward_hook(lambda own, _, y: seen.update({own.layer_idx: y}))
            hooks.enter_context(hook)
        yield seen


@pytest.mark.parametrize("kind", SOURCES)
def test_it_generates_the_stock_logits(kind, device):
    model, batch = on(device, kind), padded(prompts(device), "left")
    stock = model.generate(**batch, **GREEDY, **LOGITS).logits
    with attach(model):
        ours = model.generate(**batch, **GREEDY, **LOGITS).logits
    assert torch.equal(torch.stack(ours), torch.stack(stock))


@pytest.mark.parametrize("kind", RECORDED)
@torch.no_grad()
def test_a_recording_holds_the_stock_models_entries_before_expansion(kind):
    model, ids = shared_model(kind), prompts()[0][None]
    description = describe(model.config.to_dict())
    group = description.tokens_per_key
    assert list(map(description.source, range(LAYERS))) == list(SOURCES[kind])
    with watching(model) as stock:
        model(ids)
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids))
    assert recording.indices.shape == (ids.shape[1], LAYERS, K)
    for layer, source in enumerate(SOURCES[kind]):
        for token, row in enumerate(recording.indices[:, layer].tolist()):
            count = 0 if source is None else min((token + 1) // group, K)
            assert row == sorted(set(row) - {-1}) + [-1] * (K - count)
            attended = row[:count]
            if description.expansion != Expansion.NONE:
                attended = [entry * group + place for entry in attended for place in range(group)]
            if description.expansion == Expansion.GROUPS_AND_TAIL:
                attended += range((token + 1) // group * group, token + 1)
            if source is not None:
                assert attended == sorted(set(stock[source][0, token].tolist()) - {-1})


@pytest.mark.parametrize("kind", RECORDED)
@torch.no_grad()
def test_a_pass_replays_what_generation_recorded(kind, tmp_path, device):
    model = on(device, kind)
    with attach(model) as ours:
        with ours.record() as recordings:
            rollout = model.generate(**padded(prompts(device), "left"), **GREEDY, **LOGITS)
        sequences = [row[row != 0][:-1] for row in rollout.sequences]
        batch = padded(sequences, "right")
        assert_same(recorded(ours, lambda: model(**batch)), recordings)
        recordings[0].save(tmp_path / "first")
        recordings[0] = Recording.load(tmp_path / "first")
        packed_size = recordings[0].nbytes
        with scrambled(model):
            afresh = model(**batch).logits
            with ours.replay(recordings):
                replayed = model(**batch).logits
    assert recordings[0].nbytes == packed_size, "replaying unpacks only the rows that it needs"
    assert not torch.allclose(afresh, replayed, atol=1e-3), "the selection has to matter"
    for row, sequence in enumerate(sequences):
        generated = torch.stack(rollout.logits)[:, row]
        found = replayed[row, len(sequence) - NEW : len(sequence)]
        torch.testing.assert_close(found, generated, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["glm5_next", "qwen4"])
@torch.no_grad()
def test_packed_sequences_count_their_own_entries(kind):
    reuse = {"indexer_types": ["full", "shared"] * 2} if kind == "glm5_next" else {}
    # Without their GPU kernels, linear layers cannot keep packed sequences apart.
    model, sequences = (
        small_model(kind, layer_types=["indexed_attention"] * LAYERS, **reuse),
        prompts(),
    )
    bounds = torch.tensor([0, *LENGTHS]).cumsum(0).int()
    packed = {
        "input_ids": torch.cat(sequences)[None],
        "position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None],
        **{"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "use_cache": False},
    }
    stock = model(**packed).logits
    with attach(model) as ours:
        recordings = recorded(ours, lambda: model(**padded(sequences, "right")))
        assert_same(recorded(ours, lambda: model(**packed)), recordings)
        with scrambled(model), ours.replay(recordings):
            assert torch.equal(model(**packed).logits, stock)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 5},
        {"prefill_chunk_size": 11},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=["drafts", "chunks", "static"],
)
@pytest.mark.parametrize("kind", POOLING)
def test_steps_that_cut_through_a_group_record_what_one_pass_selects(kind, options):
    model, ids = shared_model(kind), prompts()[0][:13].repeat(1, 2)
    with attach(model) as ours:
        with ours.record() as generated:
            ids = model.generate(ids, **GREEDY, **options)
        (whole,) = recorded(ours, lambda: model(ids[:, :-1]))
    assert torch.equal(generated[0].indices[: ids.shape[1] - 1], whole.indices)


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind != "deepseek_v4"])
@torch.no_grad()
def test_a_wrapper_with_an_image(kind):
    model, (first, _, second) = shared_model(kind), prompts()
    inputs = with_image(kind, first[:9], second)
    stock = model(**inputs).logits
    with attach(model) as ours:
        assert torch.equal(model(**inputs).logits, stock)
        if kind == BY_HEAD:
            return
        (recording,) = recorded(ours, lambda: model(**inputs))
        assert torch.equal(recording.token_ids, inputs["input_ids"][0])
        with scrambled(model), ours.replay([recording]):
            assert torch.equal(model(**inputs).logits, stock)
            with pytest.raises(RecordingError, match="other tokens"):
                model(**with_image(kind, first[1:10], second))


@pytest.mark.parametrize("kind", SOURCES)
@torch.no_grad()
def test_ties_go_to_the_first_keys(kind):
    model, ids = shared_model(kind), prompts()[0][None]
    with attach(model), changed_inputs(model, torch.zeros_like), watching(model) as seen:
        model(ids)
    tokens = ids.shape[1]
    for selected in seen.values():
        if kind == BY_HEAD:  # its own block is forced
            assert selected[0][0, :, -1].tolist() == [[0, 1, tokens // GROUP]] * 2
            assert selected[0][0, :, GROUP].tolist() == [[0, 1, -1]] * 2
        elif kind.startswith(("glm", "qwen")):
            tail = range(tokens // GROUP * GROUP, tokens)
            assert selected[0, -1].tolist() == [*range(K * GROUP), *tail]
        else:
            assert selected[0, -1].tolist() == list(range(K))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", POOLING)
def test_checkpointed_layers_replay_in_a_backward_after_the_block(kind, reentrant):
    model, ids = small_model(kind).train(), prompts()[0][None]

    def gradient(passes):
        model.zero_grad()
        total = 0
        for recordings in passes:
            with ours.replay(recordings) if recordings else contextlib.nullcontext():
                total = total + model(ids, labels=ids, use_cache=False).loss
        total.backward()
        return model.get_input_embeddings().weight.grad

    with attach(model) as ours:
        recordings = recorded(ours, lambda: model(ids))
        with scrambled(model):
            expected = gradient([recordings, None])
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            torch.testing.assert_close(gradient([recordings, None]), expected)


@pytest.mark.parametrize("kind", ["deepseek_v4", "qwen4", "mistral_large4", BY_HEAD])
@torch.no_grad()
def test_an_indexer_by_itself_selects_the_same_under_autocast(kind):
    model, calls = shared_model(kind), []
    indexer = indexers(model)[-1]
    with indexer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(prompts()[0][None], use_cache=False)
    ((args, kwargs),) = calls
    hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), ())
    hidden = hidden.bfloat16()
    with attach(indexer):
        expected = indexer(hidden.float(), *args, **kwargs)
        with torch.autocast("cpu"):
            torch.testing.assert_close(indexer(hidden, *args, **kwargs), expected)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot compile the stock model")
@torch.no_grad()
def test_a_pooling_model_compiles_to_one_graph_that_records():
    model = small_model("qwen4", num_hidden_layers=1, layer_types=["indexed_attention"])
    ids = prompts()[0][None]
    torch.compiler.reset()
    with attach(model) as ours:
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        recordings = recorded(ours, lambda: compiled(ids, use_cache=False))
        assert_same(recordings, recorded(ours, lambda: model(ids, use_cache=False)))
    assert torch.equal(recordings[0].token_ids, ids[0])


@torch.no_grad()
def test_a_recording_that_does_not_fit_the_entries_is_refused():
    model, ids = shared_model("deepseek_v4"), prompts()[0][None]
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids))
        indices = recording.indices.clone()
        indices[14, 3] = torch.tensor([0, 1, 3])  # the fourth group ends at token 15
        wrong = pytest.raises(RecordingError, match="token 14 of layer 3 has 3 positions up to 3")
        with wrong, ours.replay([Recording(indices)]):
            model(ids)
        # Rows that see no entry yet are tokens all the same.
        cache = cache_of(model(ids[:, :1]))
        with pytest.raises(RecordingError, match="at token 1, but 0 are recorded"), ours.record():
            model(ids[:, 1:2], **cache)


def test_a_selection_by_head_is_neither_recorded_nor_replayed():
    with attach(shared_model(BY_HEAD)) as ours:
        for block in (ours.record(), ours.replay([])):
            with pytest.raises(RecordingError, match="each head of this model selects"), block:
                pass


@pytest.mark.parametrize("kind", ["kolibri1_1", "longcat_flash"])
def test_other_models_are_refused_by_name(kind):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    few = {"num_layers": 1} if kind == "longcat_flash" else {}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **few))
    with pytest.raises(DSAError, match=f"no DSA indexer that we know for model_type '{kind}'"):
        attach(model)


def test_an_indexer_of_another_release_or_beside_another_kind_is_refused():
    with pytest.raises(DSAError, match="this release's DeepseekV4Indexer"):
        attach(type("DeepseekV4Indexer", (torch.nn.Module,), {"__module__": __name__})())
    with pytest.raises(DSAError, match=r"holds a qwen4 indexer .* attach each model by itself"):
        attach(torch.nn.ModuleList([build(), shared_model("qwen4")]))


def scored_rows(run):
    """The rows of each tensor of heads by keys that goes through a ReLU or is added up."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    relus, sums = (
        [each.input_shapes[0] for each in profile.events() if each.name == name]
        for name in ("aten::relu", "aten::sum")
    )
    heads_by_keys = relus[0][-2:]
    return {math.prod(shape[:-2]) for shape in relus + sums if shape[-2:] == heads_by_keys}


@pytest.mark.parametrize("kind", [*RECORDED, "deepseek_v32"])
def test_a_replayed_row_is_not_scored(kind, device):
    model = build().to(device) if kind == "deepseek_v32" else on(device, kind)
    first, _, second = prompts(device)
    batch = padded([first, second], "right")
    with attach(model) as ours:
        recordings, expected = recorded(ours, lambda: model(**batch)), model(**batch).logits
        with ours.replay([recordings[0][:-1], None]):
            torch.testing.assert_close(model(**batch).logits, expected)
            assert scored_rows(lambda: model(**batch)) == {1 + 27}  # a last token, and a sequence
        with ours.replay(recordings, overlap=True):
            assert scored_rows(lambda: model(**batch)) == {2 * 27}


def test_an_indexer_that_is_left_out_of_a_compiled_model_scores_no_replayed_row():
    model, ids = build(num_hidden_layers=1, first_k_dense_replace=1), prompts()[0][None]
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids))
        (indexer,), expected = indexers(model), model(ids).logits
        indexer.forward = torch.compiler.disable(indexer.forward)
        model.model.layers[0].self_attn.compile(backend="eager")
        with ours.replay([recording[:-1]]):
            torch.testing.assert_close(model(ids).logits, expected)
            assert scored_rows(lambda: model(ids)) == {1}


def test_an_indexer_that_scores_in_another_way_gets_whole_tensors():
    queries, keys = torch.randn(2, 5, 3, 4), torch.randn(2, 1, 4, 7)
    wanted = torch.rand(2, 5, generator=seeded(0)) < 0.5

    def score():
        products = torch.matmul(queries, keys)
        return torch.stack([products.relu(), products * queries[..., :1]]).amax((0, 3))

    with PartialScoring(wanted):
        found = score()
    torch.testing.assert_close(found, score() * wanted[..., None])
