"""Our indexer inside SGLang's DeepSeek V4 and GLM-5.3-Flash layers."""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench.engines.launching import advertise_entry_points
from tests.adapters.engines import installed
from tests.adapters.engines.batches import HEADS, K, Requests, Scored, Seen, padded
from tests.adapters.engines.sglang.modules import LAYER, STEPS, Step, server, start
from tests.ranks import run_ranks

RATIO = 4


def v4_layer():
    from sglang.srt.layers.attention.dsv4 import indexer

    sizes = {"hidden_size": 16, "q_lora_rank": 16, "qk_rope_head_dim": 64}
    config = SimpleNamespace(index_n_heads=HEADS, index_head_dim=128, index_topk=K, **sizes)
    with mock.patch.object(indexer, "Compressor"):
        return indexer.C4Indexer(config, LAYER, None)


def run_v4(layer, requests, mode, padding=0, raw=False, graph=False, topk=None):
    """SGLang's own layer and method. Its CUDA kernels make the queries, so those are given.

    Returns the attention's metadata.
    """
    from sglang.kernels.ops.attention.dsv4.attn_metadata_kernels import BuildPageTablePositions
    from sglang.srt.environ import envs
    from sglang.srt.layers.attention.deepseek_v4_backend import DSV4Metadata
    from sglang.srt.layers.attention.dsv4 import indexer
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    rows, count = len(requests.owners), len(requests.new)
    built = BuildPageTablePositions.execute(
        req_to_token=requests.token_slots,
        req_pool_indices_repeated=padded(requests.owners, padding),
        seq_lens_casual=padded(requests.tokens, padding, 1),
        max_seq_len=int(requests.lengths.max()),
        page_size=256,
        swa_window=128,
    )
    out = torch.full((rows + padding, K), 7, dtype=torch.int32, device=requests.device)
    core = SimpleNamespace(
        positions=built.positions_casual,
        c4_sparse_page_indices=out,
        c4_sparse_raw_indices=out.clone() if raw else None,
    )
    batch = ForwardBatch(
        ForwardMode[mode],
        count,
        *[None] * 5,
        extend_seq_lens=requests.new.int(),
        extend_seq_lens_cpu=requests.new.tolist(),
    )
    queries, weights = (padded(each, padding) for each in requests.inputs)
    layer.compute_q = lambda *_: (queries, weights[:, :, None])
    backend = indexer.C4IndexerBackendMixin()
    backend.hisparse_coordinator, backend.forward_indexer_compressor = None, mock.Mock()
    backend.dsa_topk_backend = indexer.DSATopKBackend(topk or "sgl-kernel")
    backend.token_to_kv_pool = mock.MagicMock()
    backend.token_to_kv_pool.get_index_k_with_scale_buffer.return_value = requests.pages
    with envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.override(True):
        lengths = built.seq_lens_casual // RATIO
        step = indexer.PagedIndexerMetadata(256, 64, built.page_table, lengths, False, False, graph)
        backend.forward_metadata = DSV4Metadata(core, step)
        hidden = torch.zeros(rows + padding, 16, dtype=torch.bfloat16, device=requests.device)
        layer.to(requests.device)(hidden, hidden, batch, backend)
    assert backend.forward_indexer_compressor.call_count == (mode != "IDLE")
    return core


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("scorer", ["native", "engine"])
@pytest.mark.parametrize("name", STEPS)
def test_v4_selects_the_same_whoever_scores(native, monkeypatch, caplog, name, scorer, raw):
    mode, lengths, new = STEPS[name]
    requests, scored = Requests(lengths, new, RATIO), Scored(monkeypatch)
    native(scorer=scorer, plugin="strict")
    with server():
        start(layer := v4_layer())
        for graph in (False, True):
            found = run_v4(layer, requests, mode, 2, raw, graph)
            assert torch.equal(found.c4_sparse_page_indices, padded(requests.slots(), 2, -1))
            if raw:
                assert torch.equal(found.c4_sparse_raw_indices[:-2], requests.positions())
    assert bool(scored.pairs) == (scorer == "native")
    assert ("C4Indexer in 1 layer: we score" in caplog.text) == (scorer == "native")


def test_sglangs_capture_of_v4_holds_our_entries(native, monkeypatch):
    from sglang.srt.state_capturer import indexer_topk

    native()
    capturer, requests = mock.Mock(), Requests([300, 500], [1, 1], RATIO)
    monkeypatch.setattr(indexer_topk, "get_global_indexer_capturer", lambda: capturer)
    with server():
        start(layer := v4_layer())
        found = run_v4(layer, requests, "DECODE")
    assert torch.equal(found.c4_sparse_page_indices, requests.slots())
    assert torch.equal(capturer.capture.call_args.args[1], requests.positions())


def glm_layer():
    from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool

    config = SimpleNamespace(
        index_kpool=RATIO, index_kpool_always_select_tail=True, index_kpool_compress=True
    )
    sizes = 16, HEADS, 128, 0, K * RATIO, 16, 2048, 1e4
    return IndexerKPool(*sizes, LAYER, "ue8m0", skip_rope=True, config=config)


@contextlib.contextmanager
def in_plain_torch(layer):
    """Inside, SGLang scores `layer` with its own plain PyTorch scorers."""
    from sglang.srt.layers.attention.dsa import dsa_indexer_kpool, utils

    in_torch = SimpleNamespace(
        fp8_mqa_logits=lambda *given, clean_logits: utils._fp8_mqa_logits_torch(*given),
        fp8_paged_mqa_logits=utils._fp8_paged_mqa_logits_torch,
        get_paged_mqa_logits_metadata=mock.Mock(),
    )
    layer.sm_count = 132
    with (
        mock.patch.object(dsa_indexer_kpool, "deep_gemm", in_torch, create=True),
        mock.patch.object(dsa_indexer_kpool.capture_mode, "is_capture_mode", True),  # one chunk
    ):
        yield


def run_glm(layer, step, padding=0):
    """What `IndexerKPool.forward_cuda` does once it has the queries and has stored the keys."""
    queries, weights = (padded(each, padding) for each in step.requests.inputs)
    prefills = step.batch.forward_mode.is_extend_without_speculative()
    method = layer._get_topk_ragged_kpool_plan if prefills else layer._get_topk_paged
    with step.running(), in_plain_torch(layer):
        return method(step.batch, LAYER, queries, weights[:, :, None], step.metadata)


def glm_expects(form, requests):
    tokens = requests.expanded()
    starts = (requests.lengths.cumsum(0) - requests.lengths)[requests.owners, None]
    slots = requests.token_slots[requests.owners[:, None], tokens]
    mapped = {"positions": tokens, "offsets": tokens + starts, "slots": slots}[form]
    return mapped.int().masked_fill(tokens < 0, -1)


@pytest.mark.parametrize("scorer", ["native", "engine"])
@pytest.mark.parametrize("name", [*STEPS, "no whole group"])
def test_glm_flash_selects_the_same_whoever_scores(native, monkeypatch, name, scorer):
    mode, lengths, new = STEPS.get(name, ("EXTEND", [3, 2], [3, 1]))
    requests, scored = Requests(lengths, new, RATIO), Scored(monkeypatch)
    native(scorer=scorer, plugin="strict")
    with server():
        start(layer := glm_layer())
        for form in ["slots", "positions"] + ["offsets"] * (mode in ("EXTEND", "MIXED")):
            monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", str(form != "positions"))
            found = run_glm(layer, Step(requests, mode, ragged=form == "offsets"), 2)
            assert torch.equal(found, padded(glm_expects(form, requests), 2, -1)), form
    assert bool(scored.pairs) == (scorer == "native" and name in STEPS)


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_v4_and_glm_flash_show_the_recorder_the_keys_that_they_map(native, name, observed, device):
    mode, lengths, new = STEPS[name]
    requests, seen = Requests(lengths, new, RATIO), Seen()
    native(plugin="strict").indexers.observer = seen if observed else None
    with server():
        start(torch.nn.Sequential(v4 := v4_layer(), glm := glm_layer()))
        found = run_v4(v4, requests.on(device), mode, 2).c4_sparse_page_indices
        assert torch.equal(found.cpu(), padded(requests.slots(), 2, -1))
        found = run_glm(glm, Step(requests.on(device), mode), 2)
        assert torch.equal(found.cpu(), padded(glm_expects("slots", requests), 2, -1))
    keys = requests.positions().tolist()
    assert [(layer, rows[: len(keys)]) for layer, rows in seen] == [(LAYER, keys)] * 2 * observed


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"enable_deepseek_v4_fp4_indexer": True}, "we select (the keys are mxfp4)"),
        ({"enable_hisparse": True}, "we select (HiSparse"),
    ],
)
def test_start_up_says_why_sglang_scores(native, caplog, arguments, said):
    native()
    with server(**arguments):
        start(v4_layer())
    assert said in caplog.text


BUSY = [1300, 900, 2000, 1200], [1, 1, 40, 24], RATIO


def on_two_ranks(rank, folder):
    """For each mode, the pairs that our scorer saw here."""
    os.environ.update(DSA_RUNTIME_PLUGIN="1", DSA_RUNTIME_SCORER="native")
    sys.path.insert(0, folder)
    installed.interpret_triton()
    installed.let_torchvision_import()
    from sglang.srt.distributed.parallel_state import init_model_parallel_group
    from sglang.srt.plugins import load_plugins

    dist.init_process_group("gloo")
    group = init_model_parallel_group([[0, 1]], 0, "gloo", False, False, False)
    scored, work, requests = Scored(pytest.MonkeyPatch()), {}, Requests(*BUSY)
    for sync in ("broadcast", "sharded"):
        os.environ["DSA_RUNTIME_SYNC"], scored.pairs = sync, 0
        with installed.restoring_sglang(), server(group):
            load_plugins()
            start(torch.nn.Sequential(v4 := v4_layer(), glm := glm_layer()))
            assert run_v4(v4, requests, "IDLE").c4_sparse_page_indices.eq(7).all()
            found = run_v4(v4, requests, "MIXED").c4_sparse_page_indices
            assert torch.equal(found, requests.slots()), sync
            found = run_glm(glm, Step(requests, "MIXED"))
            assert torch.equal(found, glm_expects("slots", requests)), sync
            work[sync] = scored.pairs
    return work


def test_the_sync_modes_divide_the_work(tmp_path):
    installed.skip_without("sglang")
    folder = advertise_entry_points(tmp_path)
    first, second = run_ranks(2, on_two_ranks, folder, seconds=280)
    whole = 2 * int(Requests(*BUSY).windows.sum())
    assert (first["broadcast"], second["broadcast"]) == (whole, 0)
    assert max(first["sharded"], second["sharded"]) < 0.65 * whole
