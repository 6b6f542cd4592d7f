"""A whole SGLang, with `exact_model` in DeepSeek V3.2's place.

The scheduler, caches, model runner, attention metadata and indexer methods are SGLang's. Without a
GPU its Triton kernels are interpreted. Run it as a module, which SGLang's processes then import.
"""
# ruff: noqa: E402

import contextlib
import os
from functools import partial

os.environ.update(HF_HUB_OFFLINE="1", SGLANG_HOST_IP="127.0.0.1")
os.environ.update(SGLANG_EXTERNAL_MODEL_PACKAGE="concurrent")  # or it imports all of its own models

import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.engines.installed import interpret_triton, let_torchvision_import
from tests.adapters.recording import exact_model, rollouts
from tests.adapters.recording.exact_model import CONTEXT, HEADS, LAYERS, SOURCES, K
from tests.adapters.recording.sglang_drafts import guess_drafts

ON_GPU = torch.cuda.is_available()
interpret_triton()
let_torchvision_import()
import sglang
from sglang.srt import server_args
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor import forward_context
from sglang.srt.models.registry import ModelRegistry


class ExactSGLangModel(torch.nn.Module):
    def __init__(self, config, quant_config=None, prefix=""):
        super().__init__()
        self.config = config
        sizes = 16, HEADS, 128, 0, K, 16, CONTEXT, 1e4
        self.indexers = torch.nn.ModuleDict(
            {str(n): dsa_indexer.Indexer(*sizes, n, "ue8m0", config=config) for n in set(SOURCES)}
        )
        self.states = torch.zeros(LAYERS, 2**16, dtype=torch.int64)

    def forward(self, input_ids, positions, forward_batch, **_):
        batch, slots = forward_batch, forward_batch.out_cache_loc
        if not len(input_ids):  # an idle DP group, for which SGLang's models skip attention
            return LogitsProcessorOutput(next_token_logits=exact_model.logits(input_ids))
        prefills = batch.forward_mode.is_extend_without_speculative()

        def attend(layer, hidden, selected):
            self.states[layer, slots] = hidden
            return self.states[layer, selected]

        hidden = exact_model.run_layers(input_ids, positions, partial(self.select, batch), attend)
        last = hidden[batch.extend_seq_lens.cumsum(0) - 1] if prefills else hidden
        return LogitsProcessorOutput(next_token_logits=exact_model.logits(last))

    def select(self, batch, layer, queries, weights, keys):
        backend, pool = forward_context.get_attn_backend(), forward_context.get_token_to_kv_pool()
        indexer, metadata = self.indexers[str(layer)], backend.get_indexer_metadata(layer, batch)
        pages = pool.get_index_k_with_scale_buffer(layer)
        PagedKeyCache.wrap(pages, scale_format="ue8m0").store(keys, batch.out_cache_loc)
        prefills = batch.forward_mode.is_extend_without_speculative()
        method = indexer._get_topk_ragged if prefills else indexer._get_topk_paged
        found = method(batch, layer, queries, weights[:, :, None], metadata)
        return dsa_indexer._broadcast_indexer_topk_from_rank0(found)

    def load_weights(self, weights):
        pass


ModelRegistry.models["DeepseekV32ForCausalLM"] = ExactSGLangModel
if not ON_GPU:
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    os.environ.update(SGLANG_CPU_OMP_THREADS_BIND="0|0")
guess_drafts()

_SETTINGS = {
    "device": "cuda" if ON_GPU else "cpu",
    "skip_tokenizer_init": True,
    "load_format": "dummy",
    "attention_backend": "dsa",
    "dsa_prefill_backend": "flashmla_sparse",
    "dsa_decode_backend": "flashmla_sparse",
    "kv_cache_dtype": "bfloat16",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_cuda_graph": not ON_GPU,
    "disable_prefill_cuda_graph": True,
    "disable_custom_all_reduce": True,
    "mem_fraction_static": 0.9,
    "schedule_conservativeness": 0.01,
    "log_level": "warning",
    "page_size": 64,
    "context_length": CONTEXT,
    "max_running_requests": 4,
    "chunked_prefill_size": 128,
    "max_total_tokens": 640,
    "host": "127.0.0.1",
}


@contextlib.contextmanager
def whole_sglang(model, **settings):
    def generate(requests, samples=1):
        prompts, counts = map(list, zip(*requests.values(), strict=True))
        options = {"temperature": 0, "n": samples, "custom_params": rollouts.ASKING}
        sampling = [options | {"max_new_tokens": each} for each in counts]
        outputs = engine.generate(input_ids=prompts, sampling_params=sampling, rid=list(requests))
        return dict(_answer(prompts[n // samples], each) for n, each in enumerate(outputs))

    if settings.get("node_rank"):
        # With DP attention each node wants node 0's ports free. Here node 0 may have bound them.
        server_args.wait_port_available = lambda *_: True
    engine = sglang.Engine(model_path=model, **_SETTINGS | settings)
    try:
        yield generate
    finally:
        engine.shutdown()


def _answer(prompt, output):
    facts = output["meta_info"]
    accepted = facts.get("spec_num_correct_drafts", 0)
    return facts["id"], {
        "tokens": prompt + list(output["output_ids"]),
        "prompt": len(prompt),
        "response": rollouts.described(output),
        "cached": facts["cached_tokens"],
        "preempted": facts["num_retractions"],
        "accepted": accepted,
        "rejected": facts.get("spec_num_proposed_drafts", 0) - accepted,
    }


def serve(model, http_port=None, **settings):
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if settings.get("node_rank"):
        server_args.wait_port_available = lambda *_: True  # as in `whole_sglang`
    elif http_port:  # each of several nodes has been given a random `port`
        settings["port"] = http_port
    names = {"model_path": model, "served_model_name": "exact"}
    launch_server(server_args.ServerArgs(**names, **_SETTINGS | settings))


if __name__ == "__main__":
    rollouts.run(whole_sglang, serve)
