"""DeepGEMM's paged kernel as a scorer, for matching an engine's scores bit for bit."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.indexer.scorers.base import Scorer, Scoring
from dsa_runtime.topk.optional import import_optional

# Its scheduler keeps a number for each row of a launch in shared memory.
_ROWS_A_LAUNCH = 1024


def import_deep_gemm() -> Any:
    needs = "fp8_fp4_paged_mqa_logits", "get_paged_mqa_logits_metadata", "get_num_sms"
    return import_optional("deep_gemm", "sgl-deep-gemm", "0.1.4", needs)


class DeepGemmScorer(Scorer):
    """Every row is scored as a decode row, since DeepGEMM's prefill kernel cannot read pages."""

    name = "deep_gemm"

    def __init__(self, device: torch.device, config: KernelConfig) -> None:
        super().__init__(device, config)
        if device.type != "cuda":
            raise UnavailableError(f"scorer='deep_gemm' needs a GPU; the runtime is on {device}")
        self._library = import_deep_gemm()

    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        queries, weights, keys, windows, _, _ = request
        if keys.key_format is not FP8_KEYS:
            raise ArgumentError(
                f"scorer='deep_gemm' takes FP8 keys with float32 scales, got key_format="
                f"{keys.key_format.name!r} with scale_format={keys.quantisation.scale_format!r}"
            )
        if queries.shape[1] < 32:
            raise ArgumentError(f"scorer='deep_gemm' takes 32 or 64 heads, got {queries.shape[1]}")
        library, columns = self._library, scratch.shape[1]
        cache = keys.data.view(keys.pages, PAGE_TOKENS, 1, keys.key_format.token_bytes)
        with torch.cuda.device(keys.device):
            for first in range(0, len(queries), _ROWS_A_LAUNCH):
                rows = slice(first, first + _ROWS_A_LAUNCH)
                table, lengths, owners, _ = windows.take(rows)
                table = table[:, : columns // PAGE_TOKENS]
                table = (
                    table[: len(lengths)]
                    if owners is None
                    else table[owners.clamp(0, len(table) - 1)]
                )
                lengths = lengths.clamp(1, columns).int()[:, None]
                plan = library.get_paged_mqa_logits_metadata(
                    lengths, PAGE_TOKENS, library.get_num_sms()
                )
                fp8 = queries[rows, None], None  # only FP4 queries have scales of their own
                scratch[rows] = library.fp8_fp4_paged_mqa_logits(
                    fp8, cache, weights[rows], lengths, table.int().contiguous(), plan, columns
                )
        return scratch
