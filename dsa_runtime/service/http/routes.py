"""The HTTP routes, the API key, and errors as responses.

Paths are looked up in a dict: aiohttp's router would add a quarter to its cost for a request.
"""

import asyncio
import hmac
import logging
import re
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dsa_runtime.protocol.document import parse_document
from dsa_runtime.protocol.refusal import ServiceError, quoted, unavailable, unknown
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.failures import refusal_or_raise
from dsa_runtime.service.http import repository
from dsa_runtime.service.http.inference import Inference
from dsa_runtime.service.metrics import Metrics
from dsa_runtime.service.model import Model
from dsa_runtime.version import __version__

_LIVE, _READY = "/v2/health/live", "/v2/health/ready"
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/[a-z]+)?")
_LOADING_PATH = re.compile(r"/v2/repository/models/[^/]+/(?:un)?load")
_INDEX_BODY_BYTES = 1024
_SERVER_METADATA = {
    "name": "dsa-runtime",
    "version": __version__,
    "extensions": [
        *("binary_tensor_data", "parameters", "sequence", "sequence(string_id)"),
        *("model_configuration", "model_repository", "statistics"),
    ],
}

_log = logging.getLogger(__name__)


class Routes:
    """Serves the Open Inference Protocol's routes for `models`, and /metrics."""

    def __init__(
        self, models: Sequence[Model], inference: Inference, config: ServiceConfig, metrics: Metrics
    ) -> None:
        self._names = [model.signature.name for model in models]
        self._inference = inference
        self._key = None if config.api_key is None else config.api_key.encode(errors="replace")
        self._metrics, self._client_timeout = metrics, config.client_timeout
        self._dispatchers = models[0].dispatchers
        self._posts: dict[str, Model] = {}
        self._gets: dict[str, Callable[[], web.Response]] = {
            _LIVE: partial(web.json_response, {"live": True}),
            _READY: self._ready,
            "/v2": partial(web.json_response, _SERVER_METADATA),
            "/v2/models/stats": partial(self._statistics, self._names),
            "/metrics": self._prometheus,
        }
        for name, model in zip(self._names, models, strict=True):
            configuration = repository.configuration(model.signature)
            for path in (f"/v2/models/{name}", f"/v2/models/{name}/versions/1"):
                self._posts[f"{path}/infer"] = model
                self._gets[f"{path}/ready"] = partial(self._ready, name=name)
                self._gets[f"{path}/config"] = partial(web.json_response, configuration)
                self._gets[f"{path}/stats"] = partial(self._statistics, [name])
                self._gets[path] = partial(web.json_response, model.signature.metadata())

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        method, path = request.method, request.path
        model = self._posts.get(path) if method == "POST" else None
        try:
            if self._key is not None and path not in (_LIVE, _READY):
                _check_key(request, self._key)
            if model is not None:
                return await self._inference.answer(model, request)
            if method in ("GET", "HEAD") and path in self._gets:
                return self._gets[path]()
            if (method, path) == ("POST", "/v2/repository/index"):
                return await self._index(request)
            raise self._no_route(method, path)
        except Exception as error:
            try:
                refusal = refusal_or_raise(error)
            except Exception:
                _log.exception("internal error in %s %s", method, path)
                refusal = ServiceError(f"internal error, which is a bug: {error!r}", 500)
            error.__traceback__ = None  # its frames hold the request's tensors in a cycle
            return self._error_response(model, refusal)

    def _error_response(self, model: Model | None, error: ServiceError) -> web.Response:
        status = error.status or 500
        if model is not None:
            self._metrics.errors.labels(model.signature.name, status).inc()
        response = web.json_response({"error": str(error)}, status=status)
        if error.retry_after is not None:
            response.headers["Retry-After"] = str(error.retry_after)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _no_route(self, method: str, path: str) -> ServiceError:
        if _LOADING_PATH.fullmatch(path):
            return ServiceError(f"{' and '.join(self._names)} are always loaded, and no others")
        if found := _MODEL_PATH.fullmatch(path):
            name, version = found.groups("1")
            if name not in self._names:
                return unknown("model", name, self._names, 404)
            if version != "1":
                return unknown("model version", version, ["1"], 404)
        return ServiceError(
            f"no route for {method} {quoted(path)}; "
            "send requests to POST /v2/models/topk/infer or POST /v2/models/indexer/infer",
            404,
        )

    def _why_not_ready(self) -> str | None:
        answering = all(dispatcher.answering for dispatcher in self._dispatchers)
        return self._inference.closed or (None if answering else "a group is not answering")

    def _ready(self, **members: str) -> web.Response:
        if reason := self._why_not_ready():
            raise unavailable(reason)
        return web.json_response({**members, "ready": True})

    async def _index(self, request: web.BaseRequest) -> web.Response:
        try:
            reading = request.clone(client_max_size=_INDEX_BODY_BYTES).read()
            body = await asyncio.wait_for(reading, self._client_timeout)
        except (asyncio.TimeoutError, OSError, web.HTTPException, web.RequestPayloadError):
            raise ServiceError('the body must be empty or {"ready": true}') from None
        reason = self._why_not_ready()
        hidden = body.strip() and parse_document(body).get("ready") and reason
        return web.json_response(repository.index([] if hidden else self._names, reason))

    def _statistics(self, names: list[str]) -> web.Response:
        return web.json_response(repository.statistics(names, self._metrics))

    def _prometheus(self) -> web.Response:
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _check_key(request: web.BaseRequest, key: bytes) -> None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    if not hmac.compare_digest(given, key):
        remedy = "send Authorization: Bearer KEY, or for Client set DSA_RUNTIME_API_KEY"
        raise ServiceError(f"missing or wrong API key; {remedy}", 401)
