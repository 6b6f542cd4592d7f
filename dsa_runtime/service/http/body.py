"""Reads a request's body: plain, chunked or compressed, within the size limits."""

import asyncio
import time
import zlib

from aiohttp import HttpVersion11, StreamReader, hdrs, web
from aiohttp.http import HttpProcessingError

from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER
from dsa_runtime.protocol.refusal import ServiceError, quoted, too_large, unknown
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.http.budget import Claim

PACE_BYTES = 1 << 18
"""A client has its timeout for each piece of this size, of a request or of an answer."""
_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# Bytes inflated between turns of the event loop: about a millisecond's work.
_INFLATE_STEP = 1 << 18


async def read_body(
    request: web.BaseRequest, config: ServiceConfig, claim: Claim
) -> tuple[bytes, memoryview]:
    """Return the JSON part and the binary part.

    Memory is claimed as bytes arrive, so a client that announces much and sends little takes
    nothing from the others.
    """
    headers, size = request.headers, request.content_length
    json_length = _json_length(headers.get(JSON_LENGTH_HEADER))
    encoding = headers.get(hdrs.CONTENT_ENCODING, "").strip().lower() or "identity"
    if encoding not in _ENCODINGS:
        raise unknown("Content-Encoding", encoding, _ENCODINGS)
    if size is not None:
        _check_size(size, json_length, config)
        claim.check(size)
    if hdrs.EXPECT in headers:
        _invite(request)
    chunks = _PacedReader(request.content, config.client_timeout)
    body = _Body(json_length, config, claim)
    if encoding == "identity":
        while chunk := await chunks.next():
            body.append(chunk)
    else:
        try:
            await _inflate(chunks, body)
        except zlib.error as error:
            raise ServiceError(f"the body is not valid {encoding} data ({error})") from None
    return body.parts()


def _invite(request: web.BaseRequest) -> None:
    """Tell a client that waits for it, as curl does before a long body, to go on."""
    waits = request.headers[hdrs.EXPECT].lower() == "100-continue"
    if waits and request.version >= HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _check_size(size: int, json_length: int | None, config: ServiceConfig) -> None:
    if size > config.max_body_mb * MIB:
        raise too_large(
            f"the body is over {config.max_body_mb} MiB (--max-body-mb); send fewer rows"
        )
    if (json_length or size) > config.max_json_mb * MIB:
        raise too_large(
            f"the JSON is over {config.max_json_mb} MiB (--max-json-mb); send binary data"
        )


class _Body:
    def __init__(self, json_length: int | None, config: ServiceConfig, claim: Claim) -> None:
        self._json_length, self._config, self._claim = json_length, config, claim
        # Two buffers, so that the first tensor is aligned.
        self._text, self._binary = bytearray(), bytearray()

    def append(self, chunk: bytes) -> None:
        size = len(self._text) + len(self._binary) + len(chunk)
        _check_size(size, self._json_length, self._config)
        self._claim.take(len(chunk))
        text = len(chunk) if self._json_length is None else self._json_length - len(self._text)
        self._text += memoryview(chunk)[:text]
        self._binary += memoryview(chunk)[text:]

    def parts(self) -> tuple[bytes, memoryview]:
        if self._json_length is not None and len(self._text) < self._json_length:
            raise ServiceError(
                f"{JSON_LENGTH_HEADER} is {self._json_length}, "
                f"but the whole body has {len(self._text)} bytes"
            )
        return bytes(self._text), memoryview(self._binary)


def _json_length(value: str | None) -> int | None:
    if value is None:
        return None
    value = value.strip()
    if not (value.isascii() and value.isdigit() and len(value) < 20 and int(value) > 0):
        raise ServiceError(f"{JSON_LENGTH_HEADER} must be a positive number, got {quoted(value)}")
    return int(value)


class _PacedReader:
    """A body's bytes as they come, from a client that must keep up a least pace."""

    def __init__(self, content: StreamReader, timeout: int) -> None:
        self._content, self._timeout = content, timeout
        self._owed, self._waited = PACE_BYTES, 0.0

    async def next(self) -> bytes:
        """The next bytes of the body; none at its end."""
        try:
            if not (chunk := self._content.read_nowait()) and not self._content.at_eof():
                since = time.monotonic()
                patience = self._timeout - self._waited
                chunk = await asyncio.wait_for(self._content.readany(), patience)
                self._waited += time.monotonic() - since
        except asyncio.TimeoutError:
            raise ServiceError(
                f"under {PACE_BYTES >> 10} KiB of the body came in {self._timeout} s "
                "(--client-timeout)"
            ) from None
        except (OSError, HttpProcessingError, web.RequestPayloadError) as error:
            raise ServiceError(f"the body was cut short or badly chunked ({error})") from None
        self._owed -= len(chunk)
        if self._owed <= 0:
            self._owed, self._waited = PACE_BYTES, 0.0
        return chunk


async def _inflate(chunks: _PacedReader, body: _Body) -> None:
    inflater, chunk = zlib.decompressobj(_GZIP_OR_ZLIB), await chunks.next()
    while chunk:
        if inflater.eof:  # gzip allows several members in a row
            inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        body.append(inflater.decompress(chunk, _INFLATE_STEP))
        if chunk := (inflater.unused_data if inflater.eof else inflater.unconsumed_tail):
            await asyncio.sleep(0)
        else:
            chunk = await chunks.next()
    body.append(inflater.flush())
    if not inflater.eof:
        raise zlib.error("it ends early")
