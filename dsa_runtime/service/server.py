"""Starts one rank of the service, and runs it to its end."""

import contextlib
import logging
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from dsa_runtime.errors import ConfigError, GroupError
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.control import Channel
from dsa_runtime.service.dispatcher import HEARTBEAT_SECONDS, Dispatcher, Group
from dsa_runtime.service.front import Front, listen
from dsa_runtime.service.lifetime import Lifetime, exit_now
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Model
from dsa_runtime.service.topk_executor import TopKExecutor
from dsa_runtime.service.topk_model import TopKModel
from dsa_runtime.service.worker import Worker

# How long past the timeout a frozen rank lives. In that time the others report it.
_GRACE_SECONDS = 3.0

_log = logging.getLogger(__name__)


def run_rank(runtime: TopKRuntime, config: ServiceConfig) -> int:
    """Serve until a signal or a fault. Returns the exit status."""
    topology, timeout = runtime.topology, runtime.config.timeout
    channels = [Channel(ranks, timeout + HEARTBEAT_SECONDS) for ranks in topology.groups]
    listener = _listen(runtime, config)
    if not _everyone_started(runtime.rank != 0 or listener is not None):
        return 1
    if runtime.rank == 0:
        for line in runtime.describe().splitlines():
            _log.info("%s", line)
    batchable = runtime.config.backend == "native"
    capture = batchable and config.graph_k > 0 and runtime.device.type == "cuda"

    def make_models(dispatchers: Sequence[Dispatcher], metrics: Metrics) -> list[Model]:
        return [TopKModel(dispatchers, config, batchable, runtime.config.kernels)]

    front = None
    if listener is not None:
        groups = [
            Group(index, ranks, _readers(runtime, ranks), channel)
            for index, (ranks, channel) in enumerate(zip(topology.groups, channels, strict=True))
        ]
        front = Front(listener, groups, make_models, config, timeout)
    with contextlib.closing(TopKExecutor(runtime, config, capture)) as topk:
        _everyone_started(True)
        lifetime = Lifetime(timeout + _GRACE_SECONDS if dist.is_initialized() else None)
        worker = Worker(runtime, {"topk": topk}, lifetime)
        if front is not None:
            front.serve(worker, lifetime)
            return 0
        try:
            worker.follow(channels[runtime.group_index])
        except GroupError as error:
            _log.error("%s; stopping", error)
            exit_now(1)
        return 0


def _listen(runtime: TopKRuntime, config: ServiceConfig) -> socket.socket | None:
    try:
        return listen(config) if runtime.rank == 0 else None
    except ConfigError as error:
        _log.error("%s", error)
        return None


def _everyone_started(started: bool) -> bool:
    failures = torch.tensor([not started], dtype=torch.int32)
    if dist.is_initialized():
        dist.all_reduce(failures)
    return not failures.item()


def _readers(runtime: TopKRuntime, ranks: tuple[int, ...]) -> tuple[int, ...]:
    return ranks[:1] if runtime.config.sync == "broadcast" else ranks
