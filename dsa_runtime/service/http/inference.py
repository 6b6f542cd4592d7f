"""Answers one inference request: read the body, parse it, run the model, write the response."""

import asyncio
import time

from aiohttp import web

from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER, encode_response
from dsa_runtime.protocol.refusal import unavailable
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.http.body import PACE_BYTES
from dsa_runtime.service.http.budget import MemoryBudget, Reservation
from dsa_runtime.service.http.call import HttpCall
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Model, offload

# Each open request is charged this much besides its data, which also bounds the queue's length.
_REQUEST_BYTES = 16 << 10
# An answer of this size fits the connection's buffers, so writing it waits for no one.
_SHORT_ANSWER_BYTES = 1 << 16


class Inference:
    """Answers requests, and keeps count of those that are open."""

    def __init__(self, config: ServiceConfig, metrics: Metrics) -> None:
        self.closed: str | None = "the server is starting"  # why new requests are refused, if so
        self.open_requests = self._computing = 0
        self._config, self._metrics = config, metrics
        self._budget = MemoryBudget(config.max_queued_mb * MIB)
        metrics.queued_bytes.set_function(lambda: self._budget.used)

    def only_stalled_clients(self, seconds: float) -> bool:
        """Whether all open requests have been waiting for their clients for this long."""
        return not self._computing and time.monotonic() - self._budget.last_progress > seconds

    async def answer(self, model: Model, request: web.BaseRequest) -> web.StreamResponse:
        name = model.signature.name
        self._metrics.requests.labels(name).inc()
        if self.closed is not None:
            raise unavailable(self.closed)
        started, memory = time.perf_counter(), Reservation(self._budget)
        self.open_requests += 1
        try:
            # Headers are held as bytes and as text.
            memory.take(_REQUEST_BYTES + 2 * sum(len(a) + len(b) for a, b in request.raw_headers))
            call = HttpCall(model.signature, request, self._config, memory)
            await call.body.receive()
            self._computing += 1
            try:
                text, data = await self._compute(model, call)
            finally:
                self._computing -= 1
            self._budget.last_progress = time.monotonic()
            response = await self._respond(request, text, data)
        finally:
            self.open_requests -= 1
            memory.release(memory.held)
        self._metrics.latency.labels(name).observe(time.perf_counter() - started)
        return response

    async def _compute(self, model: Model, call: HttpCall) -> tuple[bytes, memoryview | None]:
        answer, parsed = await model.infer(call), await call.request()
        work = 0 if parsed.binary_output else answer.indices.nbytes
        return await offload(work, encode_response, model.signature.name, parsed, *answer)

    async def _respond(
        self, request: web.BaseRequest, text: bytes, data: memoryview | None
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
                    chunk = response.write(part[first : first + PACE_BYTES])
                    await asyncio.wait_for(chunk, self._config.client_timeout)
                    self._budget.last_progress = time.monotonic()
        except (asyncio.TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response
