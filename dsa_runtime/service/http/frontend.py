"""Rank 0's HTTP thread. It also watches the groups, and stops the service on a signal or fault."""

import asyncio
import ipaddress
import logging
import resource
import socket
import threading
import time
from collections.abc import Callable, Sequence

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dsa_runtime.errors import ConfigError
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.dispatch.worker import Worker
from dsa_runtime.service.http.connections import HttpServer
from dsa_runtime.service.http.inference import Inference
from dsa_runtime.service.http.routes import Routes
from dsa_runtime.service.lifetime import Lifetime, exit_now
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Model

_WATCH_SECONDS = 0.2
# torchrun follows SIGTERM with SIGKILL after 30 s.
_DRAIN_SECONDS = 25.0
# How long a shutdown waits for clients that neither send nor receive.
_STALL_SECONDS = 2.0
# After a fault, how long the 503s get to reach their clients.
_FLUSH_SECONDS = 1.0
_BACKLOG = 1024
_MAX_OPEN_FILES = 1 << 16

_log = logging.getLogger(__name__)


def listen(config: ServiceConfig) -> socket.socket:
    """Open the HTTP port."""
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(
            f"cannot listen on {config.host}:{config.port}: {cause}; "
            "choose another --port (0 takes a free one) or --host"
        ) from None
    _allow_many_connections()
    warn_if_exposed(listener.getsockname()[0], config)
    return listener


def warn_if_exposed(address: str, config: ServiceConfig) -> None:
    if config.api_key is None and not ipaddress.ip_address(address).is_loopback:
        _log.warning(
            "listening on %s without an API key: anyone who reaches it can use it; "
            "set DSA_RUNTIME_API_KEY",
            address,
        )


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would let idle clients lock the others out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _is_server_error(record: logging.LogRecord) -> bool:
    """A log filter. aiohttp answers malformed HTTP with a 400, and would also log a traceback."""
    mistakes = HttpProcessingError | web.RequestPayloadError
    return not (record.exc_info and isinstance(record.exc_info[1], mistakes))


class Frontend:
    """Answers HTTP as soon as it is created, and reports ready once every group has warmed up."""

    def __init__(
        self,
        listener: socket.socket,
        dispatchers: Sequence[Dispatcher],
        models: Sequence[Model],
        config: ServiceConfig,
        metrics: Metrics,
        timeout: float,
    ) -> None:
        self._listener, self._dispatchers, self._timeout = listener, dispatchers, timeout
        self._client_timeout = config.client_timeout
        self._inference = Inference(config, metrics)
        self._routes = Routes(models, self._inference, config, metrics)
        host = f"[{config.host}]" if ":" in config.host else config.host
        self._url = f"http://{host}:{listener.getsockname()[1]}"
        self._signal_arrived: Callable[[], bool] = lambda: False
        self._finished = False
        self._thread = threading.Thread(target=self._run_loop, name="http", daemon=True)
        self._thread.start()

    def serve(self, worker: Worker, lifetime: Lifetime) -> None:
        """Run the dispatchers until a signal. This thread runs group 0's, which has rank 0."""
        self._signal_arrived = lifetime.signal_arrived
        own, *others = self._dispatchers
        threads = [
            threading.Thread(target=other.run, args=[worker.handle], daemon=True)
            for other in others
        ]
        for thread in threads:
            thread.start()
        own.run(worker.handle)
        for thread in threads:
            thread.join()
        self._finished = True
        self._thread.join()

    def _run_loop(self) -> None:
        try:
            asyncio.run(self._serve_until_stopped())
        except Exception:
            _log.exception("the HTTP front end failed")
            exit_now(1)

    async def _serve_until_stopped(self) -> None:
        inference, dispatchers = self._inference, self._dispatchers
        logging.getLogger("aiohttp.server").addFilter(_is_server_error)
        server = HttpServer(self._routes.handle, self._client_timeout)
        runner = web.ServerRunner(server, shutdown_timeout=_FLUSH_SECONDS / 2)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=_BACKLOG).start()
        await self._watch_until(lambda: all(dispatcher.warm for dispatcher in dispatchers))
        inference.closed = None
        print(f"dsa-runtime is ready at {self._url}", flush=True)

        await self._watch_until(
            lambda: self._signal_arrived() or any(d.signalled for d in dispatchers)
        )
        inference.closed = "the server is shutting down"
        _log.info("shutting down after %d open requests", inference.open_requests)
        deadline = time.monotonic() + _DRAIN_SECONDS

        def drained() -> bool:
            return not inference.open_requests or inference.only_stalled_clients(_STALL_SECONDS)

        await self._watch_until(lambda: drained() or time.monotonic() > deadline)
        if not drained():
            await self._abort(f"{inference.open_requests} requests outlasted the shutdown")
        for dispatcher in dispatchers:
            dispatcher.stop()
        await self._watch_until(lambda: self._finished)
        await runner.cleanup()

    async def _watch_until(self, done: Callable[[], bool]) -> None:
        while True:
            finished = done()
            for dispatcher in self._dispatchers:
                if dispatcher.fault is not None:
                    await self._abort(dispatcher.fault)
                if dispatcher.busy_seconds > self._timeout:
                    await self._abort(
                        f"group {dispatcher.group} failed: one of ranks {list(dispatcher.ranks)} "
                        f"has not answered for {self._timeout:g} s"
                    )
            if finished:
                return
            await asyncio.sleep(_WATCH_SECONDS)

    async def _abort(self, fault: str) -> None:
        """Fail the open requests and exit, which ends the other ranks and lets torchrun restart."""
        _log.error("%s; stopping", fault)
        self._inference.closed = message = f"{fault}; the server is stopping"
        for dispatcher in self._dispatchers:
            dispatcher.fail(message)
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._inference.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(_WATCH_SECONDS / 10)
        await asyncio.sleep(_WATCH_SECONDS)
        exit_now(1)
