"""The vLLM plug-in. The only module that imports vLLM, and only once it is switched on."""

import logging
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.attaching import cannot_attach, check_replaceable, engine_version, find
from dsa_runtime.errors import UnavailableError
from dsa_runtime.settings.config import plugin_switched_on
from dsa_runtime.topk.select import select_topk

_TESTED = "0.35.0"
_SELECTOR = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"
_FUSED_PREFILL = "VLLM_USE_FUSED_MQA_TOPK"

_log = logging.getLogger(__name__)


class _Methods:
    """What `SparseIndexerTopk`'s methods of the same names become."""

    def forward(
        self,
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
        select_topk(logits, lengths[:rows], topk_tokens, out=topk_indices[:rows, :topk_tokens])

    def forward_prefill(
        self,
        logits: Tensor,
        row_starts: Tensor | None,
        row_ends: Tensor,
        topk_indices: Tensor,
        topk_tokens: int,
    ) -> None:
        lengths = row_ends if row_starts is None else row_ends - row_starts
        out = topk_indices[: len(logits), :topk_tokens]
        select_topk(logits, lengths, topk_tokens, row_starts, out=out)

    def prefill_takes_bf16_logits(
        self, logits: Tensor, topk_tokens: int, dcp_world_size: int
    ) -> bool:
        """True would send the chunk to DeepSelect, past `forward_prefill`."""
        return False


_REPLACED = ("forward", "forward_prefill", "prefill_takes_bf16_logits")


def register() -> None:
    """The entry point. vLLM may call it more than once, and stops if it raises."""
    if not plugin_switched_on():
        return
    try:
        selector = find(_SELECTOR)
        if getattr(selector, "forward", None) is _Methods.forward:
            return
        for name in _REPLACED:
            check_replaceable(f"{_SELECTOR}.{name}", getattr(_Methods, name))
        _switch_off_fused_prefill(find("vllm.envs"))
    except (UnavailableError, AttributeError) as error:
        raise UnavailableError(cannot_attach("vllm", _TESTED, error)) from error
    for name in _REPLACED:
        setattr(selector, name, getattr(_Methods, name))
    # vLLM sets up only its own loggers, so only a warning is shown.
    _log.warning(
        "dsa-runtime is active in %s: prefill and decode top-k are ours, and %s is off",
        engine_version("vllm"),
        _FUSED_PREFILL,
    )


def _switch_off_fused_prefill(settings: Any) -> None:
    """That kernel scores and selects at once, and would never call us."""
    settings.environment_variables[_FUSED_PREFILL] = lambda: False
    if getattr(settings, _FUSED_PREFILL):
        raise UnavailableError(f"vLLM has already read {_FUSED_PREFILL}; set it to 0")
