"""The SGLang plug-in. The only module that imports SGLang, and only once it is switched on."""

import atexit
import logging
from typing import Any

import torch
from torch import Tensor

from dsa_comm import Broadcaster
from dsa_comm.torch_private import timeout_of
from dsa_runtime.adapters.attaching import cannot_attach, check_replaceable, engine_version, find
from dsa_runtime.adapters.sglang.topk import DSATopKBackend
from dsa_runtime.errors import ConfigError
from dsa_runtime.settings.config import RuntimeConfig, plugin_switched_on
from dsa_runtime.topk.registry import create_backend

_TESTED = "1.0.1"
_DSA = "sglang.srt.layers.attention.dsa"
_BACKEND = f"{_DSA}.dsa_topk_backend:DSATopKBackend"
_BROADCAST = f"{_DSA}.dsa_indexer:_broadcast_indexer_topk_from_rank0_impl"

_log = logging.getLogger(__name__)


def register() -> None:
    """The entry point. SGLang only logs a plug-in's `Exception`, so a failure is a `SystemExit`."""
    try:
        if plugin_switched_on():
            _attach()
    except ConfigError as error:
        raise SystemExit(f"dsa-runtime: {error}") from error
    except Exception as error:
        raise SystemExit(cannot_attach("sglang", _TESTED, error)) from error


class _Hooks:
    """Our replacements for SGLang's functions.

    SGLang's settings still decide whether indices are mapped to cache slots and whether they are
    broadcast, because its attention reads the same settings.
    """

    def __init__(self) -> None:
        self.settings = find("sglang.srt.environ:envs")
        self._parallel = find("sglang.srt.runtime_context:get_parallel")
        self._plain = RuntimeConfig()
        tie_break = RuntimeConfig.from_environment().flashinfer_tie_break
        self._as_flashinfer = RuntimeConfig(tie_break=tie_break)
        self._broadcasters: dict[Any, Broadcaster] = {}

    def topk_func(self, theirs: Any, *args: Any, **kwargs: Any) -> Tensor:
        return DSATopKBackend.NATIVE.topk_func(*args, **kwargs, config=self._config(theirs))

    def topk_transform(self, theirs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self.settings.SGLANG_DSA_FUSE_TOPK.get():
            kwargs["force_unfused_topk"] = True
        return DSATopKBackend.NATIVE.topk_transform(*args, **kwargs, config=self._config(theirs))

    def broadcast(self, topk_indices: Tensor) -> None:
        """The first call opens the group. SGLang runs a step eagerly before it captures one."""
        group = self._parallel().attn_tp_group
        if group.world_size == 1:
            return
        broadcaster = self._broadcasters.get(group.device_group)
        if broadcaster is None:
            # A rank may compile DeepGEMM for many minutes, so allow what SGLang's group allows.
            timeout = timeout_of(group.device_group, topk_indices.device)
            broadcaster = Broadcaster(group, topk_indices.device, timeout=timeout)
            self._broadcasters[group.device_group] = broadcaster
            atexit.register(broadcaster.close)
            _log.info("dsa-runtime broadcasts over %s", broadcaster.describe())
        broadcaster.broadcast(topk_indices)

    def model_loads(self, *_: Any, **__: Any) -> None:
        """Runs as SGLang builds a DSA attention backend, once the split is known."""
        if torch.cuda.is_available():
            create_backend("native", self._plain).prepare(torch.device("cuda"))
        if self._parallel().attn_dcp_size > 1:
            _log.warning("dsa-runtime: decode context parallelism keeps SGLang's own decode top-k")

    def _config(self, theirs: Any) -> RuntimeConfig:
        return self._as_flashinfer if theirs.is_flashinfer() else self._plain


def _attach() -> None:
    registry = find("sglang.srt.plugins.hook_registry:HookRegistry")
    kinds = find("sglang.srt.plugins.hook_registry:HookType")
    hooks = _Hooks()
    # SGLang applies hooks later and only logs a failure, so look at every target now.
    check_replaceable(f"{_BACKEND}.topk_func", DSATopKBackend.topk_func)
    check_replaceable(f"{_BACKEND}.topk_transform", DSATopKBackend.topk_transform)
    find(f"{_BACKEND}.resolve")
    wanted: list[tuple[str, Any, Any]] = [
        (f"{_BACKEND}.topk_func", hooks.topk_func, kinds.REPLACE),
        (f"{_BACKEND}.topk_transform", hooks.topk_transform, kinds.REPLACE),
        (f"{_BACKEND}.resolve", hooks.model_loads, kinds.BEFORE),
    ]
    if broadcasts := hooks.settings.SGLANG_DSA_TOPK_BROADCAST.get():
        check_replaceable(_BROADCAST, hooks.broadcast)
        wanted.append((_BROADCAST, hooks.broadcast, kinds.REPLACE))
    lite = hooks.settings.SGLANG_OPT_USE_PREFILL_LITE_TOPK.get()
    for target, hook, kind in wanted:
        registry.register(target.replace(":", "."), hook, kind)
    # Plug-ins load before SGLang sets up logging, when only a warning is shown.
    _log.warning(
        "dsa-runtime is active in %s: prefill and decode top-k are ours, and %s",
        engine_version("sglang"),
        "so is the broadcast" if broadcasts else "every rank selects for itself",
    )
    if lite:
        _log.warning(
            "dsa-runtime: SGLANG_OPT_USE_PREFILL_LITE_TOPK keeps SGLang's own top-k in long "
            "prefills; unset it to use ours"
        )
