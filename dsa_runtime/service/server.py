"""Starts one rank of the service, and runs it to its end."""

import contextlib
import gc
import logging
import socket

import torch
import torch.distributed as dist

from dsa_comm.bootstrap.control import Control
from dsa_comm.bootstrap.job import Job
from dsa_comm.bootstrap.members import Members, startup_seconds
from dsa_runtime.errors import ConfigError, GroupError
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.service.backend_support import BackendSupport
from dsa_runtime.service.config import ServiceConfig, flag_name
from dsa_runtime.service.dispatch.channel import Channel
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.dispatch.staging import PinnedStaging, Staging
from dsa_runtime.service.dispatch.worker import Worker
from dsa_runtime.service.http.frontend import Frontend, listen
from dsa_runtime.service.indexer.executor import IndexerExecutor
from dsa_runtime.service.indexer.model import IndexerModel
from dsa_runtime.service.lifetime import Lifetime, exit_now
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.topk.executor import TopKExecutor
from dsa_runtime.service.topk.model import TopKModel

# A frozen rank is killed this long after the timeout, which gives the others time to report it.
_GRACE_SECONDS = 3.0
# Every rank must have the same value of these settings. Only rank 0 reads the others.
_SHARED_SETTINGS = (
    *("batch_rows", "graph_k", "graph_columns"),
    *("cache_tokens", "arithmetic", "scale_format"),
)

_log = logging.getLogger(__name__)


def run_rank(runtime: TopKRuntime, config: ServiceConfig) -> int:
    """Serve until a signal or a fault. Returns the exit status."""
    timeout = runtime.config.timeout
    with contextlib.closing(Job(timeout)) as job:
        listener = _listen(runtime, config)
        can_start = runtime.rank != 0 or listener is not None
        if not _everyone_can_start(job.world, timeout, config, can_start):
            return 1
        channels = {
            index: Channel(job.members(tuple(sorted({0, *ranks}))), timeout)
            for index, ranks in enumerate(runtime.topology.groups)
            if runtime.rank in (0, *ranks)
        }
    _serve(runtime, config, listener, channels)
    for channel in channels.values():
        channel.close()
    return 0


def _serve(
    runtime: TopKRuntime,
    config: ServiceConfig,
    listener: socket.socket | None,
    channels: dict[int, Channel],
) -> None:
    timeout = runtime.config.timeout
    if runtime.device.type == "cuda":  # torch captures graphs and pins memory on the current GPU
        torch.cuda.set_device(runtime.device)
    support = BackendSupport(runtime.config, config, runtime.device.type)
    frontend = None if listener is None else _start_frontend(runtime, support, listener, channels)
    staging = (PinnedStaging if runtime.device.type == "cuda" else Staging)(runtime.device)
    with (
        contextlib.closing(TopKExecutor(runtime, support, staging)) as topk,
        contextlib.closing(IndexerExecutor(runtime, support, staging)) as indexer,
    ):
        if dist.is_initialized():
            dist.barrier()  # heartbeats start once every rank is warm
        gc.collect()
        gc.freeze()  # otherwise each full collection stalls requests while it walks torch's objects
        lifetime = Lifetime(timeout + _GRACE_SECONDS if dist.is_initialized() else None)
        worker = Worker(runtime, {"topk": topk, "indexer": indexer}, staging, lifetime)
        if frontend is None:
            _follow(worker, channels[runtime.group_index])
        else:
            frontend.serve(worker, lifetime)


def _follow(worker: Worker, channel: Channel) -> None:
    try:
        worker.follow(channel)
    except GroupError as error:  # closing the graphs could wait for the rank that failed
        _log.error("%s; stopping", error)
        exit_now(1)


def _start_frontend(
    runtime: TopKRuntime,
    support: BackendSupport,
    listener: socket.socket,
    channels: dict[int, Channel],
) -> Frontend:
    for line in runtime.describe().splitlines():
        _log.info("%s", line)
    metrics = Metrics()
    dispatchers = [
        Dispatcher(index, ranks, channels[index], support, metrics)
        for index, ranks in enumerate(runtime.topology.groups)
    ]
    models = TopKModel(dispatchers, support), IndexerModel(dispatchers, support, metrics)
    return Frontend(listener, dispatchers, models, support.config, metrics, runtime.config.timeout)


def _listen(runtime: TopKRuntime, config: ServiceConfig) -> socket.socket | None:
    try:
        return listen(config) if runtime.rank == 0 else None
    except ConfigError as error:
        _log.error("%s", error)
        return None


def _everyone_can_start(world: Members, timeout: float, config: ServiceConfig, ready: bool) -> bool:
    """A collective. Raises `ConfigError` on every rank if the ranks' settings differ."""
    mine = [ready, *(getattr(config, name) for name in _SHARED_SETTINGS)]
    with contextlib.closing(Control(world, timeout)) as control:
        everyone, *settings = zip(*control.exchange(mine, startup_seconds(timeout)), strict=True)
    for name, values in zip(_SHARED_SETTINGS, settings, strict=True):
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ConfigError(
                    f"rank {rank} has {flag_name(name)} {value}, but rank 0 has {values[0]}; "
                    "give every node the same flags"
                )
    return all(everyone)
