"""Our top-k in place of vLLM's, for scores that vLLM computed."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.finding import find

BLOCKS = "vllm.model_executor.kernels.attention.dsa.candidate_blocks"


class VllmTopk:
    """Each method has the parameters of the vLLM function that it replaces."""

    def __init__(self, indexers: EngineIndexers) -> None:
        self._topk = indexers.topk

    def forward(
        self,
        selector: Any,
        logits: Tensor,
        seq_lens: Tensor,
        next_n: int,
        topk_indices: Tensor,
        topk_tokens: int,
        max_seq_len: int,
    ) -> None:
        """`seq_lens` has a length for each row, or for each request of `next_n` rows."""
        rows, lengths = len(logits), seq_lens.reshape(-1)
        if len(lengths) < rows:
            shorter_by = torch.arange(
                next_n - 1, -1, -1, dtype=lengths.dtype, device=lengths.device
            )
            lengths = (lengths[:, None] - shorter_by).flatten()
        self._topk(logits, lengths[:rows], topk_tokens, out=topk_indices[:rows, :topk_tokens])

    def prefill(
        self,
        selector: Any,
        logits: Tensor,
        row_starts: Tensor | None,
        row_ends: Tensor,
        topk_indices: Tensor,
        topk_tokens: int,
    ) -> None:
        lengths = row_ends if row_starts is None else row_ends - row_starts
        out = topk_indices[: len(logits), :topk_tokens]
        self._topk(logits, lengths, topk_tokens, row_starts, out=out)

    def deep_select(
        self,
        input: Tensor,
        topk: int,
        end: Tensor | None = None,
        output_idx: Tensor | None = None,
        indices_dtype: torch.dtype = torch.int32,
        mask_out_of_range: bool = False,
    ) -> Tensor:
        if output_idx is None:
            return self._topk(input, end, topk).to(indices_dtype)
        out = output_idx[: len(input), :topk]
        if out.dtype == torch.int32:
            self._topk(input, end, topk, out=out)
        else:
            out.copy_(self._topk(input, end, topk))
        return output_idx

    def takes_bf16(self, selector: Any, logits: Tensor, topk_tokens: int, num_rows: int) -> bool:
        return logits.dtype == torch.bfloat16 and logits.stride(1) == 1

    def prefill_takes_bf16(
        self, selector: Any, logits: Tensor, topk_tokens: int, dcp_world_size: int
    ) -> bool:
        """vLLM's merge under decode context parallelism reads float32 scores."""
        return dcp_world_size == 1 and self.takes_bf16(selector, logits, topk_tokens, len(logits))

    def qwen(
        self,
        logits: Tensor,
        visible_blocks: Tensor,
        token_topk: int,
        compress_ratio: int,
        block_indices: Tensor,
        topk_workspace: Tensor,
        topk_backend: str,
        prefill: bool,
    ) -> None:
        self._topk(logits, visible_blocks, token_topk // compress_ratio, out=block_indices)

    def blocks_in_decode(
        self, logits: Tensor, row_ends: Tensor, block_size: int, out: Tensor
    ) -> None:
        select = find(f"{BLOCKS}:select_candidate_blocks")
        select(logits, None, row_ends, out.shape[1], block_size, out)

    def stride_requirement(self) -> tuple[int, int]:
        """The alignment of a row of scores and of a row of results, in bytes."""
        return 16, 4

    def always(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def never(self, *args: Any, **kwargs: Any) -> bool:
        return False
