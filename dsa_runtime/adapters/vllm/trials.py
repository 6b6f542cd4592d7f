"""The start-up trials for an untested vLLM release. Each function here is a `plugin.Trial`."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dsa_runtime.adapters.engines.trial_batches import TrialData, TrialStep
from dsa_runtime.adapters.finding import find
from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import PAGE_TOKENS

_NAME = "dsa_runtime.trial.0.indexer.k_cache"
_K = 512  # a size that all of vLLM's top-k kernels take


class Sizes(NamedTuple):
    """The sizes of one layer's indexer. `k` counts keys, which may be pooled."""

    heads: int
    head_size: int
    k: int
    tokens_per_key: int = 1


def topk(config: Any, device: torch.device) -> Iterator[str]:
    """The top-k that the user has configured, on random scores."""
    backend = config.kernel_config.sparse_indexer_topk_backend
    selector = find("vllm.model_executor.layers.indexer_topk:get_indexer_topk")(backend)
    data = TrialData(_K, 1, sys.maxsize, 3, device)
    lengths, width = data.ints(data.lengths), 4 * _K
    for name, rows_each in {"decode": 1, "draft": 2}.items():
        rows = rows_each * len(lengths)
        out = lengths.new_full((rows, _K), -1)
        selector(data.random(rows, width), lengths[:, None], rows_each, out, _K, max(data.lengths))
        yield name
    for starts in (None, data.ints([0, 8, 64])):
        ends, out = lengths if starts is None else starts + lengths, lengths.new_full((3, _K), -1)
        selector.forward_prefill(data.random(len(ends), width), starts, ends, out, _K)
        yield "prefill"


def qwen_topk(device: torch.device) -> Iterator[str]:
    select = find("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer:_topk")
    data, scratch = TrialData(_K, 1, sys.maxsize, 3, device), torch.zeros(2**20, dtype=torch.uint8)
    lengths = data.ints(data.lengths)
    for name in ("decode", "prefill"):
        scores, out = data.random(len(lengths), 4 * _K), lengths.new_full((len(lengths), _K), -1)
        select(scores, lengths, 4 * _K, 4, out, scratch.to(device), "auto", name == "prefill")
        yield name


def scorer(target: str, sizes: Sizes, config: Any, device: torch.device) -> Iterator[str]:
    """Calls `target` with metadata that vLLM's builder makes, over a small cache of our own."""
    heads, head_size, k, ratio = sizes
    limits = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    data, context = TrialData(k, ratio, *limits, device), find("vllm.forward_context")
    shape = data.pages, PAGE_TOKENS, FP8_KEYS.token_bytes
    data.fill(pages := torch.empty(shape, dtype=torch.uint8, device=device), head_size)
    builder, width = _builder(data, ratio, config), data.page_table.shape[1] * PAGE_TOKENS
    for step in data.steps(1 + config.num_speculative_tokens):
        rows = sum(step.new)
        queries, weights = data.queries(rows, heads, head_size)
        keys = data.keys(rows, head_size).bfloat16()
        arguments: dict[str, Any] = {
            "hidden_states": keys,
            "k_cache_prefix": _NAME,
            "kv_cache": pages,
            "q_quant": queries,
            "q_scale": None,
            "k": keys,
            "weights": weights,
            "quant_block_size": head_size,
            "scale_fmt": "ue8m0",
            "head_dim": head_size,
            "total_seq_lens": len(step.lengths) * width,
        }
        if target.endswith("kpool"):
            columns = -(-((k + 1) * ratio - 1) // 128) * 128  # as the model allocates its buffer
            arguments |= {"topk_tokens": k * ratio, "max_pool_len": width, "index_kpool": ratio}
            arguments |= {"positions": data.ints(step.positions, torch.int64)}
            arguments |= {"skip_k_cache_insert": True}
        else:
            # The engine's side stores the step's keys, so ours differs if it has not stored them.
            columns = k
            arguments |= {"topk_tokens": k, "max_model_len": width}
            arguments |= {"skip_k_cache_insert": ratio > 1, "dense_mha_metadata_layer_name": ""}
            arguments |= {"use_pcp": False, "pcp_shard_decode_requests": False}
        buffer = torch.zeros(rows, columns, dtype=torch.int32, device=device)
        metadata = {_NAME: builder.build(0, _common_metadata(data, step, ratio))}
        with context.override_forward_context(context.ForwardContext({}, metadata, {})):
            find(target)(topk_indices_buffer=buffer, **arguments)
        yield step.name


def _builder(data: TrialData, ratio: int, config: Any) -> Any:
    spec = find("vllm.v1.kv_cache_interface:MLAAttentionSpec")(
        block_size=PAGE_TOKENS * ratio,
        num_kv_heads=1,
        head_size=FP8_KEYS.token_bytes,
        dtype=torch.uint8,
        max_tp_shards=1,
        tokens_per_state=ratio,
    )
    kind = find("vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadataBuilder")
    builder = kind(spec, [_NAME], config, data.device, block_table_width=data.page_table.shape[1])
    builder.use_shardq = False
    return builder


def _common_metadata(data: TrialData, step: TrialStep, ratio: int) -> Any:
    bounds, lengths = data.ints([0, *itertools.accumulate(step.new)]), data.ints(step.lengths)
    positions, page = data.ints(step.positions, torch.int64), PAGE_TOKENS * ratio
    pages = data.page_table[data.ints(step.owners), positions // page]
    return find("vllm.v1.attention.backend:CommonAttentionMetadata")(
        query_start_loc=bounds,
        query_start_loc_cpu=bounds.cpu(),
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths.cpu(),
        num_reqs=len(lengths),
        num_actual_tokens=len(positions),
        max_query_len=max(step.new),
        max_seq_len=max(step.lengths),
        block_table_tensor=data.page_table,
        slot_mapping=pages * page + positions % page,
    )
