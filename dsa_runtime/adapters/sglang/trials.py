"""The start-up trials for an untested SGLang release. Each function here is a `plugin.Trial`."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.trial_batches import TrialData, TrialStep
from dsa_runtime.adapters.finding import find
from dsa_runtime.cache.key_format import PAGE_TOKENS

_EXECUTOR = "sglang.srt.model_executor"
_KERNELS = "sglang.kernels.ops.attention"
_ATTENTION = "sglang.srt.layers.attention"
_MODES = {"prefill": "EXTEND", "decode": "DECODE", "draft": "TARGET_VERIFY"}
_POOLED_K, _POOLED_TOKENS = 512, 4  # sizes that all of SGLang's kernels for pooled keys take


class LayerTrials:
    """Calls a layer of the loaded model, with metadata that SGLang's attention backend builds.

    The trial uses a copy of the backend, with a small cache and page table of its own.
    """

    def __init__(self, layer: Any, backends: list[Any], device: torch.device) -> None:
        self._layer, self._backends, self._device = layer, backends, device

    def topk(self) -> Iterator[str]:
        """The top-k and its mapping, on random scores."""
        for data, step, _, metadata in self._steps():
            rows, starts = sum(step.new), None
            if step.name == "prefill":  # all requests' keys lie end to end
                starts, width = metadata.get_indexer_kvcache_range()[0], sum(step.lengths)
            else:
                width = max(step.lengths)
            scores = data.random(rows, -(-width // PAGE_TOKENS) * PAGE_TOKENS)
            metadata.topk_transform(scores, self._layer.index_topk, ks=starts)
            yield step.name

    def scorer(self) -> Iterator[str]:
        layer = self._layer
        pooled = hasattr(layer, "_get_topk_ragged_kpool_plan")
        prefill = layer._get_topk_ragged_kpool_plan if pooled else layer._get_topk_ragged
        for data, step, batch, metadata in self._steps():
            queries, weights = data.queries(sum(step.new), layer.n_heads, layer.head_dim)
            method = prefill if step.name == "prefill" else layer._get_topk_paged
            method(batch, layer.layer_id, queries, weights[:, :, None], metadata)
            yield step.name

    def _steps(self) -> Iterator[tuple[TrialData, TrialStep, Any, Any]]:
        layer, backend = self._layer, copy.copy(self._backends[0])
        ratio, context = getattr(layer, "index_kpool", 1), find(f"{_EXECUTOR}.forward_context")
        data = TrialData(layer.index_topk // ratio, ratio, sys.maxsize, 3, self._device)
        page = PAGE_TOKENS * ratio
        slots = data.page_table[:, :, None] * page + torch.arange(page, device=self._device)
        backend.req_to_token_pool = copy.copy(backend.req_to_token_pool)
        backend.req_to_token = backend.req_to_token_pool.req_to_token = slots.flatten(1).int()
        backend.token_to_kv_pool, backend.runner_ids = self._pool(data, ratio), None
        for step in data.steps(backend.speculative_num_draft_tokens or 1):
            batch = _batch(data, step, backend.req_to_token)
            with context.forward_context(context.ForwardContext(attn_backend=backend)):
                backend.init_forward_metadata(batch)
                yield data, step, batch, backend.get_indexer_metadata(layer.layer_id, batch)

    def _pool(self, data: TrialData, ratio: int) -> Any:
        layer, page = self._layer, PAGE_TOKENS * ratio
        pool = find("sglang.srt.mem_cache.memory_pool:DSATokenToKVPool")(
            size=data.pages * page,
            page_size=page,
            index_head_dim=layer.head_dim,
            index_kpool=ratio,
            layer_num=1,
            start_layer=layer.layer_id,
            device=self._device.type,
            enable_memory_saver=False,
            # The attention's own cache is not used, so it is as small as it can be.
            dtype=torch.bfloat16,
            kv_lora_rank=8,
            qk_rope_head_dim=8,
            kv_cache_dim=16,
        )
        data.fill(pool.get_index_k_with_scale_buffer(layer.layer_id), layer.head_dim)
        return pool


def _batch(data: TrialData, step: TrialStep, slots: Tensor) -> Any:
    info = find(f"{_EXECUTOR}.forward_batch_info")
    earlier = [end - new for end, new in zip(step.lengths, step.new, strict=True)]
    lengths = data.ints(earlier if step.name == "draft" else step.lengths, torch.int64)
    return info.ForwardBatch(
        forward_mode=info.ForwardMode[_MODES[step.name]],
        batch_size=len(lengths),
        input_ids=data.ints([0] * sum(step.new), torch.int64),
        req_pool_indices=torch.arange(len(lengths), device=data.device),
        seq_lens=lengths,
        out_cache_loc=slots[step.owners, step.positions].long(),
        seq_lens_sum=int(lengths.sum()),
        seq_lens_cpu=lengths.cpu(),
        extend_num_tokens=sum(step.new),
        extend_seq_lens=data.ints(step.new),
        extend_seq_lens_cpu=step.new,
        extend_prefix_lens_cpu=earlier,
    )


def _scores(device: torch.device) -> tuple[TrialData, Tensor, Tensor, Tensor]:
    """Random scores for the pooled models' kernels, and their windows' lengths and starts."""
    data = TrialData(_POOLED_K, 1, sys.maxsize, 3, device)
    scores = data.random(len(data.lengths), data.page_table.shape[1] * PAGE_TOKENS)
    return data, scores, data.ints(data.lengths), data.ints([0, 8, 64])


def v4_topk(device: torch.device) -> Iterator[str]:
    data, scores, lengths, _ = _scores(device)
    kernels, out = find(f"{_KERNELS}.dsv4.topk"), lengths.new_empty(len(scores), _POOLED_K)
    given = scores, lengths, data.page_table, out, PAGE_TOKENS
    kernels.topk_transform_paged(*given)
    yield "paged"
    kernels.topk_transform_paged_v2(*given, kernels.plan_topk_v2(lengths))
    yield "planned"


def glm_topk(device: torch.device) -> Iterator[str]:
    _, scores, lengths, starts = _scores(device)
    select = find(f"{_ATTENTION}.dsa.kpool_fp8_index:topk_from_pooled_history_logits")
    given = scores, lengths, _POOLED_TOKENS, _POOLED_TOKENS * _POOLED_K
    tokens = lengths * _POOLED_TOKENS + torch.arange(len(lengths), device=device).int()
    slots = torch.arange(scores.numel() * _POOLED_TOKENS, device=device).flip(0).int()
    select(*given, seq_lens=tokens, page_table=slots.view(len(scores), -1))
    yield "decode"
    select(*given, seq_lens=tokens, topk_offsets=1000 * starts, row_starts=starts)
    yield "prefill"


def qwen_topk(device: torch.device) -> Iterator[str]:
    _, scores, lengths, starts = _scores(device)
    find(f"{_ATTENTION}.qsa.kernel:qsa_fast_topk")(scores, starts, starts + lengths, _POOLED_K)
    yield "prefill"
    find(f"{_KERNELS}.fast_topk:fast_topk")(scores, lengths, _POOLED_K)
    yield "decode"
