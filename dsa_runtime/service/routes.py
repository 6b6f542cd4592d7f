"""The HTTP routes."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dsa_runtime.errors import ArgumentError
from dsa_runtime.service.body import PACE_BYTES, read_body
from dsa_runtime.service.budget import Budget, Claim
from dsa_runtime.service.config import MIB, ServiceConfig
from dsa_runtime.service.document import parsed_bytes
from dsa_runtime.service.metrics import Metrics, labelled
from dsa_runtime.service.model import BULKY_VALUES, Model, off_loop, working_bytes
from dsa_runtime.service.protocol import JSON_LENGTH_HEADER, decode_request, encode_response
from dsa_runtime.service.refusal import ServiceError, quoted, too_large, unavailable, unknown
from dsa_runtime.service.tensors import Bytes
from dsa_runtime.version import __version__

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# What an open request holds besides its data, so that the queue's bytes bound its length too.
_REQUEST_BYTES = 16 << 10
# Memory for each index of an answer: the tensor, and as JSON the text and its encoding too.
_BYTES_PER_INDEX = {True: 4, False: 24}
# An answer of this size fits the connection's buffers, so writing it waits for no one.
_SHORT_ANSWER_BYTES = 1 << 16

_log = logging.getLogger(__name__)


class Routes:
    """The Open Inference Protocol and /metrics, over some models."""

    def __init__(
        self,
        models: Sequence[Model],
        config: ServiceConfig,
        metrics: Metrics,
        answering: Callable[[], bool],
    ) -> None:
        self.closed: str | None = "the server is starting"
        """Why new requests are turned away; None while they are accepted."""
        self.open_requests = 0
        self._computing = 0
        self._models = {model.signature.name: model for model in models}
        self._config = config
        self._metrics = metrics
        self._answering = answering
        self._budget = Budget(config.max_queued_mb * MIB)
        metrics.queued_bytes.set_function(lambda: self._budget.used)

    def only_stalled_clients(self, seconds: float) -> bool:
        """Whether all open requests have been waiting for their clients for this long."""
        return not self._computing and time.monotonic() - self._budget.last_progress > seconds

    def application(self) -> web.Application:
        application = web.Application()
        route = application.router
        route.add_get("/v2/health/live", self._guarded(self._live, needs_key=False))
        route.add_get("/v2/health/ready", self._guarded(self._ready, needs_key=False))
        route.add_get("/v2", self._guarded(self._server_metadata))
        route.add_get("/metrics", self._guarded(self._prometheus))
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            route.add_post(f"{model}/infer", self._guarded(self._infer))
            route.add_get(f"{model}/ready", self._guarded(self._model_ready))
            route.add_get(model, self._guarded(self._model_metadata))
        route.add_route("*", "/{path:.*}", self._guarded(self._no_route))
        return application

    def _guarded(self, handler: _Handler, needs_key: bool = True) -> _Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                if needs_key:
                    self._check_key(request)
                return await handler(request)
            except ServiceError as error:
                return self._error_response(request, error)
            except ArgumentError as error:
                return self._error_response(request, ServiceError(str(error)))
            except MemoryError:
                return self._error_response(request, unavailable("rank 0 is out of memory"))
            except Exception as error:
                _log.exception("a bug failed %s %s", request.method, request.path)
                return self._error_response(request, ServiceError(f"a bug: {error!r}", 500))

        return guarded

    def _check_key(self, request: web.Request) -> None:
        if self._config.api_key is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if not hmac.compare_digest(given, self._config.api_key.encode(errors="replace")):
            raise ServiceError("missing or wrong API key; send Authorization: Bearer KEY", 401)

    def _error_response(self, request: web.Request, error: ServiceError) -> web.Response:
        status = error.status or 500
        if request.method == "POST" and (model := request.match_info.get("model")) in self._models:
            self._metrics.errors.labels(model, status).inc()
        response = web.json_response({"error": str(error)}, status=status)
        if error.retry_after is not None:
            response.headers["Retry-After"] = str(error.retry_after)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        error.__traceback__ = None  # its frames hold the request's tensors in a cycle
        return response

    def _model(self, request: web.Request) -> Model:
        name, version = request.match_info["model"], request.match_info.get("version", "1")
        if name not in self._models:
            raise unknown("model", name, self._models, 404)
        if version != "1":
            raise unknown("model version", version, ["1"], 404)
        return self._models[name]

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, _: web.Request, **members: str) -> web.Response:
        if self.closed is not None or not self._answering():
            raise unavailable(self.closed or "a group is not answering")
        return web.json_response({**members, "ready": True})

    async def _model_ready(self, request: web.Request) -> web.Response:
        return await self._ready(request, name=self._model(request).signature.name)

    async def _server_metadata(self, _: web.Request) -> web.Response:
        extensions = ["binary_tensor_data", "parameters", "sequence", "sequence(string_id)"]
        return web.json_response(
            {"name": "dsa-runtime", "version": __version__, "extensions": extensions}
        )

    async def _model_metadata(self, request: web.Request) -> web.Response:
        return web.json_response(self._model(request).signature.metadata())

    async def _prometheus(self, _: web.Request) -> web.Response:
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _no_route(self, request: web.Request) -> web.Response:
        raise ServiceError(
            f"no route for {request.method} {quoted(request.path)}; "
            "send requests to POST /v2/models/topk/infer or POST /v2/models/indexer/infer",
            404,
        )

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        model = self._model(request)
        labelled(self._metrics.requests, model.signature.name).inc()
        if self.closed is not None:
            raise unavailable(self.closed)
        started = time.perf_counter()
        self.open_requests += 1
        try:
            with Claim(self._budget) as claim:
                claim.take(_REQUEST_BYTES)
                body = await read_body(request, self._config, claim)
                self._computing += 1
                try:
                    answer = await self._answer(model, request, claim, *body)
                finally:
                    self._computing -= 1
                claim.note_progress()
                response = await self._send(request, claim, *answer)
        finally:
            self.open_requests -= 1
        labelled(self._metrics.latency, model.signature.name).observe(time.perf_counter() - started)
        return response

    async def _answer(
        self, model: Model, request: web.Request, claim: Claim, text: bytes, binary: Bytes
    ) -> tuple[bytes, Bytes | None]:
        bulky = len(text) > BULKY_VALUES
        scratch = await off_loop(bulky, parsed_bytes, text)
        claim.take(scratch)
        parsed = await off_loop(bulky, decode_request, model.signature, text, binary)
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
        bulky = not parsed.binary_output and rows * k > BULKY_VALUES // 4
        return await off_loop(bulky, encode_response, model.signature.name, parsed, *answer)

    async def _send(
        self, request: web.Request, claim: Claim, text: bytes, binary: Bytes | None
    ) -> web.StreamResponse:
        headers = {"Content-Type": "application/json"}
        parts = [memoryview(text)]
        if binary is not None:
            headers = {"Content-Type": "application/octet-stream"}
            headers[JSON_LENGTH_HEADER] = str(len(text))
            parts.append(binary.data)
        size = sum(map(len, parts))
        if size <= _SHORT_ANSWER_BYTES:
            return web.Response(body=b"".join(parts), headers=headers)
        response = web.StreamResponse(headers=headers)
        response.content_length = size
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
