"""aiohttp's server, with a time limit on a request's header, which aiohttp itself lacks."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import StreamReader, web

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
# Most headers arrive in one packet, and need no timer.
_COMPLETE_HEADER = re.compile(rb"(?:[^\r\n]+\r\n)+\r\n")


class HttpServer(web.Server):
    """Closes a connection that takes more than `timeout` seconds to send a request's header.

    The first request's time starts when the connection opens, and a later request's time at its
    first byte. Between requests, a connection may idle for as long as aiohttp allows.
    """

    def __init__(self, handle: Handler, timeout: float) -> None:
        super().__init__(lambda request: cast(_Connection, request.protocol).run(handle, request))
        self.header_seconds = timeout

    def __call__(self) -> web.RequestHandler:
        return _Connection(self)


class _Connection(web.RequestHandler):
    def __init__(self, server: HttpServer) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, access_log=None, auto_decompress=False)  # type: ignore[arg-type]
        self._header_seconds = server.header_seconds
        self._header_deadline: asyncio.TimerHandle | None = None
        self._last_body: StreamReader | None = None
        self._answering = False

    async def run(self, handle: Handler, request: web.BaseRequest) -> web.StreamResponse:
        self._stop_timer()
        self._last_body, self._answering = request.content, True
        try:
            return await handle(request)
        finally:
            self._answering = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        between_requests = self._last_body is not None and self._last_body.is_eof()
        if (
            data
            and between_requests
            and self._header_deadline is None
            and not _COMPLETE_HEADER.match(data)
        ):
            self._start_timer()
        super().data_received(data)

    def _start_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._header_deadline = loop.call_later(self._header_seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._header_deadline is not None:
            self._header_deadline.cancel()
            self._header_deadline = None

    def _time_out(self) -> None:
        if self._answering:  # the request before it still gets its answer
            self._start_timer()
        elif self.transport is not None:
            self.transport.abort()
