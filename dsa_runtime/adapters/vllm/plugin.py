"""The vLLM plug-in's entry point. Nothing of vLLM is imported until the plug-in is on."""

import contextlib
import importlib.util

import torch

from dsa_runtime.adapters.engines.metrics import collect_from_workers
from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.vllm import invariance, patches
from dsa_runtime.adapters.vllm.models import VllmModels
from dsa_runtime.adapters.vllm.recording import VllmRecording
from dsa_runtime.adapters.vllm.worker import WorkerHooks
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError

_attached: list[Plugin] = []
_operators: list[torch.library.Library] = []  # an operator's kernel lives as long as its library


def register() -> None:
    """vLLM may call this more than once, and stops if it raises."""
    if not _attached and (config := PluginConfig.from_environment()) is not None:
        attach(plugin := Plugin("vllm", config))
        _attached.append(plugin)


def attach(plugin: Plugin) -> None:
    models, needs_every_selection = VllmModels(plugin), plugin.needed_by is not None
    invariant = False
    with contextlib.suppress(UnavailableError):  # a release that has no such mode
        if invariant := find("vllm.envs:VLLM_BATCH_INVARIANT"):
            plugin.needed_by = plugin.needed_by or "VLLM_BATCH_INVARIANT"
    hooks = WorkerHooks(plugin, models.coverage)
    if not plugin.require(patches.START, hooks):
        return
    plugin.apply(patches.RAY, hooks)
    if invariant:
        plugin.apply(invariance.ADMISSION, invariance.VllmInvariance(plugin, models.coverage))
    if importlib.util.find_spec("prometheus_client") is not None:
        collect_from_workers()

    if plugin.apply_main_topk(patches.TOPK, models.topk):
        if needs_every_selection:
            plugin.apply_supporting(patches.NO_FUSED_PREFILL, models.topk)
        if plugin.apply_main_scorer(patches.SCORER, models.indexer):
            _replace_operator()
            if not plugin.config.verify:  # a comparison runs vLLM's scorer
                plugin.apply_supporting(patches.NO_SCHEDULE, models.indexer)
        plugin.record(patches.RECORDING, patches.SCORER, VllmRecording)
    plugin.warn("loaded. Each process that loads a model reports what we cover")


def _replace_operator() -> None:
    """Most models call the function as a torch operator, which has kept the original."""
    library = torch.library.Library("vllm", "IMPL")
    key = find("vllm.platforms:current_platform").dispatch_key
    ours = find(patches.SCORER.patches[0].target)
    library.impl("sparse_attn_indexer", ours, key, allow_override=True)
    _operators.append(library)
