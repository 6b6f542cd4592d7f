"""The SGLang plug-in's entry point. Nothing of SGLang is imported until the plug-in is on."""

import importlib.util

from dsa_runtime.adapters.engines.plugin import Plugin
from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.sglang import invariance, patches
from dsa_runtime.adapters.sglang.models import SGLangModels
from dsa_runtime.adapters.sglang.ray_actors import RayActors
from dsa_runtime.adapters.sglang.recording.hooks import SGLangRecording
from dsa_runtime.adapters.sglang.runner import RunnerHooks
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError


def register() -> None:
    """SGLang only logs a plug-in's `Exception`, so we stop it with `SystemExit`."""
    try:
        if (config := PluginConfig.from_environment()) is not None:
            attach(config)
    except Exception as error:
        raise SystemExit(f"dsa-runtime: {error}") from error


def attach(config: PluginConfig) -> None:
    plugin = Plugin("sglang", config)
    try:
        broadcast = find("sglang.srt.environ:envs.SGLANG_DSA_TOPK_BROADCAST")
        models = SGLangModels(plugin)
    except UnavailableError as error:
        plugin.do_without(patches.START, str(error))
        return
    if not plugin.require(patches.START, RunnerHooks(plugin, models.coverage)):
        return
    if importlib.util.find_spec("ray") is not None:
        plugin.apply(patches.RAY, RayActors())
    deterministic = invariance.SGLangInvariance(plugin, models.coverage)
    plugin.apply_supporting(invariance.ADMISSION, deterministic)
    if config.sync is not None:
        broadcast.set(config.sync == "broadcast")
    elif broadcast.get():
        plugin.indexers.sync = "broadcast"

    if plugin.apply_main_topk(patches.TOPK, models.topk):
        if plugin.indexers.sync == "broadcast":
            plugin.apply_supporting(patches.BROADCAST, models.topk)
        if not config.verify:  # a comparison runs SGLang's top-k, which needs its plan
            plugin.apply_supporting(patches.NO_PLAN, models.topk)
        plugin.apply_main_scorer(patches.SCORER, models.indexer)
        plugin.record(patches.RECORDING, patches.SCORER, SGLangRecording)
    plugin.warn(
        f"loaded, with sync {plugin.indexers.sync!r}. "
        "Each process that loads a model reports what we cover"
    )
