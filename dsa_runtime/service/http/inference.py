"""Answers one inference request: read the body, parse it, run the model, write the response."""

import asyncio
import time
from functools import partial

from aiohttp import web

from dsa_runtime.protocol.document import parsed_bytes
from dsa_runtime.protocol.messages import (
    JSON_LENGTH_HEADER,
    InferRequest,
    decode_request,
    encode_response,
)
from dsa_runtime.protocol.refusal import too_large, unavailable
from dsa_runtime.protocol.tensors import FLOATS
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.http.body import PACE_BYTES, read_body
from dsa_runtime.service.http.budget import Budget, Claim
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Caller, Model, off_loop

# What an open request holds besides its data, so that the queue's bytes bound its length too.
_REQUEST_BYTES = 16 << 10
# Memory for each index of an answer: the tensor, and as JSON the text and its encoding too.
_BYTES_PER_INDEX = {True: 4, False: 24}
# For each value that is checked, converted or mapped: a few int64 or float64 copies.
_BYTES_IN_TEMPORARIES = 32
# An answer of this size fits the connection's buffers, so writing it waits for no one.
_SHORT_ANSWER_BYTES = 1 << 16


class Inference:
    """Answers requests, and keeps count of those that are open."""

    def __init__(self, config: ServiceConfig, metrics: Metrics) -> None:
        self.closed: str | None = "the server is starting"
        """Why new requests are turned away; None while they are accepted."""
        self.open_requests = 0
        self._computing = 0
        self._config = config
        self._metrics = metrics
        self._budget = Budget(config.max_queued_mb * MIB)
        metrics.queued_bytes.set_function(lambda: self._budget.used)

    def only_stalled_clients(self, seconds: float) -> bool:
        """Whether all open requests have been waiting for their clients for this long."""
        return not self._computing and time.monotonic() - self._budget.last_progress > seconds

    async def answer(self, model: Model, request: web.BaseRequest) -> web.StreamResponse:
        name = model.signature.name
        self._metrics.requests.labels(name).inc()
        if self.closed is not None:
            raise unavailable(self.closed)
        started, claim = time.perf_counter(), Claim(self._budget)
        self.open_requests += 1
        try:
            claim.take(_REQUEST_BYTES)
            text, binary = await read_body(request, self._config, claim)
            self._computing += 1
            try:
                text, data = await self._compute(model, request, claim, text, binary)
            finally:
                self._computing -= 1
            claim.note_progress()
            response = await self._respond(request, claim, text, data)
        finally:
            self.open_requests -= 1
            claim.release(claim.held)
        self._metrics.latency.labels(name).observe(time.perf_counter() - started)
        return response

    async def _compute(
        self, model: Model, request: web.BaseRequest, claim: Claim, text: bytes, binary: memoryview
    ) -> tuple[bytes, memoryview | None]:
        claim.take(scratch := await off_loop(len(text), parsed_bytes, text))
        parsed = await off_loop(len(text), decode_request, model.signature, text, binary)
        claim.release(scratch * 3 // 4)  # the tensors stay
        caller = Caller(partial(self._reserve, parsed, claim), lambda: request.transport is None)
        answer = await model.infer(parsed, caller)
        work = 0 if parsed.binary_output else answer.indices.nbytes
        return await off_loop(work, encode_response, model.signature.name, parsed, *answer)

    def _reserve(self, parsed: InferRequest, claim: Claim, rows: int, k: int) -> None:
        if rows * k > self._config.max_indices:
            raise too_large(
                f"{rows} rows at k={k} make {rows * k} indices, and the limit is "
                f"{self._config.max_indices} (--max-indices); send fewer rows"
            )
        worked_on = rows + sum(a.size for a in parsed.inputs.values() if a.dtype not in FLOATS)
        if "page_table" in parsed.inputs or "offsets" in parsed.inputs:
            worked_on += rows * k
        answer_bytes = rows * k * _BYTES_PER_INDEX[parsed.binary_output]
        claim.take(answer_bytes + worked_on * _BYTES_IN_TEMPORARIES)

    async def _respond(
        self, request: web.BaseRequest, claim: Claim, text: bytes, data: memoryview | None
    ) -> web.StreamResponse:
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(text))}
        if data is None:
            headers, data = {"Content-Type": "application/json"}, memoryview(b"")
        if len(text) + len(data) <= _SHORT_ANSWER_BYTES:
            return web.Response(body=text + data, headers=headers)
        response = web.StreamResponse(headers=headers)
        response.content_length = len(text) + len(data)
        try:
            await response.prepare(request)
            for part in (memoryview(text), data):
                for first in range(0, len(part), PACE_BYTES):
                    piece = response.write(part[first : first + PACE_BYTES])
                    await asyncio.wait_for(piece, self._config.client_timeout)
                    claim.note_progress()
        except (asyncio.TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response
