"""DeepGEMM's paged kernel as a scorer, for matching an engine's scores bit for bit."""

from typing import Any

import torch
from torch import Tensor

from dsa_runtime.cache.fp8 import FP8_KEYS
from dsa_runtime.cache.key_format import PAGE_TOKENS
from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.indexer.scorers.native import Scoring

# Its scheduler keeps a number for each row of a launch in shared memory.
_ROWS_A_LAUNCH = 1024


def import_deep_gemm() -> Any:
    try:
        import deep_gemm
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        raise UnavailableError(
            f"scorer='deep_gemm' needs DeepGEMM, which failed to load ({error}); "
            "install it with: pip install sgl-deep-gemm"
        ) from error
    return deep_gemm


class DeepGemmScorer:
    """Every row is scored as a decode row, since DeepGEMM's prefill kernel cannot read pages."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise UnavailableError(f"scorer='deep_gemm' needs a GPU; the runtime is on {device}")
        self._library = import_deep_gemm()

    def __call__(self, request: Scoring, scratch: Tensor) -> Tensor:
        queries, weights, pages, windows, _, _ = request
        if queries.shape[1] < 32:
            raise ArgumentError(f"scorer='deep_gemm' takes 32 or 64 heads, got {queries.shape[1]}")
        library, columns = self._library, scratch.shape[1]
        cache = pages.view(len(pages), PAGE_TOKENS, 1, FP8_KEYS.head_size + 4)
        with torch.cuda.device(pages.device):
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
                arguments = queries[rows, None], cache, weights[rows], lengths
                scratch[rows] = library.fp8_paged_mqa_logits(
                    *arguments, table.int().contiguous(), plan, columns, clean_logits=False
                )
        return scratch
