"""The plug-in against SGLang's own kernels, through SGLang's own entry points."""

import pytest
import torch

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.sglang.token_topk import TokenTopk
from dsa_runtime.config.plugin import PluginConfig
from tests.adapters.sglang_steps import STEPS, step
from tests.comm.engine import coordinator, engine_group
from tests.ranks import run_ranks
from tests.topk.backend_checks import assert_same_sets, tie_free

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("kernel", ["v2", "sgl-kernel", "flashinfer"])
def test_we_select_what_sglang_does(sglang, load_sglang_plugins, monkeypatch, kernel, name):
    pytest.importorskip("flashinfer" if kernel == "flashinfer" else "sgl_kernel")
    monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", str(kernel == "v2"))
    backend = sglang.DSATopKBackend("flashinfer" if kernel == "flashinfer" else "sgl-kernel")
    case = step(name, 2048, "cuda")
    call = {**case.call, "topk_transform_method": sglang.TopkTransformMethod[case.method]}
    if kernel == "v2":
        from sglang.kernels.ops.attention.dsv4.topk import plan_topk_v2

        call["attn_metadata"].topk_v2_plan = plan_topk_v2(call["lengths"])
    theirs = backend.topk_transform(**{**call, "logits": call["logits"].clone()})
    unmapped = backend.topk_transform(**call, force_unfused_topk=True)
    load_sglang_plugins()
    ours = backend.topk_transform(**call)
    assert torch.equal(ours.cpu(), case.mapped)
    assert_same_sets(theirs, ours)
    assert_same_sets(unmapped, backend.topk_transform(**call, force_unfused_topk=True))


def test_a_captured_decode_step_needs_no_wide_table(sglang, load_sglang_plugins):
    load_sglang_plugins()
    case = step("decode-paged", 2048, "cuda")
    call = {**case.call, "topk_transform_method": sglang.TopkTransformMethod.PAGED}
    call["attn_metadata"].page_table_1 = None
    logits = call["logits"].clone()
    call["logits"].copy_(tie_free(*logits.shape, seed=5))
    sglang.DSATopKBackend.SGL_KERNEL.topk_transform(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sglang.DSATopKBackend.SGL_KERNEL.topk_transform(**call)
    call["logits"].copy_(logits)
    graph.replay()
    assert torch.equal(out.cpu(), case.mapped)


def broadcast_over_sglangs_pynccl(rank):
    """Calls the hook itself, since the module that it goes into needs all of SGLang."""
    from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator
    from sglang.srt.runtime_context import get_parallel

    device_group = engine_group(rank, "nccl", [(0, 1)])
    pynccl = PyNcclCommunicator(torch.distributed.group.WORLD, torch.cuda.current_device())
    group = coordinator(device_group, pynccl)
    hooks, indices = (
        TokenTopk(EngineIndexers(PluginConfig())),
        torch.full((4, 2048), rank, dtype=torch.int32, device="cuda"),
    )
    with get_parallel().override(attn_tp_group=group):
        hooks.broadcast(indices)
        seen = [indices.unique().tolist()]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            hooks.broadcast(indices)
    for replay in (1, 2):
        indices.fill_(10 * replay + rank)
        graph.replay()
        seen.append(indices.unique().tolist())
    torch.distributed.barrier()  # the sender never waits, and must not exit first
    (broadcaster,) = hooks._indexers._broadcasters.values()
    return seen, broadcaster.transport(capturing=True)


def test_the_broadcast_replays_on_sglangs_own_communicator():
    pytest.importorskip("sglang.srt.distributed.device_communicators.pynccl")
    assert run_ranks(2, broadcast_over_sglangs_pynccl) == [([[0], [10], [20]], "pynccl")] * 2
