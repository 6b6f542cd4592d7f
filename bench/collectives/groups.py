"""One runtime for each transport that this machine has, all over the same ranks."""

import importlib
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import torch.distributed as dist

from dsa_comm.bootstrap.job import world_size
from dsa_runtime import RuntimeConfig, TopKRuntime
from dsa_runtime.errors import ConfigError


def open_transports(device: str, cleanup: ExitStack) -> dict[str, TopKRuntime]:
    size = world_size()
    if size < 2:
        sys.exit("start this under torchrun, with at least 2 ranks")
    config = RuntimeConfig(tp=size, device=device, transport="process-group")
    first = cleanup.enter_context(TopKRuntime(config))
    runtimes = {"process-group": first}
    if first.device.type == "cpu":
        return runtimes
    for name in ("cupy", "pynccl"):
        try:
            group = _sglang_coordinator(first) if name == "pynccl" else None
            config = RuntimeConfig(tp=size, device=device, transport=name)
            runtimes[name] = cleanup.enter_context(TopKRuntime(config, group))
        except (ConfigError, ImportError) as error:
            if first.is_leader:
                print(f"{name} is left out: {error}")
    return runtimes


def _sglang_coordinator(runtime: TopKRuntime) -> SimpleNamespace:
    module = importlib.import_module("sglang.srt.distributed.device_communicators.pynccl")
    communicator = module.PyNcclCommunicator(dist.group.WORLD, runtime.device)
    return SimpleNamespace(device_group=dist.group.WORLD, pynccl_comm=communicator)
