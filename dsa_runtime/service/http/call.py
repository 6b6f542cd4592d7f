"""`HttpCall`: parses a request's body when its model asks, and reserves memory for that."""

from aiohttp import web

from dsa_runtime.protocol.document import parsed_bytes
from dsa_runtime.protocol.messages import InferRequest, Signature, decode_request
from dsa_runtime.protocol.refusal import too_large
from dsa_runtime.protocol.tensors import FLOATS
from dsa_runtime.service.config import ServiceConfig
from dsa_runtime.service.http.body import Body
from dsa_runtime.service.http.budget import Reservation
from dsa_runtime.service.model import offload

# Memory for each index of a result, by whether the response is binary: two int32 arrays, and for
# JSON also three copies of the text.
_BYTES_PER_INDEX = {True: 8, False: 44}
# For each value that is checked, converted or mapped: a few int64 or float64 copies.
_BYTES_IN_TEMPORARIES = 32


class HttpCall:
    """Implements `service.model.Call`, which documents the methods."""

    _parsed: InferRequest

    def __init__(
        self,
        signature: Signature,
        http: web.BaseRequest,
        config: ServiceConfig,
        memory: Reservation,
    ) -> None:
        self._signature, self._http, self._config, self._memory = signature, http, config, memory
        self.body, self._is_parsed = Body(http, config, memory), False

    async def text(self) -> bytearray:
        await self.body.inflate()
        return self.body.text

    async def request(self) -> InferRequest:
        if not self._is_parsed:
            text, memory = await self.text(), self._memory
            memory.take(scratch := await offload(len(text), parsed_bytes, text))
            parts = self._signature, text, memoryview(self.body.binary)
            self._parsed = await offload(len(text), decode_request, *parts, memory.take)
            self._is_parsed = True
            memory.release(scratch)
        return self._parsed

    def reserve(self, rows: int, k: int) -> None:
        if rows * k > self._config.max_indices:
            raise too_large(
                f"{rows} rows at k={k} make {rows * k} indices, and the limit is "
                f"{self._config.max_indices} (--max-indices); send fewer rows"
            )
        inputs = self._parsed.inputs
        worked_on = rows + sum(each.size for each in inputs.values() if each.dtype not in FLOATS)
        if "page_table" in inputs or "offsets" in inputs:
            worked_on += rows * k
        answer_bytes = rows * k * _BYTES_PER_INDEX[self._parsed.binary_output]
        self._memory.take(answer_bytes + worked_on * _BYTES_IN_TEMPORARIES)

    def disconnected(self) -> bool:
        return self._http.transport is None
