"""What the HTTP front end needs from a model."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dsa_runtime.protocol.messages import InferRequest, Signature
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.protocol.tensors import FLOATS
from dsa_runtime.service.abilities import Abilities
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.dispatch.dispatcher import Dispatcher
from dsa_runtime.service.dispatch.jobs import Answer
from dsa_runtime.settings.config import PHASES
from dsa_runtime.settings.limits import MAX_K

# Work on fewer values than this takes less time than handing it to a thread.
BULKY_VALUES = 1 << 16
# For each value that is worked on: a few int64 or float64 copies.
_BYTES_IN_TEMPORARIES = 32

_Result = TypeVar("_Result")


async def off_loop(bulky: bool, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function`, on a thread if it is bulky, so that other clients need not wait."""
    return await asyncio.to_thread(function, *arguments) if bulky else function(*arguments)


def is_bulky(request: InferRequest) -> bool:
    count = 0
    for values in request.inputs.values():
        count += values.size or max(values.shape)  # with no values, it may have rows to check
    return count > BULKY_VALUES


def working_bytes(request: InferRequest, rows: int, k: int) -> int:
    """About the most that checking, converting and mapping take, besides the body and answer."""
    inputs, count = request.inputs, rows
    for values in inputs.values():
        if values.dtype not in FLOATS:
            count += values.size
    if "page_table" in inputs or "offsets" in inputs:
        count += rows * k
    return _BYTES_IN_TEMPORARIES * count


class Model(ABC):
    """A model's front on rank 0. It lives on the event loop."""

    signature: Signature

    def __init__(
        self, dispatchers: Sequence[Dispatcher], config: ServiceConfig, abilities: Abilities
    ) -> None:
        self.dispatchers = dispatchers
        self.config = config
        self.abilities = abilities

    @abstractmethod
    def answer_shape(self, request: InferRequest) -> tuple[int, int]:
        """Rows and k, known before any memory is spent on them."""

    @abstractmethod
    async def infer(self, request: InferRequest, client_gone: Callable[[], bool]) -> Answer:
        """Answer a request, or raise `ServiceError` or `ArgumentError`."""

    def group_of(self, request: InferRequest) -> int | None:
        return request.integer("group", 0, len(self.dispatchers) - 1)

    def phase_of(self, request: InferRequest) -> str | None:
        """None unless the phase has its own backend, so that the rest share batches and graphs."""
        phase, runtime = request.choice("phase", PHASES), self.abilities.config
        return None if phase is None or runtime.backend_for(phase) == runtime.backend else phase

    @staticmethod
    def k_of(request: InferRequest) -> int:
        k = request.integer("k", 1, MAX_K)
        if k is None:
            raise ServiceError('k is missing; add "parameters": {"k": 2048}, or the k you want')
        return k
