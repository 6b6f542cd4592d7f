"""The front end computes the same bytes whatever torch is set to."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dsa_runtime import IndexerFrontEnd
from tests.indexer.cases import normal
from tests.models.ambient import STATES, default_dtype, matmul_precision
from tests.models.test_front_end import CONFIG, random_weights, write_checkpoint

pytestmark = pytest.mark.xdist_group("transformers")


def inputs(device="cpu"):
    hidden, q_lora = (normal(n, 64, n, device=device, dtype=torch.float32) for n in (160, 48))
    return hidden, q_lora, torch.arange(1000, 1064, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("state", STATES)
def test_ambient_state_changes_no_result(state, dtype, device, tmp_path):
    write_checkpoint(tmp_path, CONFIG, random_weights())
    given = inputs(device)
    expected = IndexerFrontEnd.from_checkpoint(tmp_path, 3, device, dtype)(*given)
    with STATES[state](device):
        module = IndexerFrontEnd.from_checkpoint(tmp_path, 3, device, dtype)
        torch.testing.assert_close(module(*given), expected, rtol=0, atol=0)
    module.requires_grad_()(*given).weights.sum().backward()
    assert module.weights_proj.weight.grad.any()


def test_a_module_built_under_bfloat16_keeps_float32_head_weights(tmp_path):
    write_checkpoint(tmp_path, CONFIG, random_weights())
    with default_dtype(torch.bfloat16):
        module = IndexerFrontEnd(CONFIG)
    module.load_state_dict(random_weights())
    expected = IndexerFrontEnd.from_checkpoint(tmp_path, 3)(*inputs())
    assert all(map(torch.equal, module(*inputs()), expected))


def test_the_precision_is_full_until_the_last_thread_has_left():
    """Most CPUs ignore the setting, so this reads it."""
    module, seen = IndexerFrontEnd(CONFIG), []
    inside, first_has_left = threading.Barrier(2), threading.Event()

    def look(*_):
        inside.wait()
        if threading.current_thread() is not threading.main_thread():
            first_has_left.wait()
        seen.append(torch.get_float32_matmul_precision())

    module.weights_proj.register_forward_pre_hook(look)
    with matmul_precision("medium"), ThreadPoolExecutor(1) as pool:
        other = pool.submit(module, *inputs())
        module(*inputs())
        first_has_left.set()
        other.result()
        assert torch.get_float32_matmul_precision() == "medium"
    assert seen == ["highest", "highest"]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_one_librarys_precision_is_raised_and_put_back():
    module, seen, cublas = IndexerFrontEnd(CONFIG), [], torch.backends.cuda.matmul
    module.wk.register_forward_pre_hook(lambda *_: seen.append(cublas.fp32_precision))
    before, cublas.fp32_precision = cublas.fp32_precision, "tf32"
    try:
        module(*inputs())
        assert (seen, cublas.fp32_precision) == (["ieee"], "tf32")
    finally:
        cublas.fp32_precision = before


def test_it_compiles_whole_with_the_same_results_and_gradients(device):
    module, given = IndexerFrontEnd(CONFIG).to(device), inputs(device)

    def gradients(results):
        return torch.autograd.grad(sum(r.square().sum() for r in results), [*module.parameters()])

    expected = module(*given)
    with torch.autocast(device), matmul_precision("medium"):
        results = torch.compile(module, backend="eager", fullgraph=True)(*given)
    assert all(map(torch.equal, results, expected))
    torch.testing.assert_close(gradients(results), gradients(expected), rtol=1e-4, atol=1e-4)
