"""A whole SGLang around `exact_model`, with a pooling model's config, caches, backend and indexer.

Run as a module with the model's type, it generates two turns on the CPU, and writes them beside the
model's folder.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.engines.installed import as_if_on_a_gpu
from tests.adapters.recording import exact_model, whole_sglang
from tests.adapters.recording.exact_model import CONTEXT, HEADS, POOLING, RATIO, SOURCES, K, prompt
from tests.adapters.recording.whole_sglang import forward_context, sglang


class PooledModel(whole_sglang.ExactSGLangModel):
    def __init__(self, config, quant_config=None, prefix=""):
        torch.nn.Module.__init__(self)
        self.config = config
        self.indexers = torch.nn.ModuleDict({str(n): self.make_indexer(n) for n in set(SOURCES)})
        self.states = torch.zeros(len(SOURCES), 2**16, dtype=torch.int64)

    def select(self, batch, layer, queries, weights, keys):
        """The cache slot of each selected key's last token."""
        pool, completes = forward_context.get_token_to_kv_pool(), (batch.positions + 1) % RATIO == 0
        cache = PagedKeyCache.wrap(pool.get_index_k_with_scale_buffer(layer), scale_format="ue8m0")
        cache.store(keys[completes], batch.out_cache_loc[completes] // RATIO)
        indexer, backend = self.indexers[str(layer)], forward_context.get_attn_backend()
        return self.run_indexer(indexer, backend, batch, queries, weights[:, :, None])


class GlmFlash(PooledModel):
    def make_indexer(self, layer):
        from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool

        sizes = 16, HEADS, 128, 0, K * RATIO, 16, CONTEXT, 1e4
        return IndexerKPool(*sizes, layer, "ue8m0", skip_rope=True, config=self.config.text_config)

    def run_indexer(self, indexer, backend, batch, queries, weights):
        metadata = backend.get_indexer_metadata(indexer.layer_id, batch)
        prefills = batch.forward_mode.is_extend_without_speculative()
        method = indexer._get_topk_ragged_kpool_plan if prefills else indexer._get_topk_paged
        return method(batch, indexer.layer_id, queries, weights, metadata)[:, RATIO - 1 :: RATIO]


class DeepseekV4(PooledModel):
    def make_indexer(self, layer):
        from sglang.srt.layers.attention.dsv4 import indexer

        with mock.patch.object(indexer, "Compressor"):
            return indexer.C4Indexer(self.config, layer, None)

    def run_indexer(self, indexer, backend, batch, queries, weights):
        indexer.compute_q = lambda *_: (queries, weights)
        backend.forward_indexer_compressor = mock.Mock()
        hidden = torch.zeros(len(queries), self.config.hidden_size, dtype=torch.bfloat16)
        indexer(hidden, hidden, batch, backend)
        slots = backend.forward_metadata.core_metadata.c4_sparse_page_indices[: len(queries)]
        return slots * RATIO + RATIO - 1  # -1 stays -1


def glm_flash_without_a_gpu():
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.layers.attention.dsa import kpool_plan
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend as Backend

    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    kpool_plan.is_cuda, kpool_plan._get_deep_gemm = lambda: True, lambda: None
    Backend.init_forward_metadata = as_if_on_a_gpu()(Backend.init_forward_metadata)


def deepseek_v4_without_a_gpu():
    """The plans for the CUDA kernels that pool keys and attend are left out."""
    from sglang.srt.layers.attention import deepseek_v4_backend as backend

    def allocate_selections(core, is_prefill=False, low_ratio_buffers=None):
        """SGLang's own takes only a k of 512 or 1,024."""
        core.c4_sparse_page_indices = torch.full((len(core.positions), K), -1, dtype=torch.int32)
        core.c4_sparse_raw_indices = core.c4_sparse_page_indices.clone() if is_prefill else None

    os.environ.update(SGLANG_FP8_PAGED_MQA_LOGITS_TORCH="1", SGLANG_OPT_USE_TOPK_V2="0")
    backend.DSV4AttnMetadata.init_flashmla_related = allocate_selections
    backend.create_paged_compressor_data = mock.Mock()


def turn(engine, tokens, start, new):
    asking = {"dsa_recording_start": start}
    sampling = {"temperature": 0, "max_new_tokens": new, "custom_params": asking}
    output = engine.generate(input_ids=tokens, sampling_params=sampling)
    facts = output["meta_info"]
    assert "dsa_recording" in facts, facts
    return {
        "tokens": tokens + list(output["output_ids"]),
        "cached": facts["cached_tokens"],
        "dsa_recording": facts["dsa_recording"],
    }


def main(kind, model):
    config = exact_model.CONFIG | POOLING[kind] | {"architectures": [ARCHITECTURE]}
    own = {"page_size": 64 * RATIO, "chunked_prefill_size": 256, "max_total_tokens": 8192}
    if kind == "glm5_next":
        config = {"architectures": config.pop("architectures"), "text_config": config}
        own |= {"enable_multimodal": False, "max_mamba_cache_size": 32}
    else:
        config |= {
            "head_dim": 512,
            "qk_nope_head_dim": 448,
            "num_key_value_heads": 1,
            "sliding_window": 128,
        }
        own |= {"attention_backend": "dsv4", "kv_cache_dtype": "auto", "swa_full_tokens_ratio": 1}
    Path(model, "config.json").write_text(json.dumps(config | {"model_type": kind}))
    engine = sglang.Engine(model_path=model, **whole_sglang._SETTINGS | own)
    try:
        first = turn(engine, prompt(0, 270), 0, 10)
        second = turn(engine, first["tokens"] + prompt(1, 21), 279, 3)
    finally:
        engine.shutdown()
    Path(model).with_name("turns.json").write_text(json.dumps([first, second]))


# SGLang's own processes import this module too, with the same arguments.
ARCHITECTURE, _model, _prepare = {
    "glm5_next": ("Glm5NextForConditionalGeneration", GlmFlash, glm_flash_without_a_gpu),
    "deepseek_v4": ("DeepseekV4ForCausalLM", DeepseekV4, deepseek_v4_without_a_gpu),
}[sys.argv[1]]
whole_sglang.ModelRegistry.models[ARCHITECTURE] = _model
torch.Tensor.pin_memory = lambda tensor: tensor
_prepare()
if __name__ == "__main__":
    main(*sys.argv[1:3])
