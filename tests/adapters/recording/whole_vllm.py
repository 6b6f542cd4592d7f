"""A whole vLLM, with `exact_model` in DeepSeek V3.2's place.

The scheduler, executors, worker, model runner, metadata builder and indexer operator are vLLM's.
Without a GPU its Triton kernels are interpreted. Run it as a module, which its processes import.
"""
# ruff: noqa: E402

import contextlib
import json
import os
import sys

os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn")

import torch

from dsa_runtime import PagedKeyCache
from tests.adapters.engines.installed import interpret_triton, let_torchvision_import
from tests.adapters.recording import exact_model, rollouts
from tests.adapters.recording.exact_model import CONTEXT, HEADS, LAYERS, SOURCES, K

if not (ON_GPU := torch.cuda.is_available()):
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
interpret_triton()
let_torchvision_import()
import vllm
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.worker.gpu.spec_decode.ngram import speculator


class ExactVllmModel(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        rows = vllm_config.scheduler_config.max_num_batched_tokens
        self.selected = torch.empty(rows, K, dtype=torch.int32)
        self.indexers = torch.nn.ModuleDict()
        for layer in set(SOURCES):
            name = f"model.layers.{layer}.self_attn.indexer.k_cache"
            cache = DeepseekV32IndexerCache(132, torch.uint8, name, vllm_config.cache_config)
            sizes = K, 128, CONTEXT, 8 * CONTEXT
            operator = SparseAttnIndexer(
                cache, 128, "ue8m0", *sizes, self.selected, skip_k_cache_insert=True
            )
            self.indexers[str(layer)] = holder = torch.nn.ModuleDict({"indexer_op": operator})
            holder.n_head = HEADS  # where start-up looks for it
        self.states = torch.zeros(LAYERS, 2**16, dtype=torch.int64)

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        if not isinstance(steps := get_forward_context().attn_metadata, dict):
            return torch.zeros(len(input_ids), 1, device=input_ids.device)
        step = next(iter(steps.values()))
        slots, tables = step.slot_mapping, step.table_of_each_row[: len(input_ids)]

        def select(layer, queries, weights, keys):
            operator = self.indexers[str(layer)].indexer_op
            PagedKeyCache.wrap(operator.k_cache.kv_cache, scale_format="ue8m0").store(keys, slots)
            operator.forward_cuda(keys, queries, None, weights)
            return self.selected[: len(keys)].long()

        def attend(layer, hidden, selected):
            self.states[layer, slots] = hidden
            blocks = tables.gather(1, selected.clamp(0, CONTEXT - 1) // 64)
            return self.states[layer, blocks * 64 + selected % 64]

        return exact_model.run_layers(input_ids, positions, select, attend)[:, None].float()

    def embed_input_ids(self, input_ids):
        return input_ids[:, None].float()

    def compute_logits(self, hidden_states):
        return exact_model.logits(hidden_states[:, 0].long())

    def load_weights(self, weights):
        return set()


class BuilderWithTables(indexer.DeepseekV32IndexerMetadataBuilder):
    """The model's attention reads a block table for each row, from where a graph finds it again."""

    tables = None

    def build(self, common_prefix_len, common_attn_metadata, **options):
        step = super().build(common_prefix_len, common_attn_metadata, **options)
        rows = common_attn_metadata.query_start_loc.diff()
        own = common_attn_metadata.block_table_tensor[: len(rows)].repeat_interleave(rows, 0)
        if self.tables is None:
            self.tables = own.new_zeros(_SETTINGS["max_num_batched_tokens"], own.shape[1])
        self.tables[: len(own)] = own
        step.table_of_each_row = self.tables
        return step


def _as_on_a_gpu(config):
    """The CPU's own settings would switch off such things as asynchronous scheduling."""
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"


def _guess(drafter, input_batch, *_, **__):
    """In place of the search for n-grams, which Triton's interpreter cannot run."""
    return drafter.drafts[: input_batch.num_reqs].fill_(exact_model.LIKELIEST)


speculator.NgramGPUSpeculator.propose = _guess
# For so few tokens, Triton takes minutes to compile the top-p kernel that vLLM would warm up.
vllm.SamplingParams.for_sampler_warmup = staticmethod(lambda: vllm.SamplingParams(temperature=0))
vllm.ModelRegistry.register_model("DeepseekV32ForCausalLM", ExactVllmModel)
indexer.DeepseekV32IndexerMetadataBuilder = BuilderWithTables
if not ON_GPU:
    CpuPlatform.check_and_update_config = staticmethod(_as_on_a_gpu)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    indexer.num_compute_units = lambda *_: 132
if not hasattr(torch.accelerator, "empty_host_cache"):  # vLLM expects a newer torch than we do
    torch.accelerator.empty_host_cache = lambda: None

_SETTINGS = {
    "skip_tokenizer_init": True,
    "load_format": "dummy",
    "enforce_eager": not ON_GPU,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "disable_custom_all_reduce": True,
    "gpu_memory_utilization": 0.05,
    "block_size": 64,
    "max_model_len": CONTEXT,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 2**20,
    "num_gpu_blocks_override": 10,
    "kernel_config": {"enable_jit_warmup": False},
    "disable_log_stats": False,
}


@contextlib.contextmanager
def whole_vllm(model, **settings):
    engine = vllm.LLM(model, **_SETTINGS | settings).llm_engine
    final = vllm.sampling_params.RequestOutputKind.FINAL_ONLY

    def count(name):
        return sum(each.value for each in engine.get_metrics() if each.name == f"vllm:{name}")

    def generate(requests, samples=1):
        for name, (tokens, new) in requests.items():
            # Several samples may not be greedy. The model leaves them no choice.
            options = {"n": samples, "temperature": samples - 1, "max_tokens": new}
            sampling = vllm.SamplingParams(
                **options, detokenize=False, output_kind=final, extra_args=rollouts.ASKING
            )
            engine.add_request(name, {"prompt_token_ids": tokens}, sampling)
        outputs = []
        while engine.has_unfinished_requests():
            outputs += (each for each in engine.step() if each.finished)
        accepted = count("spec_decode_num_accepted_tokens")
        return {
            (f"{sample.index}_" if samples > 1 else "") + each.request_id: {
                "tokens": each.prompt_token_ids + list(sample.token_ids),
                "prompt": len(each.prompt_token_ids),
                "response": rollouts.described(sample),
                "cached": each.num_cached_tokens,
                "preempted": count("num_preemptions"),
                "accepted": accepted,
                "rejected": count("spec_decode_num_draft_tokens") - accepted,
            }
            for each in outputs
            for sample in each.outputs
        }

    yield generate


def serve(model, http_port=None, **settings):
    from vllm.entrypoints.cli.main import main

    own = {"served_model_name": "exact", "host": "127.0.0.1"}
    if settings.pop("distributed_executor_backend", None):  # a server's ranks are nodes instead
        rank = int(os.environ["RANK"])
        own |= {"nnodes": os.environ["WORLD_SIZE"], "node_rank": rank, "headless": rank > 0}
        own |= {"master_port": os.environ["MASTER_PORT"], "port": http_port}
    sys.argv[1:] = ["serve", model, "--tokenizer-mode=hf", "--enable-scale-out"]
    for name, value in (_SETTINGS | own | settings).items():
        if value is not False:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            sys.argv += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    main()


if __name__ == "__main__":
    rollouts.run(whole_vllm, serve)
