"""What the plug-in patches in vLLM, why, and the releases that it was tested on.

docs/engines.md says how to add a release.
"""

from dsa_runtime.adapters.engines.patches import Feature, Patch, Untested
from dsa_runtime.adapters.vllm import invariance, recording
from dsa_runtime.adapters.vllm.indexer import MODULE, IndexerArguments, VllmIndexer
from dsa_runtime.adapters.vllm.pooled_indexer import KPOOL, PooledArguments, PooledVllmIndexer
from dsa_runtime.adapters.vllm.topk import BLOCKS, VllmTopk
from dsa_runtime.adapters.vllm.worker import WorkerHooks

_BOTH = "0.35.0", "0.36.0"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_TOPK = "vllm.model_executor.layers.indexer_topk"
_SELECTOR = f"{_TOPK}:SparseIndexerTopk"
_METADATA = "vllm.v1.attention.backends.mla.indexer"
_ENGINE_SELECTS, _ENGINE_SCORES = "vLLM scores and selects", "vLLM scores and we select"
_SCORER_USES = (
    f"{MODULE}:should_skip_indexer_scoring",
    f"{MODULE}:mqa_logits_use_mx_scales",
    f"{_METADATA}:DeepSeekV32IndexerDecodeMetadata",
    f"{_METADATA}:DeepseekV32IndexerPrefillChunkMetadata",
    "vllm.forward_context:get_forward_context",
    "vllm.utils.torch_utils:_resolve_layer_name",
)
_EAGER_BREAK = f"{MODULE}:eager_break_during_capture"
USES_FUSED_PREFILL = "vllm.model_executor.kernels.attention.dsa.fused_mqa_topk:use_fused_mqa_topk"

START = Feature(
    "start-up",
    _BOTH,
    Untested.USED,
    "the plug-in is off",
    (
        Patch(f"{_WORKER}.load_model", WorkerHooks.load_model, "run trials, warm up, and report"),
        Patch(f"{_WORKER}.execute_model", WorkerHooks.execute_model, "count and check each step"),
    ),
    uses=("vllm.distributed:get_tp_group", "vllm.config:set_current_vllm_config"),
)
RAY = Feature(
    "Ray",
    _BOTH,
    Untested.USED,
    "engines that Ray starts have the plug-in only if their nodes have its variables",
    (
        Patch(
            "vllm.ray.ray_env:get_env_vars_to_copy",
            WorkerHooks.variables_for_ray,
            "Ray's actors do not inherit our variables",
        ),
    ),
)
TOPK = Feature(
    "the top-k",
    _BOTH,
    Untested.TRIED,
    _ENGINE_SELECTS,
    (
        Patch(f"{_SELECTOR}.forward", VllmTopk.forward, "select in decode", "topk_indices"),
        Patch(
            f"{_SELECTOR}.forward_prefill", VllmTopk.prefill, "select in prefill", "topk_indices"
        ),
        Patch(f"{_TOPK}:deep_select_topk", VllmTopk.deep_select, "bf16 prefills call it", "return"),
        Patch(f"{_SELECTOR}.takes_bf16_logits", VllmTopk.takes_bf16, "spare a float32 copy"),
        Patch(f"{_SELECTOR}.prefill_takes_bf16_logits", VllmTopk.prefill_takes_bf16, "the same"),
    ),
)
NO_FUSED_PREFILL = Feature(
    "switching off the fused prefill",
    _BOTH,
    Untested.USED,
    "vLLM selects in long prefills on SM100",
    (Patch(USES_FUSED_PREFILL, VllmTopk.never, "that kernel scores and selects at once"),),
)
SCORER = Feature(
    "the scorer",
    _BOTH,
    Untested.TRIED,
    _ENGINE_SCORES,
    (
        Patch(
            f"{MODULE}:sparse_attn_indexer",
            VllmIndexer.run,
            "score; the torch operator of the same name gets this function too",
            parameters=IndexerArguments,
            decorator=_EAGER_BREAK,
        ),
    ),
    uses=_SCORER_USES,
)
NO_SCHEDULE = Feature(
    "skipping DeepGEMM's decode schedule",
    _BOTH,
    Untested.UNUSED,
    "each decode step still plans for vLLM's own scorer",
    (
        Patch(
            f"{_METADATA}:get_paged_mqa_logits_metadata",
            VllmIndexer.schedule,
            "each decode step would plan for a scorer that never runs",
            everywhere=False,
        ),
    ),
)
GLM_SCORER = Feature(
    "GLM-5.3-Flash's scorer",
    _BOTH,
    Untested.TRIED,
    _ENGINE_SCORES,
    (
        Patch(
            f"{KPOOL}:sparse_attn_indexer_kpool",
            PooledVllmIndexer.run,
            "score",
            parameters=PooledArguments,
            decorator=_EAGER_BREAK,
        ),
    ),
    uses=(
        *_SCORER_USES,
        f"{KPOOL}:kpool_ops.expand_pools_and_append_tail",
        f"{KPOOL}:SPECIALIZED_KPOOL",
    ),
)
QWEN_TOPK = Feature(
    "Qwen's top-k",
    _BOTH,
    Untested.TRIED,
    _ENGINE_SELECTS,
    (
        Patch(
            "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer:_topk",
            VllmTopk.qwen,
            "select pooled keys",
            "block_indices",
        ),
    ),
)
_TO_US = "send the choice to deep_select_topk, which the top-k replaces"
V41_BLOCKS = Feature(
    "DeepSeek V4.1's choice of blocks",
    _BOTH,
    Untested.UNUSED,
    "vLLM chooses the candidate blocks",
    (
        Patch(f"{BLOCKS}:has_deep_select", VllmTopk.always, _TO_US, everywhere=False),
        Patch(f"{BLOCKS}:is_deep_select_supported", VllmTopk.always, _TO_US, everywhere=False),
        Patch(
            f"{BLOCKS}:get_deep_select_stride_requirement",
            VllmTopk.stride_requirement,
            _TO_US,
            everywhere=False,
        ),
    ),
    uses=(f"{BLOCKS}:select_candidate_blocks",),
)
V41_DECODE_BLOCKS = Feature(
    "DeepSeek V4.1's choice of blocks in its specialised decode",
    _BOTH,
    Untested.UNUSED,
    "vLLM chooses the candidate blocks in decode",
    (
        Patch(
            "vllm.models.deepseek_v41.nvidia.specialized_decode.attention.candidate_topk"
            ":select_candidate_blocks_cooperative",
            VllmTopk.blocks_in_decode,
            "choose as the other steps do",
        ),
    ),
)
RECORDING = Feature(
    "recording",
    _BOTH,
    Untested.USED,
    "nothing can be recorded",
    recording.PATCHES,
    sees_every_call=True,
)

FEATURES = (
    *(START, RAY, TOPK, NO_FUSED_PREFILL, SCORER, NO_SCHEDULE, RECORDING),
    *(GLM_SCORER, QWEN_TOPK, V41_BLOCKS, V41_DECODE_BLOCKS),
    *(invariance.ADMISSION, invariance.FIXED_CHOICES),
)
