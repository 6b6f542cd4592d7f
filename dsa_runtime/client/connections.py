"""Sends HTTP requests to one server, over a urllib3 connection pool that is safe across `fork`."""

import os
import queue
from typing import Any
from urllib.parse import urlsplit

import urllib3
from urllib3.exceptions import ClosedPoolError, HTTPError, ProtocolError, SSLError
from urllib3.util import parse_url

from dsa_runtime.config.spelling import with_scheme
from dsa_runtime.errors import ConfigError
from dsa_runtime.protocol.refusal import ServiceError

_POOL_CLASSES = {"http": urllib3.HTTPConnectionPool, "https": urllib3.HTTPSConnectionPool}


class Connections:
    """One pool for each process. Proxy variables are ignored, and redirects are not followed."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise ConfigError(f"url must be a string, got {url!r}")
        try:
            parts = urlsplit(with_scheme(url))
            self._port = parts.port
            parse_url(parts.geturl())  # urllib3 is stricter about the host's characters
        except ValueError as error:
            raise ConfigError(f"url {url!r} is not valid: {error}") from None
        if parts.scheme not in _POOL_CLASSES or not parts.hostname:
            raise ConfigError(f"url must look like http://127.0.0.1:8000, got {url!r}")
        self._url, self._scheme = url, parts.scheme
        self._host, self._path_prefix = parts.hostname, parts.path.rstrip("/")
        self._pools: dict[int, urllib3.HTTPConnectionPool] = {}  # by process id

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Connections, (self._url,)

    def close(self) -> None:
        """Close the idle connections. In a forked child, the parent's connections stay open."""
        for process in list(self._pools):
            if pool := self._pools.pop(process, None):
                pool.close()

    def request(self, method: str, path: str, **options: Any) -> urllib3.BaseHTTPResponse:
        """Return the response, whatever its status. `options` are those of urllib3's `urlopen`."""
        options |= {"retries": False, "redirect": False}
        path, pool = self._path_prefix + path, self._pool()
        reused = pool.num_requests > 0
        try:
            try:
                return pool.urlopen(method, path, **options)
            except (ProtocolError, SSLError, ClosedPoolError) as error:
                if not reused or isinstance(error.args[-1], TimeoutError):
                    raise
            # The server, or a proxy, may have dropped the idle connections without telling us.
            # Every request is safe to repeat, so send this one once more, on a new connection.
            self.close()
            return self._pool().urlopen(method, path, **options)
        except HTTPError as error:
            cause = error.__cause__ or error.args[-1]
            raise ServiceError(f"no answer from {self._url}: {cause}", None) from error

    def _pool(self) -> urllib3.HTTPConnectionPool:
        if (pool := self._pools.get(os.getpid())) is None:
            if self._pools.keys() - {os.getpid()}:  # inherited through `fork`
                self.close()
            pool = _POOL_CLASSES[self._scheme](self._host, self._port)
            # urllib3's own queue has a fixed size, and a lock that `fork` could copy while another
            # thread holds it. This queue keeps a connection for every thread, and has no such lock.
            pool.pool = queue.SimpleQueue()
            pool = self._pools.setdefault(os.getpid(), pool)
        return pool
