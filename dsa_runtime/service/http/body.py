"""Reads a request's body: plain, chunked or compressed, within the size limits."""

import asyncio
import time
import zlib
from collections import deque

from aiohttp import HttpVersion11, StreamReader, hdrs, web
from aiohttp.http import HttpProcessingError

from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER
from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large, unknown
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.http.budget import Reservation

PACE_BYTES = 1 << 18  # a client must send or receive this much within each --client-timeout
_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# Bytes inflated between iterations of the event loop: about a millisecond's work.
_INFLATE_STEP = 1 << 18
# The Python object around each compressed chunk, which matters when a client sends tiny chunks.
_CHUNK_OVERHEAD_BYTES = 64


class Body:
    """A request's JSON part and binary part: `receive` them, then `inflate` them.

    Memory is reserved as bytes arrive, so a large Content-Length alone takes none from other
    clients. aiohttp's own decompression is off, since it would inflate before memory is reserved.
    """

    def __init__(
        self, request: web.BaseRequest, config: ServiceConfig, memory: Reservation
    ) -> None:
        self._request, self._config, self._memory = request, config, memory
        self._json_length = _json_length(request.headers.get(JSON_LENGTH_HEADER))
        self._encoding = request.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower()
        if self._encoding and self._encoding not in _ENCODINGS:
            raise unknown("Content-Encoding", self._encoding, _ENCODINGS)
        self._compressed: deque[bytes] | None = None
        # Two buffers, so that the first tensor is aligned.
        self.text, self.binary = bytearray(), bytearray()

    async def receive(self) -> None:
        """Return when the last byte has arrived."""
        request, received = self._request, 0
        if (size := request.content_length) is not None:
            self._check_size(size)
            self._memory.check(size)
        if hdrs.EXPECT in request.headers:
            _send_continue(request)
        if self._encoding not in ("", "identity"):
            self._compressed = deque()
        reader = _PacedReader(request.content, self._config.client_timeout)
        while chunk := await reader.next():
            if self._compressed is None:
                self._append(chunk)
            else:
                self._check_size(received := received + len(chunk))
                self._memory.take(len(chunk) + _CHUNK_OVERHEAD_BYTES)
                self._compressed.append(chunk)

    async def inflate(self) -> None:
        """Decompress the body, if it is compressed, into `text` and `binary`. Safe to repeat."""
        chunks, self._compressed = self._compressed, None
        if chunks is not None:
            try:
                await self._inflate(chunks)
            except zlib.error as error:
                raise ServiceError(
                    f"the body is not valid {self._encoding} data ({error})"
                ) from None
        if len(self.text) < (self._json_length or 0):
            raise ServiceError(
                f"{JSON_LENGTH_HEADER} is {self._json_length}, "
                f"but the whole body has {len(self.text)} bytes"
            )

    async def _inflate(self, chunks: deque[bytes]) -> None:
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        while chunks:
            size = len(rest := chunks.popleft())
            while rest:
                if inflater.eof:  # gzip allows several members in a row
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                self._append(inflater.decompress(rest, _INFLATE_STEP))
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)
            self._memory.release(size + _CHUNK_OVERHEAD_BYTES)
        self._append(inflater.flush())
        if not inflater.eof:
            raise zlib.error("it ends early")

    def _append(self, chunk: bytes) -> None:
        self._check_size(len(self.text) + len(self.binary) + len(chunk))
        self._memory.take(len(chunk) + len(chunk) // 8)  # a bytearray grows an eighth ahead
        text = len(chunk) if self._json_length is None else self._json_length - len(self.text)
        self.text += memoryview(chunk)[:text]
        self.binary += memoryview(chunk)[text:]

    def _check_size(self, size: int) -> None:
        config = self._config
        if size > config.max_body_mb * MIB:
            raise too_large(
                f"the body is over {config.max_body_mb} MiB (--max-body-mb); send fewer rows"
            )
        if (self._json_length or size) > config.max_json_mb * MIB:
            raise too_large(
                f"the JSON is over {config.max_json_mb} MiB (--max-json-mb); send binary data"
            )


def _send_continue(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`, which curl sends before a long body."""
    waits = request.headers[hdrs.EXPECT].lower() == "100-continue"
    if waits and request.version >= HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _json_length(value: str | None) -> int | None:
    if value is None:
        return None
    value = value.strip()
    if not (value.isascii() and value.isdigit() and len(value) < 20 and int(value) > 0):
        raise ServiceError(f"{JSON_LENGTH_HEADER} must be a positive number, got {quoted(value)}")
    return int(value)


class _PacedReader:
    """Reads a body, and refuses a client that sends less than `PACE_BYTES` in `timeout` seconds."""

    def __init__(self, content: StreamReader, timeout: int) -> None:
        self._content, self._timeout = content, timeout
        self._bytes_due, self._waited = PACE_BYTES, 0.0

    async def next(self) -> bytes:
        """The next bytes of the body, or no bytes at its end."""
        try:
            if not (chunk := self._content.read_nowait()) and not self._content.at_eof():
                since = time.monotonic()
                seconds_left = self._timeout - self._waited
                chunk = await asyncio.wait_for(self._content.readany(), seconds_left)
                self._waited += time.monotonic() - since
        except asyncio.TimeoutError:
            raise ServiceError(
                f"under {PACE_BYTES >> 10} KiB of the body came in {self._timeout} s "
                "(--client-timeout)"
            ) from None
        except (OSError, HttpProcessingError, web.RequestPayloadError) as error:
            raise ServiceError(f"the body was cut short or badly chunked ({error})") from None
        self._bytes_due -= len(chunk)
        if self._bytes_due <= 0:
            self._bytes_due, self._waited = PACE_BYTES, 0.0
        return chunk
