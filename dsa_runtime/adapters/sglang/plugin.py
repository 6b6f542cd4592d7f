"""The SGLang plug-in. Nothing of SGLang is imported until it is switched on."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.adapters.engines.attaching import cannot_attach, check_replaceable, optional_part
from dsa_runtime.adapters.engines.coverage import OurRole, report
from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.engines.warming import warm_up
from dsa_runtime.adapters.finding import engine_version, find
from dsa_runtime.adapters.sglang.indexer import SGLangIndexer, check_sglang_unchanged
from dsa_runtime.adapters.sglang.models import USES_MEGAKERNEL, SGLangModels
from dsa_runtime.adapters.sglang.recording.hooks import SGLangRecording
from dsa_runtime.adapters.sglang.topk import DSATopKBackend
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.config.settings import RuntimeConfig
from dsa_runtime.errors import ConfigError
from dsa_runtime.topk.registry import create_backend

_TESTED = "1.0.1"
_DSA = "sglang.srt.layers.attention.dsa"
_BACKEND = f"{_DSA}.dsa_topk_backend:DSATopKBackend"
_BROADCAST = f"{_DSA}.dsa_indexer:_broadcast_indexer_topk_from_rank0_impl"
_PLAN = "sglang.srt.layers.attention.dsa_backend:DeepseekSparseAttnBackend._build_topk_v2_plan"
_ALLOCATE = "sglang.srt.model_executor.model_runner:ModelRunner.alloc_memory_pool"

_log = logging.getLogger(__name__)


def register() -> None:
    """The entry point. SGLang only logs a plug-in's `Exception`, so a failure is a `SystemExit`."""
    try:
        if (config := PluginConfig.from_environment()) is not None:
            _attach(config)
    except ConfigError as error:
        raise SystemExit(f"dsa-runtime: {error}") from error
    except Exception as error:
        raise SystemExit(cannot_attach("sglang", _TESTED, error)) from error


class _Hooks:
    """Our replacements for SGLang's top-k and its broadcast.

    SGLang's settings still decide whether indices are mapped to cache slots and whether they are
    broadcast, because its attention reads the same settings.
    """

    def __init__(self, config: PluginConfig) -> None:
        self.settings = find("sglang.srt.environ:envs")
        self.parallel = find("sglang.srt.runtime_context:get_parallel")
        self._plain = RuntimeConfig()
        tie_break = RuntimeConfig.from_environment().flashinfer_tie_break
        self._as_flashinfer = RuntimeConfig(tie_break=tie_break)
        theirs = "broadcast" if self.settings.SGLANG_DSA_TOPK_BROADCAST.get() else "replicated"
        self.indexers = EngineIndexers(config, config.sync or theirs)

    def topk_func(self, theirs: Any, *args: Any, **kwargs: Any) -> Tensor:
        return DSATopKBackend.NATIVE.topk_func(*args, **kwargs, config=self.config_for(theirs))

    def topk_transform(self, theirs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self.settings.SGLANG_DSA_FUSE_TOPK.get():
            kwargs["force_unfused_topk"] = True
        return DSATopKBackend.NATIVE.topk_transform(*args, **kwargs, config=self.config_for(theirs))

    def broadcast(self, topk_indices: Tensor) -> None:
        group = self.parallel().attn_tp_group
        if group.world_size > 1:
            self.indexers.broadcaster(group, topk_indices.device).broadcast(topk_indices)

    def model_loads(self, *_: Any, **__: Any) -> None:
        """Runs when SGLang builds a DSA attention backend, by which time its TP groups exist."""
        if torch.cuda.is_available():
            create_backend("native", self._plain).prepare(torch.device("cuda"))
        if self.parallel().attn_dcp_size > 1:
            _log.warning("dsa-runtime: decode context parallelism keeps SGLang's own decode top-k")

    def config_for(self, theirs: Any) -> RuntimeConfig:
        return self._as_flashinfer if theirs.is_flashinfer() else self._plain

    def tie_break(self, theirs: Any) -> str | None:
        return self.config_for(theirs).tie_break


def _attach(config: PluginConfig) -> None:
    """SGLang applies hooks later and only logs a failure, so every target is checked here."""
    registry = find("sglang.srt.plugins.hook_registry:HookRegistry")
    kinds = find("sglang.srt.plugins.hook_registry:HookType")
    hooks = _Hooks(config)
    check_replaceable(f"{_BACKEND}.topk_func", DSATopKBackend.topk_func)
    check_replaceable(f"{_BACKEND}.topk_transform", DSATopKBackend.topk_transform)
    find(f"{_BACKEND}.resolve")
    wanted: list[tuple[str, Any, Any]] = [
        (f"{_BACKEND}.topk_func", hooks.topk_func, kinds.REPLACE),
        (f"{_BACKEND}.topk_transform", hooks.topk_transform, kinds.REPLACE),
        (f"{_BACKEND}.resolve", hooks.model_loads, kinds.BEFORE),
    ]
    indexers, indexer = hooks.indexers, None
    if indexers.sync == "broadcast":
        check_replaceable(_BROADCAST, hooks.broadcast)
        wanted.append((_BROADCAST, hooks.broadcast, kinds.REPLACE))
    with indexers.falling_back("sglang"):
        indexer = SGLangIndexer(indexers, hooks.tie_break)
        wanted += ((target, hook, kinds.AROUND) for target, hook in indexer.hooks.items())
        if config.scorer is None:
            check_sglang_unchanged()
    if not indexers.fell_back:  # an indexer that we do not know may need the plan
        with optional_part(config, "sglang", "each step still plans for SGLang's own top-k"):
            check_replaceable(_PLAN, planning := _Planning(hooks), wraps=True)
            wanted.append((_PLAN, planning, kinds.AROUND))
    if config.record:
        recording = SGLangRecording(config, indexer and indexers)
        wanted += ((target, hook, kinds.AROUND) for target, hook in recording.hooks.items())
    with optional_part(config, "sglang", "there is no warm-up and no report of what we cover"):
        find(_ALLOCATE)
        find(USES_MEGAKERNEL)
        wanted.append((_ALLOCATE, _Preparation(hooks, indexers, indexer), kinds.AROUND))

    if config.sync is not None:
        hooks.settings.SGLANG_DSA_TOPK_BROADCAST.set(config.sync == "broadcast")
    for target, hook, kind in wanted:
        registry.register(target.replace(":", "."), hook, kind)
    # Plug-ins load before SGLang sets up logging, when only a warning is shown.
    _log.warning(
        "dsa-runtime is active in %s, with sync %r; what it covers follows once a model is loaded",
        engine_version("sglang"),
        indexers.sync,
    )
    if hooks.settings.SGLANG_OPT_USE_PREFILL_LITE_TOPK.get():
        _log.warning(
            "dsa-runtime: SGLANG_OPT_USE_PREFILL_LITE_TOPK keeps SGLang's own top-k in the long "
            "prefills that it scores; unset it to use ours"
        )


class _Planning:
    """SGLang would compile its own top-k, and plan for it in every step, though none runs."""

    def __init__(self, hooks: _Hooks) -> None:
        self._parallel, self._uses_megakernel = hooks.parallel, find(USES_MEGAKERNEL)

    def __call__(self, plan: Callable[..., Any], backend: Any, seqlens_expanded: Tensor) -> Any:
        keeps_its_own = self._parallel().attn_dcp_size > 1 or self._uses_megakernel()
        return plan(backend, seqlens_expanded) if keeps_its_own else None


class _Preparation:
    """Wraps the sizing of SGLang's cache, which comes after loading and before any capture."""

    def __init__(
        self, hooks: _Hooks, indexers: EngineIndexers, indexer: SGLangIndexer | None
    ) -> None:
        self._hooks, self._indexers = hooks, indexers
        self._models = SGLangModels(indexers, indexer, hooks.tie_break)
        self._schedule = find("sglang.srt.runtime_context:get_schedule")

    def __call__(self, allocate: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
        indexers, group = self._indexers, self._hooks.parallel().attn_tp_group
        on_gpu = runner.device == "cuda"
        device = torch.device("cuda", runner.gpu_id) if on_gpu else torch.device(runner.device)
        sync = indexers.sync if group.world_size > 1 else "replicated"

        # SGLang gives its cache what is free now, so all that we need must be taken by then.
        hoped = self._models.coverage(runner.model, None, device)
        warm_up(hoped, indexers, group, device)
        sizes = [(each.k, each.heads) for _, each in hoped if each.role is OurRole.SCORES]
        schedule, held = self._schedule(), None
        if sizes and not runner.is_draft_worker:
            rows = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
            held = indexers.reserve(rows, *max(sizes), device)
        result = allocate(runner, *args, **kwargs)
        del held

        coverage = self._models.coverage(runner.model, runner.token_to_kv_pool, device)
        if coverage or not runner.is_draft_worker:
            needed = indexers.config.strict and not runner.is_draft_worker
            report("sglang", runner.model, coverage, sync, needed=needed)
        return result
