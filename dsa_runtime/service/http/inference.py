"""An inference request's way from its body to its answer, within the limits."""

import asyncio
import time

from aiohttp import web

from dsa_runtime.protocol.document import parsed_bytes
from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER, decode_request, encode_response
from dsa_runtime.protocol.refusal import too_large, unavailable
from dsa_runtime.protocol.tensors import Binary
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.http.body import PACE_BYTES, read_body
from dsa_runtime.service.http.budget import Budget, Claim
from dsa_runtime.service.http.polling import Polling
from dsa_runtime.service.metrics import Metrics, labelled
from dsa_runtime.service.model import BULKY_VALUES, Model, working_bytes

# What an open request holds besides its data, so that the queue's bytes bound its length too.
_REQUEST_BYTES = 16 << 10
# Memory for each index of an answer: the tensor, and as JSON the text and its encoding too.
_BYTES_PER_INDEX = {True: 4, False: 24}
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
        self._polling = Polling(config.busy_poll_us / 1e6)
        metrics.queued_bytes.set_function(lambda: self._budget.used)

    def only_stalled_clients(self, seconds: float) -> bool:
        """Whether all open requests have been waiting for their clients for this long."""
        return not self._computing and time.monotonic() - self._budget.last_progress > seconds

    async def answer(self, model: Model, request: web.BaseRequest) -> web.StreamResponse:
        name = model.signature.name
        labelled(self._metrics.requests, name).inc()
        if self.closed is not None:
            raise unavailable(self.closed)
        started, claim = time.perf_counter(), Claim(self._budget)
        self.open_requests += 1
        try:
            claim.take(_REQUEST_BYTES)
            text, binary = await read_body(request, self._config, claim)
            self._computing += 1
            self._polling.pause()
            try:
                text, data = await self._compute(model, request, claim, text, binary)
            finally:
                self._computing -= 1
            claim.note_progress()
            if data is None:
                headers, data = {"Content-Type": "application/json"}, memoryview(b"")
            else:
                headers = {"Content-Type": "application/octet-stream"}
                headers[JSON_LENGTH_HEADER] = str(len(text))
            response: web.StreamResponse
            if len(text) + len(data) <= _SHORT_ANSWER_BYTES:
                response = web.Response(body=text + data, headers=headers)
            else:
                response = await self._stream(request, claim, headers, memoryview(text), data)
        finally:
            self.open_requests -= 1
            claim.release(claim.held)
        labelled(self._metrics.latency, name).observe(time.perf_counter() - started)
        if not self.open_requests:
            self._polling.resume(started)
        return response

    async def _compute(
        self, model: Model, request: web.BaseRequest, claim: Claim, text: bytes, binary: Binary
    ) -> tuple[bytes, memoryview | None]:
        signature = model.signature
        if len(text) > BULKY_VALUES:
            claim.take(scratch := await asyncio.to_thread(parsed_bytes, text))
            parsed = await asyncio.to_thread(decode_request, signature, text, binary)
        else:
            claim.take(scratch := parsed_bytes(text))
            parsed = decode_request(signature, text, binary)
        claim.release(scratch * 3 // 4)  # the tensors stay
        rows, k = model.answer_shape(parsed)
        if rows * k > self._config.max_indices:
            raise too_large(
                f"{rows} rows at k={k} make {rows * k} indices, and the limit is "
                f"{self._config.max_indices} (--max-indices); send fewer rows"
            )
        claim.take(
            rows * k * _BYTES_PER_INDEX[parsed.binary_output] + working_bytes(parsed, rows, k)
        )
        answer = await model.infer(parsed, lambda: request.transport is None)
        if not parsed.binary_output and rows * k > BULKY_VALUES // 4:
            return await asyncio.to_thread(encode_response, signature.name, parsed, *answer)
        return encode_response(signature.name, parsed, *answer)

    async def _stream(
        self, request: web.BaseRequest, claim: Claim, headers: dict[str, str], *parts: memoryview
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=headers)
        response.content_length = sum(map(len, parts))
        try:
            await response.prepare(request)
            for part in parts:
                for first in range(0, len(part), PACE_BYTES):
                    piece = response.write(part[first : first + PACE_BYTES])
                    await asyncio.wait_for(piece, self._config.client_timeout)
                    claim.note_progress()
        except (asyncio.TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response
