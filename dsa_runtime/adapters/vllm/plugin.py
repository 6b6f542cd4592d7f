"""The vLLM plug-in. Nothing of vLLM is imported until it is switched on."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.attaching import (
    cannot_attach,
    check_replaceable,
    optional_part,
    replace,
)
from dsa_runtime.adapters.engines.coverage import report
from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.engines.warming import warm_up
from dsa_runtime.adapters.finding import engine_version, find
from dsa_runtime.adapters.vllm.indexer import VllmIndexer, check_vllm_unchanged
from dsa_runtime.adapters.vllm.models import VllmModels
from dsa_runtime.adapters.vllm.recording import VllmRecording
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError

_TESTED = "0.35.0"
_SELECTOR = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_FUSED_PREFILL = "VLLM_USE_FUSED_MQA_TOPK"

_log = logging.getLogger(__name__)
_attached: list[EngineIndexers] = []
_operators: list[torch.library.Library] = []  # an operator's kernel lives as long as its library


class _Methods:
    """What `SparseIndexerTopk`'s methods of the same names become."""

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

    def forward_prefill(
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

    def prefill_takes_bf16_logits(
        self, selector: Any, logits: Tensor, topk_tokens: int, dcp_world_size: int
    ) -> bool:
        """True would send the chunk to DeepSelect, past `forward_prefill`."""
        return False


_REPLACED = ("forward", "forward_prefill", "prefill_takes_bf16_logits")


def register() -> None:
    """The entry point. vLLM may call it more than once, and stops if it raises."""
    if (config := PluginConfig.from_environment()) is None:
        return
    try:
        _attach(config)
    except (UnavailableError, AttributeError) as error:
        raise UnavailableError(cannot_attach("vllm", _TESTED, error)) from error


def _attach(config: PluginConfig) -> None:
    """Everything is checked before anything is replaced."""
    if _attached:
        return
    indexers = EngineIndexers(config, config.sync or "replicated")
    methods = {f"{_SELECTOR}.{name}": getattr(_Methods(indexers), name) for name in _REPLACED}
    for target, ours in methods.items():
        check_replaceable(target, ours)
    indexer = worker = None
    with indexers.falling_back("vllm"):
        indexer = VllmIndexer(indexers)
        if config.scorer is None:
            check_vllm_unchanged()
    recording = VllmRecording(config, indexer and indexers) if config.record else None
    with optional_part(config, "vllm", "there is no warm-up and no report of what we cover"):
        find(f"{_WORKER}.load_model")
        worker = find(_WORKER)
    _switch_off_fused_prefill(find("vllm.envs"))

    replace(methods)
    _attached.append(indexers)
    if indexer is not None:
        _replace_indexer(indexer)
    if worker is not None:
        _follow_loading(worker, indexers, VllmModels(indexers, indexer))
    if recording is not None:
        recording.install()
    # vLLM sets up only its own loggers, so only a warning is shown.
    _log.warning(
        "dsa-runtime is active in %s, and %s is off; what it covers follows once a model is loaded",
        engine_version("vllm"),
        _FUSED_PREFILL,
    )


def _switch_off_fused_prefill(settings: Any) -> None:
    """That kernel scores and selects at once, and would never call us."""
    settings.environment_variables[_FUSED_PREFILL] = lambda: False
    if getattr(settings, _FUSED_PREFILL):
        raise UnavailableError(f"vLLM has already read {_FUSED_PREFILL}; set it to 0")


def _replace_indexer(indexer: VllmIndexer) -> None:
    """Models call the function by name, or as an operator, at which vLLM splits compiled graphs."""
    ours = indexer.install()
    library = torch.library.Library("vllm", "IMPL")
    key = find("vllm.platforms:current_platform").dispatch_key
    library.impl("sparse_attn_indexer", ours, key, allow_override=True)
    _operators.append(library)


def _follow_loading(worker: Any, indexers: EngineIndexers, models: VllmModels) -> None:
    """vLLM profiles its memory next, and may capture graphs for that."""
    load_model = worker.load_model

    @functools.wraps(load_model)
    def load_and_prepare(self: Any, *args: Any, **kwargs: Any) -> None:
        load_model(self, *args, **kwargs)
        _prepare(self, indexers, models)

    worker.load_model = load_and_prepare


def _prepare(worker: Any, indexers: EngineIndexers, models: VllmModels) -> None:
    group, device = find("vllm.distributed:get_tp_group")(), worker.device
    if indexers.sync != "replicated" and worker.parallel_config.use_ubatching:
        _log.warning(
            "dsa-runtime: sync is %r, but microbatches run on two threads, which cannot share our "
            "collectives; every rank selects for itself",
            indexers.sync,
        )
        indexers.sync = "replicated"
    sync = indexers.sync if group.world_size > 1 else "replicated"
    target = worker.get_model()
    for model in (target, worker.get_draft_model()):
        if model is None:
            continue
        coverage = models.coverage(model, device)
        if coverage or model is target:
            report("vllm", model, coverage, sync, needed=indexers.config.strict and model is target)
        warm_up(coverage, indexers, group, device)
