"""Megatron-Core's real layers train through the fused kernels of the indexer's loss."""

from unittest import mock

import pytest
import torch

from dsa_runtime.adapters.megatron import attach
from dsa_runtime.training import gradients as loss_module
from tests.adapters.trainers.real_megatron import (
    LAYERS,
    alone,
    gradients,
    import_dsa,
    needs_megatron,
    on_device,
    random_recording,
    small_gpt,
    token_ids,
)

pytestmark = [needs_megatron, pytest.mark.gpu]
DEVICE, DTYPE, TOKENS, K = "cuda", torch.bfloat16, 48, 16
RECOMPUTE = {
    "full": {"recompute_granularity": "full", "recompute_method": "uniform"}
    | {"recompute_num_layers": 2},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]},
}


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    pytest.importorskip("triton", "3.6")
    with alone(), on_device(DEVICE):
        yield


def train(steps, **changes):
    """Train the indexers alone on one batch. Return each step's loss and gradients."""
    model = small_gpt(DEVICE, dsa_indexer_topk=K, params_dtype=DTYPE, **changes).to(DTYPE)
    ids = token_ids(2, TOKENS, device=DEVICE)
    recordings = [random_recording(TOKENS, seed, k=K) for seed in (1, 2)]
    indexers = {name: each for name, each in model.named_parameters() if "indexer" in name}
    optimizer = torch.optim.SGD(indexers.values(), lr=0.05)
    tracker, history = import_dsa().DSAIndexerLossLoggingHelper.tracker, []
    with attach(model) as ours:
        for _ in range(steps):
            tracker.clear()
            with ours.replay(recordings):
                logits = model(ids, None, None)
            logits.float().square().mean().backward()
            optimizer.step()
            found = gradients(model)
            history.append((tracker["values"].sum().item(), [found[name] for name in indexers]))
    return history


@pytest.mark.parametrize("recompute", RECOMPUTE)
def test_the_indexers_learn_under_recomputation_as_on_the_plain_path(recompute):
    with mock.patch.object(loss_module, "runs_triton", return_value=False):
        ((plain_loss, plain),) = train(1, **RECOMPUTE[recompute])
    with mock.patch.object(loss_module, "plain_chunks", side_effect=AssertionError):
        ((_, without_recomputing),) = train(1)
        losses, (first, *_) = zip(*train(4, **RECOMPUTE[recompute]), strict=True)
    assert losses[0] == pytest.approx(plain_loss, rel=1e-4)
    assert losses[0] > losses[1] > losses[2] > losses[3]
    assert len(first) >= 3 * LAYERS
    assert all(map(torch.equal, first, without_recomputing))
    errors = torch.stack([(a - b).float().norm() for a, b in zip(first, plain, strict=True)])
    sizes = torch.stack([each.float().norm() for each in plain])
    assert errors.norm() < torch.finfo(DTYPE).eps * sizes.norm()
    # The keys' gradients nearly cancel in a bias's, which magnifies their rounding to 16 bits.
    assert (errors < 0.05 * sizes).all()
