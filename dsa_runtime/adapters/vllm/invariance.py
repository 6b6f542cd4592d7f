"""`VLLM_BATCH_INVARIANT=1` for DeepSeek V3.2 and GLM-5, which vLLM alone refuses."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from dsa_runtime.adapters.engines.coverage import Covering
from dsa_runtime.adapters.engines.fixed_splits import attend_in_fixed_splits
from dsa_runtime.adapters.engines.invariance import (
    Admission,
    Unproven,
    capability_of,
)
from dsa_runtime.adapters.engines.patches import Feature, Function, Patch, Untested
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.finding import find

_MLA = "vllm.v1.attention.backends.mla"
ATTENTION = f"{_MLA}.flashmla_sparse:FlashMLASparseImpl"
BACKENDS = (
    f"{_MLA}.flashmla_sparse:FlashMLASparseBackend",
    f"{_MLA}.indexer:DeepseekV32IndexerBackend",
)
_MODEL = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
_PROJECTION = "vllm.model_executor.models.deepseek_v2:DeepSeekV2FusedQkvAProjLinear"

_FIXED = (
    "dense or sparse attention: always sparse, with FLASHMLA_SPARSE",
    "how rows are split over ranks: every rank attends for every row (ShardQ is off)",
    "the kernel for a bf16 cache: the one that vLLM uses for large steps",
    "the kernel for an FP8 cache: the decode kernel, in prefill too",
    "how that kernel splits a row's keys: at the same places in every step",
    "the projection that feeds the indexer: no separate kernel for steps of up to 16 tokens",
)


class VllmInvariance:
    """Admits a model as each worker loads it, and fixes the choices that follow the batch."""

    def __init__(self, plugin: Plugin, coverage: Covering) -> None:
        self._plugin, self._coverage = plugin, coverage
        self._admission = Admission(plugin, "VLLM_BATCH_INVARIANT=1")

    def load_model(self, theirs: Function, worker: Any, *args: Any, **kwargs: Any) -> None:
        """vLLM chooses each layer's attention backend while it builds the model."""
        config, admission = worker.vllm_config, self._admission
        described = config.model_config
        if not admission.knows(described.architecture, described.hf_text_config):
            theirs(worker, *args, **kwargs)
            return
        admission.check_settings(FIXED_CHOICES, capability_of(worker.device), _unproven(config))
        self._plugin.require(FIXED_CHOICES, self)  # in this mode, it raises if they do not fit
        config.attention_config.sparse_mla_force_mqa = True
        config.attention_config.sparse_mla_shard_q = False
        for backend in BACKENDS:  # no other sparse backend says yes, so vLLM chooses these
            find(backend).supports_batch_invariance = staticmethod(lambda: True)

        theirs(worker, *args, **kwargs)
        model = worker.get_model()
        if type(model) is not find(_MODEL):
            name = f"{type(model).__module__}.{type(model).__name__}"
            admission.refuse([Unproven(name, "use vLLM's own implementation of the model")])
        with find("vllm.config:set_current_vllm_config")(config):
            admission.check_coverage(self._coverage(model, config, worker.device))
        for module in model.modules():
            if isinstance(module, find(_PROJECTION)):
                module._use_min_latency_gemm = False
        admission.report(_FIXED)

    def uses_small_head_kernel(
        self, theirs: Function, attention: Any, num_tokens: int, actual_num_heads: int
    ) -> Any:
        return theirs(attention, sys.maxsize, actual_num_heads)

    def uses_one_fp8_kernel(
        self, attention: Any, num_heads: int, vllm_config: Any, sliding_window: int | None
    ) -> bool:
        return True

    def attend_fp8(
        self,
        theirs: Function,
        attention: Any,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        kernel_metadata: Any,
        topk_length: Tensor | None = None,
    ) -> Any:
        """Only context parallelism, which we refuse, gives a `topk_length`."""

        def flash_mla(
            queries: Tensor, indices: Tensor, schedule: Tensor, num_splits: Tensor
        ) -> Any:
            kind = type(kernel_metadata.scheduler_metadata)
            ours = kind(tile_scheduler_metadata=schedule, num_splits=num_splits)
            metadata = dataclasses.replace(kernel_metadata, scheduler_metadata=ours)
            return theirs(attention, queries, kv_c_and_k_pe_cache, indices, metadata, topk_length)

        rows, config = (q.flatten(0, 1), topk_indices.flatten(0, 1)), self._plugin.config.kernels
        output, lse = attend_in_fixed_splits(flash_mla, *rows, q.shape[2], config)
        return output.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT


def _unproven(config: Any) -> Iterator[Unproven]:
    attention, parallel = config.attention_config, config.parallel_config
    for backend in (attention.backend, attention.backend_per_kind.get("mla_attention")):
        if backend is not None and backend.name != "FLASHMLA_SPARSE":
            yield Unproven(f"the attention backend {backend.name}", "use FLASHMLA_SPARSE, or none")
    for phase in ("decode", "prefill"):
        if (size := getattr(parallel, f"{phase}_context_parallel_size")) > 1:
            yield Unproven(f"--{phase}-context-parallel-size {size}", "use tensor parallelism")
    in_use = {
        "--speculative-config": config.speculative_config is not None,
        "hisparse_config in --attention-config": attention.hisparse_config is not None,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--monokernel": config.kernel_config.monokernel,
    }
    yield from (Unproven(flag, "leave it out") for flag, used in in_use.items() if used)


_REFUSED = "vLLM refuses VLLM_BATCH_INVARIANT for sparse attention"
ADMISSION = Feature(
    "admitting a model to VLLM_BATCH_INVARIANT",
    ("0.35.0", "0.36.0"),
    Untested.USED,
    _REFUSED,
    (
        Patch(
            "vllm.v1.worker.gpu_worker:Worker.load_model",
            VllmInvariance.load_model,
            "check the settings, and switch off dense prefills and ShardQ",
        ),
    ),
)
FIXED_CHOICES = Feature(
    "batch-invariant sparse attention",
    ("0.36.0",),
    Untested.UNUSED,
    _REFUSED,
    (
        Patch(
            f"{ATTENTION}._should_use_bf16_small_head_kernel",
            VllmInvariance.uses_small_head_kernel,
            "with up to 32 heads on a rank, vLLM picks one of two kernels by the step's size",
        ),
        Patch(
            f"{ATTENTION}._compute_fp8_mixed_batch",
            VllmInvariance.uses_one_fp8_kernel,
            "from 32 heads on a rank, vLLM attends in bf16 for prefill rows only",
        ),
        Patch(
            f"{ATTENTION}._fp8_flash_mla_kernel",
            VllmInvariance.attend_fp8,
            "FlashMLA splits a row's keys where the batch dictates",
        ),
    ),
    uses=(*BACKENDS, _MODEL, _PROJECTION),
)
