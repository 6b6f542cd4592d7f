"""The base of the `topk` and `indexer` models, which check requests and queue them for a group."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from dsa_runtime.config.limits import MAX_K, TIE_BREAKS
from dsa_runtime.config.settings import PHASES
from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.service.abilities import Abilities, Options
from dsa_runtime.service.dispatch.batching import Answer
from dsa_runtime.service.dispatch.dispatcher import Dispatcher

# Work on fewer values than this takes less time than handing it to a thread.
BULKY_VALUES = 1 << 16

_Result = TypeVar("_Result")


async def off_loop(values: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`, on a thread if it works on many values, so that no other client waits."""
    if values > BULKY_VALUES:
        return await asyncio.to_thread(function, *arguments)
    return function(*arguments)


class Call(Protocol):
    """What a model may ask of the HTTP request that it is answering, whose body has arrived."""

    async def text(self) -> bytearray:
        """The body's JSON part."""

    async def request(self) -> InferRequest:
        """Parses the body, the first time."""

    def reserve(self, rows: int, k: int) -> None:
        """Claim the memory for an answer of this shape, or raise `ServiceError`."""

    def has_gone(self) -> bool:
        """Whether the client has hung up."""


class Model(ABC):
    """A model's part on rank 0's event loop. Its part on each rank is an `Executor`."""

    signature: Signature

    def __init__(self, dispatchers: Sequence[Dispatcher], abilities: Abilities) -> None:
        self.dispatchers = dispatchers
        self.abilities = abilities

    @abstractmethod
    async def infer(self, call: Call) -> Answer:
        """Answer a request, or raise `ServiceError` or `ArgumentError`."""

    def group_of(self, request: InferRequest) -> int | None:
        return request.integer("group", 0, len(self.dispatchers) - 1)

    def options_of(self, request: InferRequest, needs_k: bool = True) -> Options:
        k = request.integer("k", 1, MAX_K)
        if k is None and needs_k:
            raise ServiceError('k is missing; add "parameters": {"k": 2048}, or the k you want')
        phase, runtime = request.choice("phase", PHASES), self.abilities.runtime
        return Options(
            k or 0,
            request.choice("tie_break", TIE_BREAKS),
            request.integer("keep_first", 0, MAX_K) or 0,
            request.integer("keep_last", 0, MAX_K) or 0,
            # Phases without a backend of their own share batches and graphs.
            None if runtime.backend_for(phase) == runtime.backend else phase,
        )
