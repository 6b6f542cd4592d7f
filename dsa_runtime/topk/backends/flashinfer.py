"""FlashInfer's top-k kernels. The only module that imports FlashInfer."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.limits import TIE_BREAKS
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.config.spelling import not_among
from dsa_runtime.errors import ConfigError
from dsa_runtime.topk.library import (
    LibraryBackend,
    LibraryCall,
    as_int32,
    table_owners,
    token_table,
)
from dsa_runtime.topk.optional import import_optional
from dsa_runtime.topk.request import IndexMap

_TIE_BREAK_CODES = {None: 0, "small": 1, "large": 2}


class FlashInferBackend(LibraryBackend):
    name = "flashinfer"
    # Its graph-safe kernel stops at a k of 2,048.
    capabilities = Capabilities(
        devices=("cuda",), k=range(1, 2049), tie_breaks=TIE_BREAKS, fused=True, exact=True
    )

    def __init__(self, config: RuntimeConfig) -> None:
        if config.flashinfer_tie_break not in _TIE_BREAK_CODES:
            given = config.flashinfer_tie_break
            raise ConfigError(not_among("flashinfer_tie_break", given, TIE_BREAKS))
        super().__init__(config)
        parameters = inspect.signature(self._library.top_k_page_table_transform).parameters
        self._has_pages = {"page_size", "page_table_row_starts"} <= parameters.keys()

    @classmethod
    def capabilities_with(cls, config: RuntimeConfig) -> Capabilities:
        repeats = config.flashinfer_deterministic
        settles_ties = bool(config.tie_break or config.flashinfer_tie_break)
        return dataclasses.replace(
            cls.capabilities, repeats=repeats, batch_invariant=repeats and settles_ties
        )

    @classmethod
    def load(cls) -> Any:
        needs = ("top_k_ragged_transform", "top_k_page_table_transform")
        return import_optional("flashinfer", "flashinfer-python", "0.6.10", needs)

    def positions(self, windows: LibraryCall) -> Tensor:
        # FlashInfer's plain `top_k` takes no lengths, so use its ragged kernel with zero offsets.
        return self._ragged(windows, torch.zeros_like(windows.lengths))

    def mapped(self, windows: LibraryCall, mapping: IndexMap) -> Tensor | None:
        table, page_size, _, offsets = mapping
        if offsets is not None:
            return self._ragged(windows, as_int32(offsets))
        # Early releases apply `row_starts` to the page table as well as to the scores.
        if table is None or (windows.starts is not None and not self._has_pages):
            return None
        options = self._options(windows)
        if self._has_pages and page_size.bit_count() == 1:
            options["page_size"] = page_size
        else:
            table = token_table(table, page_size, windows.scores.shape[1])
        if windows.starts is not None:
            options["page_table_row_starts"] = torch.zeros_like(windows.lengths)
        owners = table_owners(mapping)
        indices: Tensor = self._library.top_k_page_table_transform(
            windows.scores.contiguous(),
            as_int32(table[: len(windows.scores)] if owners is None else table),
            windows.lengths,
            windows.k,
            row_to_batch=owners,
            **options,
        )
        return indices

    def _ragged(self, windows: LibraryCall, offsets: Tensor) -> Tensor:
        scores, options = windows.scores.contiguous(), self._options(windows)
        indices: Tensor = self._library.top_k_ragged_transform(
            scores, offsets, windows.lengths, windows.k, **options
        )
        return indices

    def _options(self, windows: LibraryCall) -> dict[str, Any]:
        return {
            "deterministic": self.config.flashinfer_deterministic,
            "tie_break": _TIE_BREAK_CODES[windows.tie_break or self.config.flashinfer_tie_break],
            # Without this, its choice of kernel depends on the lengths seen at capture.
            "dsa_graph_safe": True,
            "row_starts": windows.starts,
        }
