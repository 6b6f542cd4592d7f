"""Reads a request's body: plain, chunked or compressed, within the size limits."""

import asyncio
import zlib

import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dsa_runtime.service.budget import Claim
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.protocol import JSON_LENGTH_HEADER
from dsa_runtime.service.refusal import ServiceError, quoted, too_large, unknown
from dsa_runtime.service.tensors import Bytes

_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# Bytes inflated between turns of the event loop: about a millisecond's work.
_INFLATE_STEP = 1 << 18


async def read_body(
    request: web.Request, config: ServiceConfig, claim: Claim
) -> tuple[bytes, Bytes]:
    """Return the JSON part and the binary part.

    Memory is claimed as bytes arrive, so a client that announces much and sends little takes
    nothing from the others.
    """
    body = _Body(_json_length(request), config, claim)
    encoding = request.headers.get("Content-Encoding", "").strip().lower() or "identity"
    if encoding not in _ENCODINGS:
        raise unknown("Content-Encoding", encoding, _ENCODINGS)
    if request.content_length is not None:
        body.check_size(request.content_length)
        claim.check(request.content_length)
    if encoding == "identity":
        body.expect(request.content_length or 0)
        while chunk := await _next_chunk(request, config):
            body.append(chunk)
    else:
        try:
            await _inflate(request, config, body)
        except zlib.error as error:
            raise ServiceError(f"the body is not valid {encoding} data ({error})") from None
    return body.parts()


class _Body:
    def __init__(self, json_length: int | None, config: ServiceConfig, claim: Claim) -> None:
        self._json_length = json_length
        self._config = config
        self._claim = claim
        self._text = bytearray()
        # Apart from the text, so that its first tensor is aligned.
        self._binary = np.empty(0, np.uint8)
        self._filled = 0

    def expect(self, size: int) -> None:
        """Make room for a body of `size` bytes. Pages take memory only once they are written."""
        if self._json_length is not None and size - self._json_length > len(self._binary):
            room = np.empty(size - self._json_length, np.uint8)
            room[: self._filled] = self._binary[: self._filled]
            self._binary = room

    def check_size(self, size: int) -> None:
        config = self._config
        if size > config.max_body_mb * MIB:
            raise too_large(
                f"the body is over {config.max_body_mb} MiB (--max-body-mb); send fewer rows"
            )
        if (self._json_length or size) > config.max_json_mb * MIB:
            raise too_large(
                f"the JSON is over {config.max_json_mb} MiB (--max-json-mb); send binary data"
            )

    def append(self, chunk: bytes) -> None:
        size = len(self._text) + self._filled + len(chunk)
        self.check_size(size)
        self._claim.take(len(chunk))
        text = len(chunk) if self._json_length is None else self._json_length - len(self._text)
        self._text += chunk[:text]
        if rest := memoryview(chunk)[text:]:
            if self._filled + len(rest) > len(self._binary):
                self.expect(2 * size)
            self._binary[self._filled : self._filled + len(rest)] = rest
            self._filled += len(rest)

    def parts(self) -> tuple[bytes, Bytes]:
        if self._json_length is not None and len(self._text) < self._json_length:
            raise ServiceError(
                f"{JSON_LENGTH_HEADER} is {self._json_length}, "
                f"but the whole body has {len(self._text)} bytes"
            )
        return bytes(self._text), self._binary[: self._filled]


def _json_length(request: web.Request) -> int | None:
    value = request.headers.get(JSON_LENGTH_HEADER)
    if value is None:
        return None
    value = value.strip()
    if not (value.isascii() and value.isdigit() and len(value) < 20 and int(value) > 0):
        raise ServiceError(f"{JSON_LENGTH_HEADER} must be a positive number, got {quoted(value)}")
    return int(value)


async def _next_chunk(request: web.Request, config: ServiceConfig) -> bytes:
    """The next bytes of the body; none at its end."""
    content = request.content
    try:
        if (chunk := content.read_nowait()) or content.at_eof():
            return chunk
        return await asyncio.wait_for(content.readany(), config.client_timeout)
    except asyncio.TimeoutError:
        raise ServiceError(
            f"no byte of the body came for {config.client_timeout} s (--client-timeout)"
        ) from None
    except (OSError, HttpProcessingError, web.RequestPayloadError) as error:
        raise ServiceError(f"the body was cut short or badly chunked ({error})") from None


async def _inflate(request: web.Request, config: ServiceConfig, body: _Body) -> None:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    while chunk := await _next_chunk(request, config):
        while chunk:
            if inflater.eof:  # gzip allows several members in a row
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            body.append(inflater.decompress(chunk, _INFLATE_STEP))
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if chunk:
                await asyncio.sleep(0)
    body.append(inflater.flush())
    if not inflater.eof:
        raise zlib.error("it ends early")
