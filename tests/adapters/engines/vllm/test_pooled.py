"""Our indexer inside vLLM's GLM-5.3-Flash, and our top-k inside its other pooling models."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench.engines.launching import advertise_entry_points
from dsa_runtime.reference import reference_topk
from tests.adapters.engines import installed
from tests.adapters.engines.batches import (
    K,
    Requests,
    Scored,
    Seen,
    bare,
    padded,
    small,
    tied_scores,
)
from tests.adapters.engines.vllm.modules import (
    LAYER,
    NAME,
    STEPS,
    UNTOUCHED,
    WIDTH,
    build_step,
    start,
    worker,
)
from tests.comm.engine import coordinator
from tests.ranks import run_ranks
from tests.selection_checks import ints
from tests.topk.backend_checks import assert_same_sets, tie_free

RATIO = 4
COLUMNS = (K + 1) * RATIO - 1


def glm_layer(stores=False, device="cpu"):
    from vllm.models.glm5next.common.attention import Indexer
    from vllm.models.glm5next.nvidia.sparse_indexer import SparseAttnIndexerKpool

    cache = SimpleNamespace(prefix=NAME, kv_cache=torch.empty(0))
    tail = SimpleNamespace(prefix="tail", kv_cache=torch.empty(0))
    buffer = torch.full((256, COLUMNS + 5), UNTOUCHED, dtype=torch.int32, device=device)
    layer = bare(Indexer, n_head=32, index_kpool=RATIO)
    layer.indexer_op = SparseAttnIndexerKpool(
        cache, 128, "ue8m0", K * RATIO, 128, WIDTH, 4 * WIDTH, buffer, not stores, False, tail
    )
    return layer


def run_glm(layer, requests, step, padding=0, page=64):
    """Returns the rows of the buffer that the step has."""
    from vllm.forward_context import ForwardContext, override_forward_context

    op, rows = layer.indexer_op, len(requests.owners) + padding
    op.k_cache.kv_cache = requests.pages.view(-1, page, 132)
    queries, weights = (padded(each, padding) for each in requests.inputs)
    keys, positions = weights.new_zeros(rows, 128), padded(requests.tokens - 1, padding, -1)
    pooling = {"gate_score": keys, "compress_ape": keys[:RATIO], "index_kpool": RATIO}
    with override_forward_context(ForwardContext({}, {NAME: step, "tail": step}, {})):
        op.forward_cuda(keys, queries, keys, weights, positions=positions, **pooling)
    assert op.topk_indices_buffer[rows:].eq(UNTOUCHED).all()
    assert op.topk_indices_buffer[:rows, COLUMNS:].eq(-1).all()
    return op.topk_indices_buffer[:rows, :COLUMNS]


@pytest.fixture
def on_cuda():
    """vLLM leaves GLM's short decodes out of the scoring only there, and we rely on that."""
    from vllm.models.glm5next.nvidia import sparse_indexer

    platform = mock.Mock(wraps=sparse_indexer.current_platform, is_cuda_alike=lambda: True)
    with mock.patch.object(sparse_indexer, "current_platform", platform):
        yield


@pytest.mark.parametrize("scorer", ["native", "engine"])
@pytest.mark.parametrize("name", [*STEPS, "no whole group"])
def test_glm_flash_selects_the_same_whoever_scores(native, on_cuda, monkeypatch, name, scorer):
    lengths, new, drafts, padding = STEPS.get(name, ([3, 2], [3, 2], 0, 0))
    requests, scored = Requests(lengths, new, RATIO), Scored(monkeypatch)
    native(scorer=scorer, plugin="strict").indexers.observer = seen = Seen()
    with worker(drafts=drafts, ratio=RATIO) as config:
        start(config, layer := glm_layer())
        step = build_step(config, requests, RATIO, padding)
        found = run_glm(layer, requests, step, padding)
    assert torch.equal(found, padded(requests.expanded(), padding, -1))
    assert bool(scored.pairs) == (scorer == "native" and name in STEPS)
    keys = padded(requests.positions(), padding, -1).tolist()
    assert seen == [(LAYER, keys)] * (scorer == "native"), "what a recorder gets"


@pytest.mark.gpu
@pytest.mark.parametrize("name", STEPS)
def test_glm_flash_selects_the_same_on_a_gpu(native, name):
    lengths, new, drafts, padding = STEPS[name]
    requests = Requests(lengths, new, RATIO)
    native(plugin="strict")
    with worker(drafts=drafts, ratio=RATIO) as config:
        start(config, layer := glm_layer(device="cuda"))
        step = build_step(config, moved := requests.on("cuda"), RATIO, padding)
        found = run_glm(layer, moved, step, padding)
    assert torch.equal(found.cpu(), padded(requests.expanded(), padding, -1))


def test_vllm_stores_glms_keys_as_it_would_without_us(native, on_cuda):
    from vllm.models.glm5next.nvidia.sparse_indexer import kpool_ops

    requests, calls = Requests([300, 900, 600], [1, 1, 60], RATIO), []
    kernels = "compress_and_write_cache seed_tail_cache decode_update_and_maybe_write_cache_batched"
    native()
    for ours in (False, True):
        writes = mock.Mock()
        each = {f"kpool_{name}": getattr(writes, name) for name in kernels.split()}
        with worker(ratio=RATIO) as config, mock.patch.multiple(kpool_ops, **each):
            layer = glm_layer(stores=True)
            if ours:
                start(config, layer)
            run_glm(layer, requests, build_step(config, requests, RATIO))
        assert [call[0] for call in writes.mock_calls] == kernels.split()
        calls.append([[*call.args, *call.kwargs.values()] for call in writes.mock_calls])
    torch.testing.assert_close(*calls, rtol=0, atol=0)


def test_glms_smaller_pages_are_left_to_vllm_with_a_warning(native, caplog):
    from vllm.models.glm5next.nvidia import sparse_indexer

    from dsa_runtime.adapters.vllm import pooled_indexer

    requests, stock = Requests([300], [1], RATIO), sparse_indexer.sparse_attn_indexer_kpool
    theirs = mock.create_autospec(stock)
    native()
    pooled_indexer._warn_of_pages.cache_clear()
    with (
        worker(ratio=RATIO) as config,
        mock.patch.object(sparse_indexer, "sparse_attn_indexer_kpool", theirs),
    ):
        start(config, layer := glm_layer())
        layer.indexer_op.topk_indices_buffer[:1] = -1
        run_glm(layer, requests, build_step(config, requests, RATIO), page=32)
    assert theirs.call_args.args[13] is layer.indexer_op.topk_indices_buffer
    assert "a page holds 32 keys, so after all vLLM scores" in caplog.text


BUSY = [1300, 900, 2000, 1200], [1, 1, 40, 24], RATIO


def on_two_ranks(rank, folder):
    """For each mode, the pairs that our scorer saw here, without ShardQ and with it."""
    os.environ.update(DSA_RUNTIME_PLUGIN="1", DSA_RUNTIME_SCORER="native")
    sys.path.insert(0, folder)
    installed.interpret_triton()
    installed.let_torchvision_import()
    dist.init_process_group("gloo")
    group, work, patches = coordinator(dist.group.WORLD), {}, pytest.MonkeyPatch()
    from vllm.models.glm5next.nvidia import sparse_indexer
    from vllm.v1.worker.gpu_worker import Worker

    platform = mock.Mock(wraps=sparse_indexer.current_platform, is_cuda_alike=lambda: True)
    patches.setattr(sparse_indexer, "current_platform", platform)
    patches.setattr(Worker, "load_model", lambda self: None)
    scored, requests = Scored(patches), Requests(*BUSY)
    for sync in ("sharded", "broadcast"):
        os.environ["DSA_RUNTIME_SYNC"] = sync
        with installed.restoring_vllm(), worker(group, ratio=RATIO) as config:
            installed.load_vllm_plugins_again()
            start(config, layer := glm_layer())
            for shardq in (False, True):
                scored.pairs, step = 0, build_step(config, requests, RATIO, shardq=shardq)
                own = step.prefill.shardq_gather_indices if shardq else torch.arange(66)
                found = run_glm(layer, requests, step)
                assert torch.equal(found[: len(own)], requests.expanded()[own]), sync
                work[sync, shardq] = scored.pairs
    return work


def test_the_sync_modes_divide_glms_work_and_leave_shardq_alone(tmp_path):
    installed.skip_without("vllm")
    folder = advertise_entry_points(tmp_path)
    first, second = run_ranks(2, on_two_ranks, folder, seconds=280)
    whole = int(Requests(*BUSY).windows.sum())
    assert (first["broadcast", False], second["broadcast", False]) == (whole, 0)
    assert max(first["sharded", False], second["sharded", False]) < 0.65 * whole
    assert first["broadcast", True] + second["broadcast", True] == whole


@pytest.fixture
def attach(native, caplog):
    """Starts vLLM with a model of one layer."""

    def load(layer):
        start(config, layer)
        assert f"{type(layer).__name__} in 1 layer: the engine scores and we select" in caplog.text

    native(plugin="strict")
    with worker() as config:
        yield load


@pytest.mark.parametrize("decode", [False, True])
def test_v41s_candidate_blocks_break_ties_by_position(attach, decode):
    from vllm.model_executor.kernels.attention.dsa import candidate_blocks
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.models.deepseek_v41.attention import DeepseekV4Indexer
    from vllm.models.deepseek_v41.nvidia.specialized_decode.attention import candidate_topk

    scores, lengths, _ = tied_scores([300, 9, 130])
    found = torch.empty(3, 6, dtype=torch.int32)
    with installed.as_if_on_a_gpu():
        op = bare(SparseAttnIndexer, k_cache=SimpleNamespace(prefix=NAME))
        attach(bare(DeepseekV4Indexer, indexer_op=op))
        if decode:
            candidate_topk.select_candidate_blocks_cooperative(scores, lengths, 8, found)
        else:
            candidate_blocks.select_candidate_blocks(scores, None, lengths, 6, 8, found)
    scores.masked_fill_(torch.arange(304) >= lengths[:, None], -torch.inf)
    best = scores.view(3, -1, 8).amax(2)
    assert torch.equal(found, reference_topk(best, (lengths + 7) // 8, 6, keep_last=1))


def test_qwen_selects_its_groups_with_us(attach):
    from vllm.models.qwen4_exp.nvidia.ops.qsa_indexer import qsa_select_paged_decode
    from vllm.models.qwen4_exp.nvidia.qsa_indexer import QSAIndexer

    attach(bare(QSAIndexer))
    requests = Requests([1200, 9, 500], [1, 1, 1], RATIO, heads=4)
    requests.weights, requests.scales = requests.weights**0, requests.scales**0
    found, lengths = torch.empty(3, K, dtype=torch.int32), requests.windows.int()
    queries, keys = requests.queries.half(), requests.keys.half()[:, :, None]
    qsa_select_paged_decode(queries, keys, requests.table, lengths, K * RATIO, RATIO, 1, found)
    assert torch.equal(found, requests.positions())


@pytest.mark.gpu
@pytest.mark.parametrize("prefill", [False, True])
def test_qwens_own_kernel_selects_the_same_sets(attach, prefill):
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer
    from vllm.models.qwen4_exp.nvidia.qsa_indexer import QSAIndexer

    scores, lengths = tie_free(4, 4096).cuda(), ints(4096, 9, 513, 2000).int().cuda()
    theirs, ours = torch.full((2, 4, 512), UNTOUCHED, dtype=torch.int32, device="cuda")
    scratch = torch.zeros(2**20, dtype=torch.uint8, device="cuda")
    (stock := qsa_indexer._topk)(scores, lengths, 2048, RATIO, theirs, scratch, "auto", prefill)
    attach(bare(QSAIndexer))
    assert qsa_indexer._topk is not stock
    qsa_indexer._topk(scores, lengths, 2048, RATIO, ours, scratch, "auto", prefill)
    assert_same_sets(ours, theirs)


def test_hy4_flash_takes_our_groups_and_then_its_own(attach):
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk
    from vllm.models.hy_v4_flash.nvidia.compressed_indexer import FlashCompressedIndexer
    from vllm.models.hy_v4_flash.nvidia.indexpool_ops import select_expand_groups

    attach(bare(FlashCompressedIndexer))
    positions, found = torch.tensor([1201, 9, 0, 523]).int(), torch.empty(4, 64, dtype=torch.int32)
    scores, visible, live = small(1, 5, 4, 320), positions // RATIO, torch.ones(4, dtype=torch.bool)
    select_expand_groups(
        scores, visible, 15, positions, live, RATIO, found, get_indexer_topk("auto")
    )
    for row, groups in enumerate(reference_topk(scores, visible, 15).tolist()):
        kept = [*groups, int(visible[row])]
        tokens = [token for token in range(positions[row] + 1) if token // RATIO in kept]
        assert found[row].tolist() == tokens + [-1] * (64 - len(tokens))
