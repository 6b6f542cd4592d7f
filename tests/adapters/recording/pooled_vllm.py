"""vLLM's `AsyncLLM` around `exact_model`, with a pooling model's config, caches and indexer.

Run as a module with the model's type, it streams two turns, aborts the second, and writes them
beside the model's folder.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.recording import exact_model, whole_vllm
from tests.adapters.recording.exact_model import CONTEXT, HEADS, POOLING, RATIO, SOURCES, K, prompt
from tests.adapters.recording.whole_vllm import vllm


class PooledModel(whole_vllm.ExactVllmModel):
    def __init__(self, *, vllm_config, prefix=""):
        torch.nn.Module.__init__(self)
        rows = vllm_config.scheduler_config.max_num_batched_tokens
        self.is_v4 = vllm_config.model_config.hf_text_config.model_type == "deepseek_v4"
        self.selected = torch.empty(rows, K if self.is_v4 else 128, dtype=torch.int32)
        self.states = torch.zeros(len(SOURCES), 2**16, dtype=torch.int64)
        make = self._v4_operator if self.is_v4 else self._glm_operator
        self.indexers = torch.nn.ModuleDict(
            {str(n): make(f"model.layers.{n}.indexer", vllm_config) for n in set(SOURCES)}
        )
        for holder in self.indexers.values():
            holder.n_head, holder.index_kpool = HEADS, RATIO

    def _v4_operator(self, name, config):
        from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache

        cache = DeepseekV4IndexerCache(
            132, torch.uint8, f"{name}.k_cache", config.cache_config, RATIO
        )
        sizes = K, 128, CONTEXT // RATIO, 8 * CONTEXT
        operator = whole_vllm.SparseAttnIndexer(
            cache, 128, "ue8m0", *sizes, self.selected, True, compress_ratio=RATIO
        )
        return torch.nn.ModuleDict({"indexer_op": operator})

    def _glm_operator(self, name, config):
        """The tail's cache comes first, so that the keys' cache is not in the first group."""
        from vllm.models.glm5next.common.attention import Glm5NextIndexerCache, Glm5NextTailCache
        from vllm.models.glm5next.nvidia import sparse_indexer
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(torch.device("cpu"))  # only a GPU's worker has one
        # Only on CUDA does vLLM leave short decodes out of its scoring, which we rely on.
        platform = vllm.platforms.current_platform
        sparse_indexer.current_platform = mock.Mock(wraps=platform, is_cuda_alike=lambda: True)
        own = {"cache_config": config.cache_config, "index_kpool": RATIO}
        tail = Glm5NextTailCache(
            head_dim=128, dtype=torch.bfloat16, prefix=f"{name}.tail_cache", **own
        )
        cache = Glm5NextIndexerCache(
            head_dim=132, dtype=torch.uint8, prefix=f"{name}.k_cache", **own
        )
        sizes = K * RATIO, 128, CONTEXT // RATIO, 8 * CONTEXT
        operator = sparse_indexer.SparseAttnIndexerKpool(
            cache, 128, "ue8m0", *sizes, self.selected, True, False, tail
        )
        return torch.nn.ModuleDict({"indexer_op": operator})

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        if not isinstance(steps := whole_vllm.get_forward_context().attn_metadata, dict):
            return torch.zeros(len(input_ids), 1)
        step = steps["model.layers.0.indexer.k_cache"]
        tables, completes = step.table_of_each_row[: len(input_ids)], step.slot_mapping >= 0
        slots = step.slot_mapping[completes]  # of the pooled keys that this step completes

        def select(layer, queries, weights, keys):
            operator = self.indexers[str(layer)].indexer_op
            cache = PagedKeyCache.wrap(operator.k_cache.kv_cache, scale_format="ue8m0")
            cache.store(keys[completes], slots)
            if self.is_v4:
                operator.forward_cuda(keys, queries, None, weights)
                return self.selected[: len(keys)].long()
            pooling = {"gate_score": keys, "compress_ape": keys[:RATIO], "index_kpool": RATIO}
            operator.forward_cuda(keys, queries, keys, weights, positions=positions, **pooling)
            return self.selected[: len(keys), RATIO - 1 : K * RATIO : RATIO].long() // RATIO

        def attend(layer, hidden, selected):
            self.states[layer, slots] = hidden[completes]
            blocks = tables.gather(1, selected.clamp(min=0) // 64)
            return self.states[layer, blocks * 64 + selected % 64]

        return exact_model.run_layers(input_ids, positions, select, attend)[:, None].float()


vllm.ModelRegistry.register_model("DeepseekV32ForCausalLM", PooledModel)


async def turn(engine, tokens, start, new, abort_after=None):
    kind, ask = vllm.sampling_params.RequestOutputKind.DELTA, {"dsa_recording_start": start}
    options = {"temperature": 0, "max_tokens": new, "detokenize": False}
    sampling = vllm.SamplingParams(**options, output_kind=kind, extra_args=ask)
    answer = list(tokens)
    async for output in engine.generate({"prompt_token_ids": tokens}, sampling, "turn"):
        answer += (last := output.outputs[0]).token_ids
        if abort_after is not None and len(answer) >= len(tokens) + abort_after:
            await engine.abort("turn")
        # A slow reader, so that vLLM merges the later outputs into one.
        while abort_after is None and engine.output_processor.has_unfinished_requests():
            await asyncio.sleep(0.1)
    assert last.dsa_recording_error is None, last.dsa_recording_error
    return {
        "tokens": answer,
        "cached": output.num_cached_tokens,
        "finish_reason": last.finish_reason,
        "dsa_recording": base64.b64encode(last.dsa_recording).decode(),
    }


async def main(kind, model):
    exact_model.write_config(model, **POOLING[kind])
    settings = whole_vllm._SETTINGS | {"block_size": 64 * RATIO, "disable_log_stats": True}
    engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(model, **settings))
    try:
        first = await turn(engine, prompt(0, 270), 0, 10)
        second = await turn(engine, first["tokens"] + prompt(1, 21), 279, 100, abort_after=3)
    finally:
        engine.shutdown()
    Path(model).with_name("turns.json").write_text(json.dumps([first, second]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3]))
