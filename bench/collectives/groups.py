"""One runtime for each transport that this machine has, all over the same ranks."""

import importlib
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import torch.distributed as dist

from dsa_comm.bootstrap.job import world_size
from dsa_comm.transports.registry import DEFAULT, transport_class, transport_names
from dsa_runtime import RuntimeConfig, TopKRuntime
from dsa_runtime.errors import ConfigError


def open_transports(device: str, cleanup: ExitStack) -> dict[str, TopKRuntime]:
    size = world_size()
    if size < 2:
        sys.exit("start this under torchrun, with at least 2 ranks")
    config = RuntimeConfig(tp=size, device=device, transport=DEFAULT)
    first = cleanup.enter_context(TopKRuntime(config))
    runtimes = {DEFAULT: first}
    if first.device.type == "cpu":
        return runtimes
    for name in reversed(transport_names()):
        if name == DEFAULT:
            continue
        try:
            group = _sglang_coordinator(first) if transport_class(name).needs_engine else None
            config = RuntimeConfig(tp=size, device=device, transport=name)
            runtimes[name] = cleanup.enter_context(TopKRuntime(config, group))
        except (ConfigError, ImportError) as error:
            if first.is_leader:
                print(f"{name} is left out: {error}")
    return runtimes


def without_engine(runtimes: dict[str, TopKRuntime]) -> dict[str, TopKRuntime]:
    """The runtimes whose transport a job of our own can have, the most preferred last."""
    return {name: each for name, each in runtimes.items() if not transport_class(name).needs_engine}


def _sglang_coordinator(runtime: TopKRuntime) -> SimpleNamespace:
    module = importlib.import_module("sglang.srt.distributed.device_communicators.pynccl")
    communicator = module.PyNcclCommunicator(dist.group.WORLD, runtime.device)
    return SimpleNamespace(device_group=dist.group.WORLD, pynccl_comm=communicator)
