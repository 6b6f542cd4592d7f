"""The base of the `topk` and `indexer` models, which check requests and queue them for a group."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from dsa_runtime.config.limits import MAX_K, TIE_BREAKS
from dsa_runtime.config.settings import PHASES
from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.service.backend_support import BackendSupport, SelectOptions
from dsa_runtime.service.dispatch.batching import Answer
from dsa_runtime.service.dispatch.dispatcher import Dispatcher

# Work on fewer values than this takes less time than handing it to a thread.
THREAD_THRESHOLD = 1 << 16

_Result = TypeVar("_Result")


async def offload(values: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`, on a thread if it works on many values, to keep the event loop free."""
    if values > THREAD_THRESHOLD:
        return await asyncio.to_thread(function, *arguments)
    return function(*arguments)


class Call(Protocol):
    """A model's view of the HTTP request that it is answering. The whole body has arrived."""

    async def text(self) -> bytearray:
        """The body's JSON part."""

    async def request(self) -> InferRequest:
        """The parsed body. Only the first call parses it."""

    def reserve(self, rows: int, k: int) -> None:
        """Reserve the memory for a result of this shape, or raise `ServiceError`."""

    def disconnected(self) -> bool:
        """Whether the client has closed its connection."""


class Model(ABC):
    """The half of a model that runs on rank 0's event loop. Its `Executor` runs on every rank."""

    signature: Signature

    def __init__(self, dispatchers: Sequence[Dispatcher], support: BackendSupport) -> None:
        self.dispatchers, self.support = dispatchers, support

    @abstractmethod
    async def infer(self, call: Call) -> Answer:
        """Answer a request, or raise `ServiceError` or `ArgumentError`."""

    def group_of(self, request: InferRequest) -> int | None:
        return request.integer("group", 0, len(self.dispatchers) - 1)

    def options_of(self, request: InferRequest, needs_k: bool = True) -> SelectOptions:
        k = request.integer("k", 1, MAX_K)
        if k is None and needs_k:
            raise ServiceError('k is missing; add "parameters": {"k": 2048}, or the k you want')
        phase, runtime = request.choice("phase", PHASES), self.support.runtime
        return SelectOptions(
            k or 0,
            request.choice("tie_break", TIE_BREAKS),
            request.integer("keep_first", 0, MAX_K) or 0,
            request.integer("keep_last", 0, MAX_K) or 0,
            # Phases without a backend of their own share batches and graphs.
            None if runtime.backend_for(phase) == runtime.backend else phase,
        )
