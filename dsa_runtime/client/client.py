"""`Client`: calls the service's `topk` model, and opens sequences of its `indexer` model."""

import math
import uuid
from functools import partial
from typing import Any

from torch import Tensor
from urllib3 import BaseHTTPResponse

from dsa_comm import SetupError
from dsa_comm.numbers import positive_seconds
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.client.connections import Connections
from dsa_runtime.client.encoding import decode_error, decode_response, encode_request
from dsa_runtime.client.sequence import IndexerSequence
from dsa_runtime.config.settings import read_api_key
from dsa_runtime.errors import ConfigError
from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER
from dsa_runtime.protocol.refusal import ServiceError

# The parts of a body below this size are joined, so that they are sent in one write.
_JOIN_BYTES = 1 << 18
# A socket's timeout must fit 31 bits of milliseconds. A longer one means no timeout.
_LONGEST_TIMEOUT = 2_000_000


class Client:
    """Sends requests to `dsa_runtime.serve`. Threads and forked processes may share one client.

    Args:
        url: the address that the server printed when it was ready.
        api_key: the server's key, if it has one. By default, the variable DSA_RUNTIME_API_KEY.
        timeout: seconds that the server may stay silent before a call fails.

    A request that the server refuses or fails raises `ServiceError`, with its HTTP `status`.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8000", api_key: str | None = None, timeout: float = 120.0
    ) -> None:
        self.url, self._connections = url, Connections(url)
        try:
            seconds = math.inf if timeout is None else positive_seconds("timeout", timeout)
        except SetupError as error:
            raise ConfigError(str(error)) from None
        self._timeout = seconds if seconds <= _LONGEST_TIMEOUT else None
        key = read_api_key(api_key)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        self._connections.close()

    def ready(self) -> bool:
        """Whether the server is up, and each data-parallel group has warmed up and is answering."""
        try:
            self._request("GET", "/v2/health/ready", [], {})
        except ServiceError as error:
            if error.status in (None, 503):
                return False
            raise
        return True

    def topk(
        self,
        scores: Tensor,
        lengths: Tensor | None,
        k: int,
        row_starts: Tensor | None = None,
        tie_break: str | None = None,
        *,
        keep_first: int = 0,
        keep_last: int = 0,
        page_table: Tensor | None = None,
        page_size: int = 64,
        table_rows: Tensor | None = None,
        offsets: Tensor | None = None,
        phase: str | None = None,
        group: int | None = None,
        verify: bool = False,
    ) -> Tensor:
        """Run `select_topk` on the server. Returns int32 `[rows, k]` on the CPU.

        Tensors may be on any device, or be arrays or lists.

        Args:
            phase: "prefill", "decode" or "speculative", to use the server's backend for that phase.
            group: the data-parallel group to use. By default, the least loaded one.
            verify: have the group's ranks compare their indices; `GroupError` if they differ.
        """
        inputs = {"scores": scores, "lengths": lengths, "row_starts": row_starts}
        inputs |= {"page_table": page_table, "table_rows": table_rows, "offsets": offsets}
        options = {"k": k, "tie_break": tie_break, "keep_first": keep_first, "keep_last": keep_last}
        options |= {"page_size": page_size, "phase": phase, "group": group, "verify": verify}
        return self._infer("topk", inputs, options)

    def sequence(
        self,
        k: int = 2048,
        *,
        sequence_id: int | str | None = None,
        group: int | None = None,
        keep_first: int = 0,
        keep_last: int = 0,
        grouping: Grouping | None = None,
    ) -> IndexerSequence:
        """A sequence of the `indexer` model. Use it in `with`, which frees its keys at the end.

        Args:
            k: how many positions to select for each token.
            sequence_id: the sequence's name on the server. By default, a random one.
            group: the data-parallel group that keeps its keys. By default, the least loaded one.
            keep_first, keep_last: as in `select_topk`.
            grouping: as for `Indexer`. You pool the keys yourself, and each step brings the pooled
                keys that its tokens complete. Lengths count tokens, while `k`, `keep_first` and
                `keep_last` count pooled keys.
        """
        name = uuid.uuid4().hex if sequence_id is None else sequence_id
        options = {"k": k, "group": group, "keep_first": keep_first, "keep_last": keep_last}
        return IndexerSequence(partial(self._infer, "indexer"), name, options, grouping)

    def _infer(
        self,
        model: str,
        inputs: dict[str, Any],
        parameters: dict[str, Any],
        request_id: str | None = None,
    ) -> Tensor:
        parts = encode_request(inputs, parameters, request_id)
        headers = {JSON_LENGTH_HEADER: str(len(parts[0]))}
        response = self._request("POST", f"/v2/models/{model}/infer", parts, headers)
        return decode_response(self.url, response)

    def _request(
        self, method: str, path: str, parts: list[Any], headers: dict[str, str]
    ) -> BaseHTTPResponse:
        size = sum(map(len, parts))
        headers = {**self._headers, **headers, "Content-Length": str(size)}
        body = b"".join(parts) if size < _JOIN_BYTES else parts
        response = self._connections.request(
            method, path, body=body, headers=headers, timeout=self._timeout
        )
        if response.status != 200:
            raise decode_error(response)
        return response
