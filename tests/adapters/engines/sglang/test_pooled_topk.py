"""Our top-k inside SGLang's DeepSeek V4.1, Qwen and HY4-Flash, whose keys SGLang scores."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dsa_runtime import DSAError
from dsa_runtime.reference import reference_topk
from tests.adapters.engines.batches import K, Requests, bare, tied_scores
from tests.adapters.engines.sglang.modules import LAYER, STEPS, Step, server, start

LENGTHS = [300, 9, 0, 130]


@pytest.fixture
def attach(native, caplog):
    """Starts SGLang with a model of one layer."""

    def load(layer):
        start(layer)
        assert f"{type(layer).__name__} in 1 layer: the engine scores and we select" in caplog.text
        return layer

    native(plugin="strict")
    with server():
        yield load


@pytest.fixture(params=["sgl-kernel", "flashinfer"])
def selector(attach, request):
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
    from sglang.srt.layers.attention.dsv4.dsv41_sparse import DeepseekV41Indexer
    from sglang.srt.layers.attention.dsv4.v41_indexer.selector import TopKSelector

    attach(bare(DeepseekV41Indexer))
    return TopKSelector(DSATopKBackend(request.param), "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_selection_of_v41_is_ours(selector, dtype):
    scores, lengths, positions = tied_scores(LENGTHS, dtype=dtype)
    table, out = Requests(LENGTHS, [1] * 4).table, torch.empty_like(positions)
    selector.raw(scores, lengths, out=out.fill_(7), plan=object())
    assert torch.equal(out, positions)
    for offsets in (None, lengths * 2):
        selector.ragged(scores, lengths, out=out.fill_(7), offsets=offsets)
        assert torch.equal(out, reference_topk(scores, lengths, K, offsets=offsets))
    for v2 in (False, True):
        step = SimpleNamespace(compressed_seq_lens=lengths, page_table=table, topk_metadata=None)
        step.compressed_page_size, step.use_topk_v2 = 64, v2
        selector.paged_from_metadata(scores, step, out.fill_(7))
        assert torch.equal(out, reference_topk(scores, lengths, K, page_table=table))
    blocks = torch.arange(4 * 38).view(4, 38).int()
    outputs = [(each, torch.empty_like(out)) for each in (blocks, blocks * 3)]
    selector.sparse(scores, lengths, outputs)
    for each, found in outputs:
        assert torch.equal(found, reference_topk(scores, lengths, K, page_table=each, page_size=8))


def test_v41s_decode_with_deep_select_is_ours(selector):
    from sglang.srt.layers.attention.dsv4.v41_indexer import full_topk

    scores, lengths, out = tied_scores(LENGTHS, dtype=torch.bfloat16)
    table = Requests(LENGTHS, [1] * 4).table
    full_topk.topk_page_transform(
        scores, K, page_table=table, page_size=64, end=lengths, output_idx=out
    )
    assert torch.equal(out, reference_topk(scores, lengths, K, page_table=table))


def test_v41s_candidate_blocks_break_ties_by_position(selector):
    from sglang.kernels.ops.attention.dsv4.candidate_blocks import select_candidate_block_ids

    scores, lengths, _ = tied_scores([300, 9, 130])
    scores.masked_fill_(torch.arange(304) >= lengths[:, None], -torch.inf)
    found = select_candidate_block_ids(scores, lengths[:, None], 6, 8, selector.dense)
    best = scores.view(3, -1, 8).amax(2)
    expected = reference_topk(best, (lengths + 7) // 8, 6, keep_last=1)
    assert torch.equal(selector.order_candidates(found), expected)


def test_qwen_selects_its_groups_with_us(attach):
    from sglang.kernels.ops.attention import fast_topk
    from sglang.srt.layers.attention.qsa import mqa
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

    sizes = {"block_topk": K, "token_topk": 4 * K, "compress_ratio": 4, "index_n_heads": 4}
    layer, requests = attach(bare(QSAIndexer, **sizes)), Requests([1200, 9, 500], [1] * 3, 4, 4)
    queries, keys, lengths = requests.queries.bfloat16(), requests.keys.bfloat16(), requests.windows
    paged = queries, keys[:, :, None], requests.table, lengths, 512
    expected = reference_topk(mqa.torch_qsa_mqa_decode(*paged), lengths, K)
    rows = requests.tokens - 1, requests.tokens
    assert torch.equal(layer.select_decode_tokens(*paged, *rows, True), expected)

    packed, starts = keys[requests.table].view(-1, 1, 128), torch.arange(3) * 512
    found = layer.select_prefill_tokens(
        queries, packed, starts, starts + lengths, *rows, defer_expansion=True
    )
    assert torch.equal(found, expected)
    # On a GPU, its decode calls this kernel instead.
    scores, lengths, positions = tied_scores(LENGTHS)
    assert torch.equal(fast_topk.fast_topk(scores, lengths, topk=K, row_starts=None), positions)


@pytest.mark.parametrize("name", ["decode", "verify", "cached prefixes"])
def test_hy4_flash_takes_our_groups_and_then_its_own(attach, name):
    from sglang.srt.models import hunyuan_v4_flash as model

    mode, *sizes = STEPS[name]
    requests, budget = Requests(*sizes), 15
    layer = bare(model.FlashIndexPool, ratio=4, group_budget=budget, index_topk=64, layer_id=LAYER)
    step, rows = Step(requests, mode), len(requests.owners)
    # A group's key lies in the slot of its first token. The interpreter has no bfloat16 products.
    scores = requests.scores()[:, ::4].contiguous()
    visible = (requests.tokens - 1) // 4
    scores.masked_fill_(torch.arange(128) >= visible[:, None], -torch.inf)

    def score(*given, lengths=None):
        if lengths is not None:
            lengths.copy_(visible)
        return scores[:, : given[-1]]

    attach(layer)
    with step.running(), mock.patch.object(model.indexpool_kernels, "indexpool_logits", score):
        layout = model._RowLayout(step.batch, step.metadata, rows)
        found = layer._select(layout, *requests.inputs, decode=mode != "EXTEND")
    slots = requests.token_slots[requests.owners]
    for row, groups in enumerate(reference_topk(scores, visible, budget).tolist()):
        kept = [*groups, int(visible[row])]
        tokens = [token for token in range(requests.tokens[row]) if token // 4 in kept]
        assert found[row].tolist() == slots[row, tokens].tolist() + [-1] * (64 - len(tokens))


def test_a_changed_kernel_is_left_alone_and_strict_stops(native, monkeypatch):
    from sglang.srt.layers.attention.qsa import kernel
    from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

    newer = mock.create_autospec(lambda logits, row_starts, row_ends, topk, mask: None)
    monkeypatch.setattr(kernel, "qsa_fast_topk", newer)
    native(plugin="strict")
    with server(), pytest.raises(DSAError, match=r"(?s)cannot attach.*qsa_fast_topk takes"):
        start(bare(QSAIndexer))
    assert kernel.qsa_fast_topk is newer
