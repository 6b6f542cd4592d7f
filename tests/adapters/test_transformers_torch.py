"""An attached model under checkpointing, `torch.compile`, and torch's ambient settings."""

import contextlib
import gc
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dsa_runtime import Recording, RecordingError
from dsa_runtime.adapters.transformers import attach
from tests.adapters.test_transformers import (
    build,
    generate,
    indexers,
    prompts,
    scramble_indexers,
)
from tests.adapters.test_transformers_recording import assert_same, recorded
from tests.models.ambient import STATES

pytestmark = pytest.mark.xdist_group("transformers")


def dense(layers=2):
    return build(num_hidden_layers=layers, first_k_dense_replace=layers)


def offloading():
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)


def checkpoint_layers(model, reentrant):
    """As trainers with their own loop do: RoPE's tensors are inputs of the checkpoint."""
    for layer in model.model.layers:

        def forward(hidden, position_embeddings, whole=layer.forward, **kwargs):
            def run(hidden, *rope):
                return whole(hidden, position_embeddings=rope, **kwargs)

            return checkpoint(run, hidden, *position_embeddings, use_reentrant=reentrant)

        layer.forward = forward


def checkpoint_whole(model, reentrant):
    whole = model.model.forward

    def forward(input_ids, inputs_embeds=None, **kwargs):
        outputs = []

        def run(embeddings):
            outputs.append(whole(inputs_embeds=embeddings, **kwargs))
            return outputs[-1].last_hidden_state

        hidden = checkpoint(run, model.model.embed_tokens(input_ids), use_reentrant=reentrant)
        return type(outputs[0])(last_hidden_state=hidden)

    model.model.forward = forward


def gradients(model, ours, passes):
    """Of one backward, after each of `passes` has replayed its recordings, if it has any."""
    model.zero_grad()
    total = 0
    for ids, recordings in passes:
        with ours.replay(recordings) if recordings else contextlib.nullcontext():
            total = total + model(ids, labels=ids, use_cache=False).loss
    total.backward()
    return [layer.self_attn.q_b_proj.weight.grad for layer in model.model.layers]


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, offloading])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrap", [checkpoint_layers, checkpoint_whole])
def test_backward_attends_as_each_forward_pass_did(wrap, reentrant, hooks, device):
    # A GPU's attention pads its mask to a multiple of 8, and a hook that copies loses the padding.
    model, ids = dense().to(device).train(), prompts(device)[0][None, :16]
    batches = [ids.roll(shift, 1) for shift in range(3)]
    with attach(model) as ours:
        replays = [(each, recorded(ours, lambda each=each: model(each))) for each in batches[1:]]
        scramble_indexers(model, 1)
        steps = [[(ids, None), *replays], [(batches[1], None)], replays[:1]]
        expected = [gradients(model, ours, passes) for passes in steps]
        assert not torch.allclose(expected[1][0], expected[2][0], atol=1e-3)
        wrap(model, reentrant)
        with hooks():
            torch.testing.assert_close([gradients(model, ours, step) for step in steps], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_never_guesses(reentrant):
    model, ids = dense().train(), prompts()[0][None]
    with attach(model) as ours:
        recordings = recorded(ours, lambda: model(ids))
        scramble_indexers(model, 1)
        checkpoint_layers(model, reentrant)
        with offloading(), pytest.raises(RecordingError, match="which forward pass it repeats"):
            gradients(model, ours, [(ids, recordings), (ids, None)])
        lossy = torch.autograd.graph.saved_tensors_hooks(
            lambda saved: (saved.dtype, saved.half() if saved.is_floating_point() else saved),
            lambda packed: packed[1].to(packed[0]),
        )
        with lossy, pytest.raises(RecordingError, match="which forward pass it repeats"):
            gradients(model, ours, [(ids, recordings)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_without_gradients_is_never_mistaken_for_the_one_that_is_repeated(reentrant):
    """As in RL, where the old log-probabilities come from the same tokens and weights."""
    model, ids = dense().train(), prompts()[0][None]
    with attach(model) as ours:
        recordings = recorded(ours, lambda: model(ids))
        scramble_indexers(model, 1)
        expected = gradients(model, ours, [(ids, recordings)])
        with torch.no_grad():
            model(ids, use_cache=False)
        checkpoint_layers(model, reentrant)
        with offloading():
            torch.testing.assert_close(gradients(model, ours, [(ids, recordings)]), expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_after_detach_is_refused_if_it_would_select_afresh(reentrant):
    model, ids = dense().train(), prompts()[0][None]
    if reentrant is not None:
        checkpoint_layers(model, reentrant)
    with attach(model) as ours, ours.replay(recorded(ours, lambda: model(ids, use_cache=False))):
        loss = model(ids, labels=ids, use_cache=False).loss
    pickle.loads(pickle.dumps(indexers(model)))
    refused = pytest.raises(RecordingError, match="call backward before detach")
    with contextlib.nullcontext() if reentrant is None else refused:
        loss.backward()
    model(ids, labels=ids, use_cache=False).loss.backward()
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in indexers(model))


@pytest.mark.parametrize("train", [False, True])
def test_a_recording_is_freed_once_nothing_can_replay_it(train):
    model, ids = dense(1), prompts()[0][None]
    checkpoint_layers(model, reentrant=False)
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids))
        alive = weakref.ref(recording := Recording(recording.indices))
        with ours.replay([recording]), torch.set_grad_enabled(train):
            loss = model(ids, labels=ids, use_cache=False).loss
        del recording
        if train:
            assert alive() is not None
            loss.backward()
        gc.collect(1)
        assert alive() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("state", STATES)
def test_ambient_state_changes_no_selection(state, dtype, device):
    model, calls = dense(1).to(device, dtype), []
    (indexer,), ids = indexers(model), prompts(device)[0].repeat(1, 4)
    with attach(model) as ours:
        with indexer.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True):
            expected = recorded(ours, lambda: model(ids, use_cache=False))
        ((_, args, kwargs, selected),) = calls
        with STATES[state](device):
            recordings = recorded(ours, lambda: indexer(*args, **kwargs))
            scramble = indexer.wq_b.register_forward_hook(lambda _, __, queries: -queries)
            with scramble, ours.replay(recordings):
                assert torch.equal(indexer(*args, **kwargs), selected)
    assert_same(recordings, expected)
    assert not recordings[0].indices.is_inference()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_indexer_selects_for_new_inputs_while_its_attachment_lives():
    model, calls = dense(1).requires_grad_(False), []
    (indexer,) = indexers(model)
    with indexer.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True):
        model(prompts()[0][None], use_cache=False)
    ((_, args, kwargs, _),) = calls
    hidden = args[0] if args else kwargs.pop("hidden_states")

    def select(hidden):
        return indexer(hidden, *args[1:], **kwargs)

    with attach(model):
        traced = torch.jit.trace(select, hidden, check_trace=False)
        assert torch.equal(traced(-hidden), select(-hidden))
        assert not torch.equal(select(hidden), select(-hidden))
    gc.collect()
    with pytest.raises(RuntimeError, match="attachment is gone"):
        traced(hidden)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot compile the stock model")
def test_a_compiled_model_generates_records_and_replays_the_eager_bytes(device):
    model, options = dense(1).to(device), {"cache_implementation": "static"}
    options["disable_compile"] = True  # on a GPU, `generate` would compile it a second time
    indexers(model)[0].weights_proj.weight.data[:] = 0  # all scores tie, so torch.topk would differ
    torch.compiler.reset()
    with attach(model) as ours:
        with ours.record() as expected:
            tokens = generate(model, **options)
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
        assert torch.equal(generate(model, **options), tokens)
        torch.nn.init.normal_(indexers(model)[0].weights_proj.weight)
        assert not torch.equal(generate(model, **options), tokens)
        with ours.replay(expected), ours.record() as again:
            assert torch.equal(generate(model, **options), tokens)
    assert_same(again, expected)
    assert torch.equal(again[0].token_ids, tokens[0, :-1].cpu())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("ending", ["another last token", "pads"])
def test_backward_replays_the_same_rows_without_the_token_ids(ending, reentrant):
    model, ids, seen = dense(1).train(), prompts()[0][None], []
    with attach(model) as ours:
        (recording,) = recorded(ours, lambda: model(ids))
        if ending == "pads":
            recording, ids = recording[:-1], torch.nn.functional.pad(ids, (0, 4))
        else:
            ids = torch.cat([ids[:, :-1], ids[:, :1]], 1)
        checkpoint_layers(model, reentrant)
        indexers(model)[0].register_forward_hook(lambda *call: seen.append(call[-1]))
        gradients(model, ours, [(ids, [recording])])
    forward, repeat = seen
    assert torch.equal(forward, repeat)
