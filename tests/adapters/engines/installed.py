"""Making engines without their dependencies behave as if installed."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections import defaultdict
from unittest import mock

import pytest
import torch

from dsa_runtime.adapters.engines import attaching
from dsa_runtime.adapters.vllm import indexer as vllm_indexer
from dsa_runtime.adapters.vllm import plugin as vllm_plugin


def skip_without(engine):
    """An engine that is there but fails to import is a failure, where `importorskip` may skip."""
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}: make test-engines")
    interpret_triton()


@functools.cache
def interpret_triton():
    """Without a GPU, the engines' Triton kernels run in Python. Call it before they load."""
    if not torch.cuda.is_available():
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        from triton.runtime import interpreter

        # It makes integers of a mask that is combined with a scalar, and then refuses them.
        memory = interpreter._interpreter
        load, store = memory.load, memory.store
        memory.load = lambda places, mask, *more: load(places, mask.astype(bool), *more)
        memory.store = lambda places, values, mask: store(places, values, mask.astype(bool))


@contextlib.contextmanager
def as_if_on_a_gpu():
    """For the engines' launchers of Triton kernels, which refuse CPU tensors and pin memory."""
    pinning = torch.tensor

    def is_cuda(_):
        return not sys._getframe(1).f_globals["__name__"].startswith("dsa_runtime")

    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(is_cuda)),
        mock.patch("torch.tensor", lambda *args, pin_memory=0, **more: pinning(*args, **more)),
    ):
        yield


@functools.cache
def let_torchvision_import():
    """Both engines import it. PyPI's build cannot load its operators beside a CPU-only torch."""
    builds = [each.version for each in importlib.metadata.distributions(name="torchvision")]
    if "+cpu" in torch.__version__ and builds and "+cpu" not in builds[0]:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def load_vllm_plugins_again():
    from vllm import plugins

    plugins.plugins_loaded = False
    plugins.load_general_plugins()


@contextlib.contextmanager
def restoring_replacements():
    """Undo each `put_in_place` of the block."""
    replaced, put_in_place = [], attaching.put_in_place

    def remember(target, ours):
        replaced.append((target, attaching.find(target)))
        put_in_place(target, lambda *args, **kwargs: ours(*args, **kwargs))  # each its own object
        functools.update_wrapper(attaching.find(target), ours)

    users = attaching, vllm_indexer
    with contextlib.ExitStack() as patches:
        for module in users:
            patches.enter_context(mock.patch.object(module, "put_in_place", remember))
        yield replaced
    for target, stock in reversed(replaced):
        put_in_place(target, stock)


@contextlib.contextmanager
def restoring_sglang():
    """Inside, SGLang loads its plug-ins again. Afterwards, all that they replaced is put back."""
    from sglang.srt import plugins

    registry, apply = plugins.HookRegistry, plugins.HookRegistry._apply_target

    def remember(target, hooks):
        path, _, name = target.rpartition(".")
        owner = attaching.find(path)
        module, _, kind = path.rpartition(".")
        replaced.append(
            (
                f"{module}:{kind}.{name}" if isinstance(owner, type) else f"{path}:{name}",
                vars(owner)[name],
            )
        )
        apply(target, hooks)

    with (
        restoring_replacements() as replaced,
        mock.patch.object(plugins, "_plugins_loaded", False),
        mock.patch.multiple(
            registry, _hooks=defaultdict(list), _patched=set(), _apply_target=remember
        ),
    ):
        yield


@contextlib.contextmanager
def restoring_vllm():
    from vllm import envs
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
    from vllm.v1.worker.gpu_worker import Worker

    methods = {name: getattr(SparseIndexerTopk, name) for name in vllm_plugin._REPLACED}
    with (
        restoring_replacements(),
        mock.patch.multiple(SparseIndexerTopk, **methods),
        mock.patch.object(Worker, "load_model", Worker.load_model),
        mock.patch.dict(envs.environment_variables),
    ):
        yield
    vllm_plugin._attached.clear()
    while vllm_plugin._operators:
        vllm_plugin._operators.pop()._destroy()
