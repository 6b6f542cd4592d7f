"""`--enable-deterministic-inference` for DeepSeek V3.2 and GLM-5, which SGLang alone refuses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.coverage import Covering
from dsa_runtime.adapters.engines.fixed_splits import attend_in_fixed_splits
from dsa_runtime.adapters.engines.invariance import (
    ARCHITECTURES,
    Admission,
    Unproven,
    capability_of,
)
from dsa_runtime.adapters.engines.patches import (
    Feature,
    Function,
    Patch,
    Untested,
    engine_attribute,
)
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang.runner import device_of
from dsa_runtime.adapters.sglang.token_topk import setting

_ARGUMENTS = "sglang.srt.arg_groups"
_VIEW = f"{_ARGUMENTS}.model_override_base:resolving_view"
_MODEL_CONFIG = f"{_ARGUMENTS}.model_override_base:model_config_of"
_DECLARE = f"{_ARGUMENTS}.overrides:declare_resolution"
ALLOWED_BACKENDS = (
    f"{_ARGUMENTS}.choices:DETERMINISTIC_ATTENTION_BACKEND_CHOICES",
    f"{_ARGUMENTS}.choices:RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND",
)
_BACKEND_MODULE = "sglang.srt.layers.attention.dsa_backend"
BACKEND = f"{_BACKEND_MODULE}:DeepseekSparseAttnBackend"
ATTENTION = "sglang.srt.models.deepseek_v2:DeepseekV2AttentionMLA"
_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer:Indexer"
PRODUCT = "sglang.srt.batch_invariant_ops.batch_invariant_ops:matmul_persistent"

KERNELS = {"bfloat16": "flashmla_sparse", "fp8_e4m3": "flashmla_kv"}  # by the cache's type
_UNPROVEN_FLAGS = (
    *("speculative_algorithm", "enable_hisparse", "enable_prefill_cp", "enable_kv_cache_sharding"),
    *("enable_two_batch_overlap", "enable_nvidia_megakernel", "enable_flashindexer"),
    "enable_torch_compile",  # it would compile the head weights' product again
)


class SGLangInvariance:
    """The launcher admits a model as it resolves its flags. Each scheduler fixes the choices."""

    _product = engine_attribute(PRODUCT)

    def __init__(self, plugin: Plugin, coverage: Covering) -> None:
        self._plugin, self._coverage = plugin, coverage
        self._admission = Admission(plugin, "--enable-deterministic-inference")

    def resolve_flags(self, theirs: Function, server_args: Any) -> None:
        """By now SGLang has chosen the attention backend, the cache's type and its kernels."""
        flags = find(_VIEW)(server_args)
        is_on = flags.enable_deterministic_inference or flags.rl_on_policy_target is not None
        is_sparse = flags.attention_backend in ("dsa", "dsv4")
        if not (is_on and is_sparse and self._knows(server_args)):
            theirs(server_args)
            return
        capability = capability_of(torch.device(flags.device))
        self._admission.check_settings(FIXED_CHOICES, capability, _unproven(flags, server_args))
        choose_one_kernel(server_args, flags.kv_cache_dtype)
        with _allowing_dsa():
            theirs(server_args)

    def start(self, theirs: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
        """The attention backend exists after this call, and no graph has been captured yet."""
        result = theirs(runner, *args, **kwargs)
        if (
            setting("deterministic.enable_deterministic_inference")
            and runner.model_config.hf_config.architectures[0] in ARCHITECTURES
            and setting("kernel.attention_backend") == "dsa"
        ):
            if type(backend := runner.attn_backend) is not find(BACKEND):
                instead = "leave out the flag that selects it"
                self._admission.refuse([Unproven(type(backend).__name__, instead)])
            self._plugin.require(FIXED_CHOICES, self)  # in this mode, it raises if they do not fit
            self._admission.check_coverage(self._coverage(runner.model, backend, device_of(runner)))
            for module in runner.model.modules():
                # Up to 16 tokens, GLM-5 on 4 or 8 ranks has another kernel for this projection.
                if isinstance(module, find(ATTENTION)):
                    module._use_min_latency_q_b_gemm = False
            self._admission.report(_fixed(backend))
        return result

    def attends_densely(self, device_sm: int) -> bool:
        return False

    def attend_fp8(self, theirs: Function, backend: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """SGLang passes each row as a sequence of one query, and has padded the heads."""

        def flash_mla(q: Tensor, indices: Tensor, schedule: Tensor, num_splits: Tensor) -> Any:
            ours = {"tile_scheduler_metadata": schedule, "num_splits": num_splits}
            return theirs(backend, **kwargs | ours | {"q": q, "indices": indices})

        rows, config = (kwargs["q"][:, 0], kwargs["indices"][:, 0]), self._plugin.config.kernels
        output, lse = attend_in_fixed_splits(flash_mla, *rows, backend.num_q_heads, config)
        return output[:, None], lse[..., None]

    def no_schedule(self, backend: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """SGLang copies the schedule before it replays a graph. An empty one takes no launch."""
        empty = kwargs["cache_seqlens"].new_empty(0)
        return empty, empty

    def head_gates(self, indexer: Any, x: Tensor) -> Any:
        """SGLang compiles this, and its product then bypasses the batch-invariant `torch.mm`.

        That `torch.mm` would not serve either. For a float32 result it copies the weight into a
        layout that DeepGEMM does not take, and the product is then ten times as slow.
        """
        weight = indexer.weights_proj.weight.t()
        gates = self._product(x.contiguous(), weight, out_dtype=torch.float32)
        return gates * indexer.n_heads**-0.5

    def scaled_head_gates(self, indexer: Any, x: Tensor, q_scale: Tensor) -> Any:
        return indexer._apply_q_scale_and_softmax_scale(self.head_gates(indexer, x), q_scale)

    def _knows(self, server_args: Any) -> bool:
        config = find(_MODEL_CONFIG)(server_args)
        return self._admission.knows(config.hf_config.architectures[0], config.hf_text_config)


def choose_one_kernel(server_args: Any, cache_type: str) -> None:
    kernels = {f"dsa_{phase}_backend": KERNELS[cache_type] for phase in ("prefill", "decode")}
    find(_DECLARE)(server_args, "dsa-runtime", **kernels)


def _unproven(flags: Any, given: Any) -> Iterator[Unproven]:
    """`flags` includes SGLang's defaults, and `given` has only what the user passed."""
    kernel = KERNELS[flags.kv_cache_dtype]
    for phase in ("prefill", "decode"):
        if (chosen := getattr(given, f"dsa_{phase}_backend")) not in (None, kernel):
            flag = f"--dsa-{phase}-backend {chosen} for a {flags.kv_cache_dtype} cache"
            yield Unproven(flag, f"use {kernel}, or leave the flag out")
        if (chosen := getattr(flags, f"{phase}_attention_backend")) is not None:
            yield Unproven(f"--{phase}-attention-backend {chosen}", "leave it out")
    if flags.bf16_gemm_backend == "gemv":  # the indexer's projections would follow the batch
        yield Unproven("--bf16-gemm-backend gemv", "leave it out")
    if flags.cuda_graph_config.decode.backend == "breakable":  # it bypasses `head_gates`
        yield Unproven("--cuda-graph-backend-decode breakable", "use full, the default")
    if flags.dcp_size > 1:
        yield Unproven(f"--dcp-size {flags.dcp_size}", "use tensor parallelism")
    for name in _UNPROVEN_FLAGS:
        if getattr(flags, name):
            yield Unproven(f"--{name.replace('_', '-')}", "leave it out")


def _fixed(backend: Any) -> Iterator[str]:
    yield "dense or sparse attention: always sparse"
    yield f"the kernel: {backend.dsa_decode_impl}, in prefill and in decode"
    if backend.dsa_kv_cache_store_fp8:
        yield "how a row's keys are split: at the same places in every step"
    yield "the indexer's head weights: from SGLang's batch-invariant matrix product"
    yield "the attention's query projection: no separate kernel for steps of up to 16 tokens"


@contextlib.contextmanager
def _allowing_dsa() -> Iterator[None]:
    """Only within the block, since other models use that backend too."""
    with contextlib.ExitStack() as stack:
        for allowed in map(find, ALLOWED_BACKENDS):
            allowed.append("dsa")
            stack.callback(allowed.remove, "dsa")
        yield


_REFUSED = "SGLang refuses --enable-deterministic-inference for sparse attention"
ADMISSION = Feature(
    "admitting a model to --enable-deterministic-inference",
    ("1.0.1",),
    Untested.UNUSED,
    _REFUSED,
    (
        Patch(
            f"{_ARGUMENTS}.attention_hook:handle_deterministic_inference",
            SGLangInvariance.resolve_flags,
            "check the flags, and choose one kernel for prefill and decode",
        ),
        Patch(
            "sglang.srt.model_executor.model_runner:ModelRunner.init_attention_backends",
            SGLangInvariance.start,
            "fix the choices, and report them",
        ),
    ),
    uses=(_VIEW, _MODEL_CONFIG, _DECLARE, *ALLOWED_BACKENDS),
)
FIXED_CHOICES = Feature(
    "batch-invariant sparse attention",
    ADMISSION.tested,
    Untested.UNUSED,
    _REFUSED,
    (
        Patch(
            f"{_BACKEND_MODULE}:_supports_dsa_mha_one_shot",
            SGLangInvariance.attends_densely,
            "SGLang attends densely if the batch's longest sequence is short",
        ),
        Patch(
            f"{BACKEND}._call_flash_mla_with_kvcache",
            SGLangInvariance.attend_fp8,
            "FlashMLA splits a row's keys where the batch dictates",
        ),
        Patch(
            f"{BACKEND}._call_get_mla_metadata",
            SGLangInvariance.no_schedule,
            "nothing reads FlashMLA's own schedule, which would cost a launch in every step",
        ),
        Patch(
            f"{_INDEXER}._project_and_scale_head_gates_fp32",
            SGLangInvariance.head_gates,
            "cuBLAS sums the head weights in an order that follows the batch",
        ),
        Patch(
            f"{_INDEXER}._get_logits_head_gate_fp32",
            SGLangInvariance.scaled_head_gates,
            "the same product, where SGLang also applies the queries' scales",
        ),
    ),
    uses=(ATTENTION, PRODUCT),
)
