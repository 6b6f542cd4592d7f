"""Making engines without their dependencies behave as if installed."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from dsa_runtime.adapters.engines import patches, plugin
from dsa_runtime.adapters.finding import find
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
def restoring_patches():
    """Yields the list of the `Plugin` objects made inside. Afterwards their patches are undone."""
    replaced, made = [], []
    put_in_place, construct = patches.put_in_place, plugin.Plugin.__init__

    def remember(target, ours, everywhere=True):
        replaced.append((target, find(target), everywhere))
        put_in_place(target, ours, everywhere)

    def note(self, *args):
        construct(self, *args)
        made.append(self)

    try:
        with (
            mock.patch.object(plugin, "put_in_place", remember),
            mock.patch.object(plugin.Plugin, "__init__", note),
        ):
            yield made
    finally:
        for each in reversed(replaced):
            put_in_place(*each)


@contextlib.contextmanager
def restoring_sglang():
    """Inside, SGLang loads its plug-ins again."""
    from sglang.srt import plugins

    with restoring_patches() as made, mock.patch.object(plugins, "_plugins_loaded", False):
        yield made


@contextlib.contextmanager
def restoring_vllm():
    try:
        with restoring_patches() as made:
            yield made
    finally:
        vllm_plugin._attached.clear()
        while vllm_plugin._operators:
            vllm_plugin._operators.pop()._destroy()
