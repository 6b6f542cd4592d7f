"""What the plug-in patches in SGLang, why, and the releases that it was tested on.

docs/engines.md says how to add a release.
"""

from dsa_runtime.adapters.engines.patches import Feature, Patch, Untested
from dsa_runtime.adapters.sglang import invariance
from dsa_runtime.adapters.sglang.indexer import SGLangIndexer
from dsa_runtime.adapters.sglang.pooled import HY4, PooledTopk
from dsa_runtime.adapters.sglang.pooled_indexers import DeepseekV4Indexer, GlmFlashIndexer
from dsa_runtime.adapters.sglang.ray_actors import RayActors
from dsa_runtime.adapters.sglang.recording import hooks as recording
from dsa_runtime.adapters.sglang.runner import RunnerHooks
from dsa_runtime.adapters.sglang.token_topk import TokenTopk

_BOTH, _NEWEST = ("0.5.23", "1.0.1"), ("1.0.1",)
_ATTENTION = "sglang.srt.layers.attention"
_KERNELS = "sglang.kernels.ops.attention"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_BACKEND = f"{_ATTENTION}.dsa.dsa_topk_backend:DSATopKBackend"
_LAYER = f"{_ATTENTION}.dsa.dsa_indexer:Indexer"
_GLM = f"{_ATTENTION}.dsa.dsa_indexer_kpool:IndexerKPool"
_V4 = f"{_ATTENTION}.dsv4.indexer"
_V41 = f"{_ATTENTION}.dsv4.v41_indexer.selector"
_ENGINE_SELECTS, _ENGINE_SCORES = "SGLang scores and selects", "SGLang scores and we select"

START = Feature(
    "start-up",
    _BOTH,
    Untested.USED,
    "the plug-in is off",
    (
        Patch(f"{_RUNNER}.alloc_memory_pool", RunnerHooks.allocate, "warm up, and reserve scratch"),
        Patch(f"{_RUNNER}.init_attention_backends", RunnerHooks.start, "run trials, and report"),
        Patch(f"{_RUNNER}.forward", RunnerHooks.forward, "count and check each step"),
    ),
    uses=("sglang.srt.runtime_context:get_parallel", "sglang.srt.runtime_context:get_schedule"),
)
RAY = Feature(
    "Ray",
    _BOTH,
    Untested.USED,
    "schedulers that --use-ray starts run without the plug-in",
    (
        Patch(
            "sglang.srt.ray.engine:_create_scheduler_actor",
            RayActors.create,
            "SGLang's actors load no plug-ins, and do not inherit our variables",
        ),
    ),
    uses=("sglang.srt.ray.engine:SchedulerActor",),
)
TOPK = Feature(
    "the top-k",
    _BOTH,
    Untested.TRIED,
    _ENGINE_SELECTS,
    (
        Patch(f"{_BACKEND}.topk_func", TokenTopk.topk_func, "select positions", "return"),
        Patch(f"{_BACKEND}.topk_transform", TokenTopk.topk_transform, "select and map", "return"),
    ),
)
NO_PLAN = Feature(
    "skipping SGLang's top-k plan",
    _NEWEST,
    Untested.UNUSED,
    "each step still plans for SGLang's own top-k",
    (
        Patch(
            f"{_ATTENTION}.dsa_backend:DeepseekSparseAttnBackend._build_topk_v2_plan",
            TokenTopk.plan,
            "SGLang would compile and plan for a top-k that never runs",
        ),
    ),
)
BROADCAST = Feature(
    "the broadcast",
    _BOTH,
    Untested.USED,
    "SGLang broadcasts in its own way",
    (
        Patch(
            f"{_ATTENTION}.dsa.dsa_indexer:_broadcast_indexer_topk_from_rank0_impl",
            TokenTopk.broadcast,
            "broadcast with a timeout and a watchdog",
        ),
    ),
)
SCORER = Feature(
    "the scorer",
    _NEWEST,
    Untested.TRIED,
    _ENGINE_SCORES,
    (
        Patch(f"{_LAYER}._get_topk_paged", SGLangIndexer.decode, "score decode and draft rows"),
        Patch(f"{_LAYER}._get_topk_ragged", SGLangIndexer.prefill, "score prefill rows"),
        Patch(f"{_LAYER}._forward_cuda_k_only", SGLangIndexer.short_batch, "record short rows"),
    ),
    uses=(
        f"{_LAYER}._get_index_k_read_buffer",
        f"{_LAYER}._indexer_tp_split",
        f"{_LAYER}._INDEX_K_DTYPE",
        f"{_ATTENTION}.kv_shard_hooks:get_kv_shard_pool",
        "sglang.srt.model_executor.forward_context:get_token_to_kv_pool",
    ),
)

_TO_SLOTS = "select pooled keys, as cache slots", "out_page_indices"
_V4_KERNELS = (
    Patch(f"{_KERNELS}.dsv4.topk:topk_transform_paged", PooledTopk.paged, *_TO_SLOTS),
    Patch(f"{_KERNELS}.dsv4.topk:topk_transform_paged_v2", PooledTopk.paged_v2, *_TO_SLOTS),
    Patch(f"{_V4}:topk_transform_pytorch_vectorized", PooledTopk.paged, *_TO_SLOTS),
    Patch(f"{_V4}:topk_transform_flashinfer_fused", PooledTopk.as_flashinfer, *_TO_SLOTS),
    Patch(f"{_V4}:topk_transform_flashinfer_unfused", PooledTopk.as_flashinfer, *_TO_SLOTS),
)
V4_TOPK = Feature("DeepSeek V4's top-k", _NEWEST, Untested.TRIED, _ENGINE_SELECTS, _V4_KERNELS)
V4_SCORER = Feature(
    "DeepSeek V4's scorer",
    _NEWEST,
    Untested.UNUSED,
    _ENGINE_SCORES,
    (Patch(f"{_V4}:C4IndexerBackendMixin.forward_c4_indexer", DeepseekV4Indexer.forward, "score"),),
    uses=("sglang.srt.state_capturer.indexer_topk:get_global_indexer_capturer",),
)
V41_TOPK = Feature(
    "DeepSeek V4.1's top-k",
    _NEWEST,
    Untested.UNUSED,
    _ENGINE_SELECTS,
    (
        Patch(
            f"{_KERNELS}.dsv4.topk:topk_transform_ragged_v2",
            PooledTopk.ragged,
            "select in prefill",
            "out_indices",
        ),
        Patch(f"{_V41}:_sgl_kernel_ragged", PooledTopk.plus_offsets, "select in prefill", "out"),
        Patch(f"{_V4}:topk_transform_paged_bf16", PooledTopk.paged_bf16, "select from bf16 scores"),
        Patch(f"{_KERNELS}.deep_select:topk_page_transform", PooledTopk.as_deep_select, "the same"),
        Patch(
            f"{_KERNELS}.dsv4.topk:topk_transform_bf16_small",
            PooledTopk.within_blocks,
            "select within candidate blocks",
            "out_page_indices",
        ),
        Patch(f"{_V41}:TopKSelector.dense", PooledTopk.dense, "select candidate blocks"),
        Patch(f"{_V41}:TopKSelector.order_candidates", PooledTopk.order_candidates, "fix ties"),
    ),
)
GLM_TOPK = Feature(
    "GLM-5.3-Flash's top-k",
    _NEWEST,
    Untested.TRIED,
    _ENGINE_SELECTS,
    (
        Patch(
            f"{_ATTENTION}.dsa.kpool_fp8_index:topk_from_pooled_history_logits",
            PooledTopk.expanded,
            "select pooled keys, and expand them to tokens",
            "return",
        ),
    ),
)
GLM_SCORER = Feature(
    "GLM-5.3-Flash's scorer",
    _NEWEST,
    Untested.TRIED,
    _ENGINE_SCORES,
    (
        Patch(f"{_GLM}._get_topk_paged", GlmFlashIndexer.decode, "score decode and draft rows"),
        Patch(f"{_GLM}._get_topk_ragged_kpool_plan", GlmFlashIndexer.prefill, "score prefill rows"),
    ),
    uses=(
        f"{_GLM}._get_kpool_decode_metadata",
        f"{_GLM}._kpool_fused_topk_mapping",
        f"{_ATTENTION}.dsa.kpool_fp8_index:build_pooled_page_table_64",
    ),
)
QWEN_TOPK = Feature(
    "Qwen's top-k",
    _NEWEST,
    Untested.TRIED,
    _ENGINE_SELECTS,
    (
        Patch(f"{_ATTENTION}.qsa.kernel:qsa_fast_topk", PooledTopk.between, "prefill", "return"),
        Patch(f"{_KERNELS}.fast_topk:fast_topk", PooledTopk.in_windows, "decode", "return"),
    ),
)
HY4_TOPK = Feature(
    "HY4-Flash's top-k",
    _NEWEST,
    Untested.UNUSED,
    _ENGINE_SELECTS,
    (
        Patch(f"{HY4}:_topk", PooledTopk.values_and_indices, "select in prefill"),
        Patch(f"{HY4}:FlashIndexPool._select", PooledTopk.hy4_select, "decode calls FlashInfer"),
    ),
    uses=(f"{HY4}:indexpool_kernels.indexpool_logits", f"{HY4}:indexpool_kernels.indexpool_expand"),
)
RECORDING = Feature(
    "recording",
    _NEWEST,
    Untested.USED,
    "nothing can be recorded",
    recording.PATCHES,
    sees_every_call=True,
)

FEATURES = (
    *(START, RAY, TOPK, NO_PLAN, BROADCAST, SCORER, RECORDING),
    *(V4_TOPK, V4_SCORER, V41_TOPK, GLM_TOPK, GLM_SCORER, QWEN_TOPK, HY4_TOPK),
    *(invariance.ADMISSION, invariance.FIXED_CHOICES),
)
