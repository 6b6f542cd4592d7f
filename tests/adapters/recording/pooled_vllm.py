"""vLLM's `AsyncLLM` around `exact_model` with DeepSeek V4's config, key cache and indexer operator.

Run as a module, it streams two turns, aborts the second, and writes them beside the model's folder.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.recording import exact_model, whole_vllm
from tests.adapters.recording.exact_model import CONTEXT, SOURCES, K, prompt
from tests.adapters.recording.whole_vllm import vllm

RATIO = 4


class PooledModel(whole_vllm.ExactVllmModel):
    def __init__(self, *, vllm_config, prefix=""):
        from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache

        torch.nn.Module.__init__(self)
        rows = vllm_config.scheduler_config.max_num_batched_tokens
        self.selected = torch.empty(rows, K, dtype=torch.int32)
        self.states = torch.zeros(len(SOURCES), 2**16, dtype=torch.int64)
        self.indexers = torch.nn.ModuleDict()
        for layer in set(SOURCES):
            name = f"model.layers.{layer}.attn.indexer.k_cache"
            cache = DeepseekV4IndexerCache(132, torch.uint8, name, vllm_config.cache_config, RATIO)
            sizes = K, 128, CONTEXT // RATIO, 8 * CONTEXT
            self.indexers[str(layer)] = whole_vllm.SparseAttnIndexer(
                cache, 128, "ue8m0", *sizes, self.selected, True, compress_ratio=RATIO
            )

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        if not isinstance(steps := whole_vllm.get_forward_context().attn_metadata, dict):
            return torch.zeros(len(input_ids), 1)
        step = next(iter(steps.values()))
        tables, completes = step.table_of_each_row[: len(input_ids)], step.slot_mapping >= 0
        slots = step.slot_mapping[completes]  # of the pooled keys that this step completes

        def select(layer, queries, weights, keys):
            operator = self.indexers[str(layer)]
            cache = PagedKeyCache.wrap(operator.k_cache.kv_cache, scale_format="ue8m0")
            cache.store(keys[completes], slots)
            operator.forward_cuda(keys, queries, None, weights)
            return self.selected[: len(keys)].long()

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


async def main(model):
    exact_model.write_config(
        model, model_type="deepseek_v4", compress_ratios=[RATIO, 0, RATIO], index_topk_pattern=None
    )
    settings = whole_vllm._SETTINGS | {"block_size": 64 * RATIO, "disable_log_stats": True}
    engine = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(model, **settings))
    try:
        first = await turn(engine, prompt(0, 270), 0, 10)
        second = await turn(engine, first["tokens"] + prompt(1, 21), 279, 100, abort_after=3)
    finally:
        engine.shutdown()
    Path(model).with_name("turns.json").write_text(json.dumps([first, second]))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[2]))
