"""vLLM's own indexer, metadata builder and operator, put together on the CPU.

Its Triton kernels are interpreted. Its five CUDA kernels are written out here in plain PyTorch.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from bench.engines.tiny_model import CONFIG
from dsa_runtime import PagedKeyCache
from tests.adapters.engines.batches import FP8, HEADS, PAGES, K, padded

NAME, LAYER, UNTOUCHED = "model.layers.5.self_attn.indexer.k_cache", 5, 7
WIDTH = 64 * PAGES
# lengths, new tokens, draft tokens, rows of padding
STEPS = {
    "decode": ([300, 9, 130], [1, 1, 1], 0, 0),
    "decode, padded for a graph": ([300, 130, 0, 0], [1, 1, 0, 0], 0, 2),
    "two rows a request": ([300, 9, 41], [2, 2, 2], 1, 0),
    "two rows a request, padded": ([300, 41, 0], [2, 2, 0], 1, 2),
    "drafts laid flat": ([300, 9, 130], [3, 3, 3], 2, 0),
    "uneven drafts": ([300, 9, 130], [3, 1, 2], 2, 0),
    "prefill": ([70, 3, 180], [70, 3, 180], 0, 0),
    "cached prefixes": ([500, 64, 130], [20, 10, 66], 0, 0),
    "decodes, then prefills": ([300, 9, 130, 77], [1, 1, 30, 5], 0, 0),
    "drafts, then a prefill": ([300, 100, 130], [2, 2, 30], 1, 0),
}


def _keys(cache, table):
    pages = cache.flatten(1)[table]
    return pages[..., :8192].reshape(-1, 128), pages[..., 8192:].reshape(-1, 4)


def _scores(queries, weights, keys, scales):
    products = (queries.float() @ keys.view(FP8).float().T).relu()
    return (products * weights[:, :, None]).sum(1) * scales.view(torch.float32).flatten()


def _gather(cache, keys, scales, table, bounds):
    for own, start, end in zip(table, bounds, bounds[1:], strict=False):
        for into, each in zip((keys, scales), _keys(cache, own), strict=True):
            into.view(torch.uint8)[start:end] = each[: end - start]


def _prefill_logits(queries, keys, weights, starts, ends, width, logits_dtype):
    scores = _scores(queries[0], weights, *keys)
    return scores.gather(1, (starts[:, None] + torch.arange(width)).clamp(max=scores.shape[1] - 1))


def _decode_logits(queries, cache, weights, lengths, table, *_, **__):
    weights = weights.view(*queries[0].shape[:3])
    rows = zip(queries[0], weights, table, strict=False)
    return torch.cat([_scores(q, w, *_keys(cache, own)) for q, w, own in rows])


def _store(keys, cache, slots, *_):
    PagedKeyCache.wrap(cache, scale_format="ue8m0").store(keys, slots)


def _prefill_topk(logits, starts, ends, out, rows, _, __, k):
    out.fill_(-1)
    for row in range(rows):
        window = logits[row, starts[row] : ends[row]]
        out[row, : min(k, len(window))] = window.topk(min(k, len(window))).indices


@contextlib.contextmanager
def worker(group=None, drafts=0, ratio=1):
    """Yields the config. `group` is the tensor-parallel one."""
    from transformers import PretrainedConfig
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers import sparse_attn_indexer as module
    from vllm.models.glm5next.nvidia import sparse_indexer as pooled
    from vllm.utils import torch_utils
    from vllm.v1.worker import workspace

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.kernel_config.sparse_indexer_topk_backend = "torch"
    config.attention_config.sparse_mla_shard_q_min_tokens = 16
    config.attention_config.sparse_mla_prefill_workspace_factor = 5
    sizes = type("Config", (PretrainedConfig,), {"model_type": CONFIG["model_type"]})()
    vars(sizes).update(CONFIG, index_topk=K * ratio, index_n_heads=HEADS, num_hidden_layers=8)
    model = mock.MagicMock(max_model_len=WIDTH * ratio, hf_text_config=sizes)
    speculative = mock.Mock(num_speculative_tokens=drafts, enable_adaptive_verification=False)
    group = group or SimpleNamespace(world_size=1, rank_in_group=0)
    scorers = {"fp8_fp4_mqa_logits": _prefill_logits, "fp8_fp4_paged_mqa_logits": _decode_logits}
    with (
        set_current_vllm_config(config),
        mock.patch.object(config, "model_config", model),
        mock.patch.object(config, "speculative_config", speculative if drafts else None),
        mock.patch.object(parallel_state, "_TP", group),
        mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu"))),
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch("vllm.v1.attention.backends.mla.indexer.num_compute_units", return_value=132),
        mock.patch.object(torch_utils, "PIN_MEMORY", False),
        mock.patch.multiple(module, **scorers),
        mock.patch.multiple(pooled, **scorers, ops=module.ops, create=True),
        mock.patch.object(module.ops, "cp_gather_indexer_k_quant_cache", _gather),
        mock.patch.object(module.ops, "indexer_k_quant_and_cache", _store),
        mock.patch.object(module.ops, "top_k_per_row_prefill", _prefill_topk),
    ):
        yield config


def start(config, model, draft=None):
    """What a worker does, with `model` in place of the weights. Returns the worker."""
    from vllm.v1.worker.gpu_worker import Worker

    runner = SimpleNamespace(get_model=lambda: model, get_draft_model=lambda: draft)
    self = Worker.__new__(Worker)
    vars(self).update(model_runner=runner, device=torch.device("cpu"), vllm_config=config)
    self.load_model()
    return self


def make_layer(config, spare_columns=8, **options):
    """The module that calls the operator. Its buffer is wider than k, and holds an old step."""
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

    cache = SimpleNamespace(prefix=NAME, kv_cache=torch.empty(0))
    buffer = torch.full((256, K + spare_columns), UNTOUCHED, dtype=torch.int32)
    options = {"skip_k_cache_insert": True, **options}
    return SparseAttnIndexer(cache, 128, "ue8m0", K, 128, WIDTH, 4 * WIDTH, buffer, **options)


def build_step(config, requests, ratio=1, padding=0, shardq=False):
    """vLLM's metadata for `requests`. `padding` rows follow those of any empty requests."""
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.mla import indexer
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    spec = MLAAttentionSpec(
        block_size=64 * ratio,
        num_kv_heads=1,
        head_size=132,
        dtype=torch.uint8,
        max_tp_shards=1,
        tokens_per_state=ratio,
    )
    builder = indexer.DeepseekV32IndexerMetadataBuilder(
        spec, [NAME], config, requests.device, block_table_width=PAGES
    )
    builder.use_shardq = shardq
    bounds = torch.nn.functional.pad(requests.new.cumsum(0), (1, 0)).int()
    last = requests.windows - 1
    slots = requests.table[requests.owners, last // 64].long() * 64 + last % 64
    common = CommonAttentionMetadata(
        query_start_loc=bounds,
        query_start_loc_cpu=bounds.cpu(),
        seq_lens=requests.lengths.int(),
        seq_lens_cpu_upper_bound=requests.lengths.int().cpu(),
        num_reqs=len(requests.new),
        num_actual_tokens=len(slots) + padding,
        max_query_len=int(requests.new.max()),
        max_seq_len=int(requests.lengths.max()),
        block_table_tensor=requests.table,
        slot_mapping=padded(slots, padding, -1),
    )
    return builder.build(0, common)


def run_step(layer, requests, step, padding=0, keys=None, attention=None):
    """Through the operator. Returns the rows of the buffer that the step has, k wide."""
    from vllm.forward_context import ForwardContext, override_forward_context

    steps = step and {NAME: step, "attention": attention}
    layer.k_cache.kv_cache = requests.pages.view(-1, 64, 132)
    queries, weights = (padded(each, padding) for each in requests.inputs)
    with override_forward_context(ForwardContext({}, steps, {})):
        layer.forward_cuda(torch.empty(len(queries), 1), queries, keys, weights)
    return layer.topk_indices_buffer[: len(queries), :K]


def model_of(*layers, heads=HEADS):
    holders = [torch.nn.Module() for _ in layers]
    for holder, layer in zip(holders, layers, strict=True):
        holder.indexer_op, holder.n_head = layer, heads
    return torch.nn.Sequential(*holders)
