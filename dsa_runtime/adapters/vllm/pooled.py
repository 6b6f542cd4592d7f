"""Our top-k for the selections of vLLM's pooling models that do not pass `SparseIndexerTopk`."""

import sys

from torch import Tensor

from dsa_runtime.adapters.engines.attaching import check_unchanged, replace
from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.finding import find

_BLOCKS = "vllm.model_executor.kernels.attention.dsa.candidate_blocks"
_DECODE_BLOCKS = "vllm.models.deepseek_v41.nvidia.specialized_decode.attention.candidate_topk"
_DIGESTS = {f"{_BLOCKS}:select_candidate_blocks": "85b5755c0a61"}


def attach_qwen(indexers: EngineIndexers) -> None:
    def select(
        logits: Tensor,
        visible_blocks: Tensor,
        token_topk: int,
        compress_ratio: int,
        block_indices: Tensor,
        topk_workspace: Tensor,
        topk_backend: str,
        prefill: bool,
    ) -> None:
        indexers.topk(logits, visible_blocks, token_topk // compress_ratio, out=block_indices)

    replace({"vllm.models.qwen4_exp.nvidia.ops.qsa_indexer:_topk": select})


def attach_candidate_blocks(indexers: EngineIndexers) -> None:
    """DeepSeek V4.1 chooses its candidate blocks with DeepSelect, whose place our top-k takes."""
    check_unchanged(_DIGESTS)
    if _DECODE_BLOCKS in sys.modules:
        replace({f"{_DECODE_BLOCKS}:select_candidate_blocks_cooperative": _blocks_in_decode})
    vars(find(_BLOCKS)).update(
        has_deep_select=lambda: True,
        is_deep_select_supported=lambda scores, k: True,
        get_deep_select_stride_requirement=lambda: (16, 4),  # bytes, of the scores and the result
        deep_select_topk=lambda scores, k, end, output_idx: indexers.topk(
            scores, end, k, out=output_idx
        ),
    )


def _blocks_in_decode(logits: Tensor, row_ends: Tensor, block_size: int, out: Tensor) -> None:
    select = sys.modules[_BLOCKS].select_candidate_blocks
    select(logits, None, row_ends, out.shape[1], block_size, out)
