"""`Client`: the service, from Python."""

import contextlib
import http.client
import json
import os
import uuid
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from dsa_comm import SetupError
from dsa_comm.numbers import as_int, positive_seconds
from dsa_runtime.arguments import as_tensor, check_integer
from dsa_runtime.cache.grouping import Expansion, Grouping
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.config.settings import api_key_from_environment
from dsa_runtime.errors import ArgumentError, ConfigError, GroupError
from dsa_runtime.protocol.messages import JSON_LENGTH_HEADER, OUTPUT
from dsa_runtime.protocol.refusal import ServiceError
from dsa_runtime.protocol.tensors import DATATYPES, from_binary, to_array, to_bytes, to_tensor

# A smaller body is joined and sent in one write.
_JOIN_BYTES = 1 << 18
# After one of these statuses a step has certainly not run. After any other, it may have.
_NOTHING_DONE = (400, 401, 404, 413)


class Client:
    """Speaks to `dsa_runtime.serve`. Threads and forked processes may share one.

    Args:
        url: where the server said it is ready.
        api_key: the server's key, if it has one. None: DSA_RUNTIME_API_KEY.
        timeout: seconds that the server may stay silent.

    A request that the server refuses or fails raises `ServiceError`, with its HTTP `status`.
    """

    def __init__(
        self, url: str = "http://127.0.0.1:8000", api_key: str | None = None, timeout: float = 120.0
    ) -> None:
        if not isinstance(url, str):
            raise ConfigError(f"url must be a string, got {url!r}")
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            self._port = parts.port
        except ValueError as error:
            raise ConfigError(f"url {url!r} is not valid: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError(f"url must look like http://127.0.0.1:8000, got {url!r}")
        self.url = url
        self._host, self._prefix = parts.hostname, parts.path.rstrip("/")
        self._secure = parts.scheme == "https"
        try:
            self._timeout = None if timeout is None else positive_seconds("timeout", timeout)
        except SetupError as error:
            raise ConfigError(str(error)) from None
        key = api_key_from_environment() if api_key is None else api_key.strip()
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError("the API key must be printable ASCII, to fit in an HTTP header")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._idle = _IdleConnections()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections that are kept open. A later call opens new ones."""
        while connection := self._idle.take():
            connection.close()

    def ready(self) -> bool:
        """Whether the server is up and every group is warm and answering."""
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
        """`select_topk` on the server. Returns int32 `[rows, k]` on the CPU.

        Tensors may be on any device, or be arrays or lists.

        Args:
            phase: "prefill", "decode" or "speculative", for the server's backend of that phase.
            group: the data-parallel group to use. None: the least loaded.
            verify: have the group's ranks compare their indices; `GroupError` if they differ.
        """
        inputs = {"scores": scores, "lengths": lengths, "row_starts": row_starts}
        inputs |= {"page_table": page_table, "table_rows": table_rows, "offsets": offsets}
        parameters = {
            "k": k,
            "tie_break": tie_break,
            "phase": phase,
            "group": group,
            "verify": verify,
        }
        parameters |= {"keep_first": keep_first, "keep_last": keep_last, "page_size": page_size}
        return self._infer("topk", inputs, parameters)

    def sequence(
        self,
        k: int = 2048,
        *,
        sequence_id: int | str | None = None,
        group: int | None = None,
        keep_first: int = 0,
        keep_last: int = 0,
        grouping: Grouping | None = None,
    ) -> "IndexerSequence":
        """A sequence of the `indexer` model. Use it in `with`, which frees its keys at the end.

        Args:
            k: positions to select for each token.
            sequence_id: its name on the server. None: a random one.
            group: the data-parallel group to keep it on. None: the least loaded.
            keep_first, keep_last: as in `select_topk`.
            grouping: as for `Indexer`. You pool the keys: a step brings one for each group that
                it finishes. Lengths then count tokens, while `k` and forced keys count keys.
        """
        name = uuid.uuid4().hex if sequence_id is None else sequence_id
        return IndexerSequence(self, name, k, group, keep_first, keep_last, grouping)

    def _infer(
        self,
        model: str,
        inputs: dict[str, Any],
        parameters: dict[str, Any],
        request_id: str | None = None,
    ) -> Tensor:
        parts = _encode_request(inputs, parameters, request_id)
        headers = {JSON_LENGTH_HEADER: str(len(parts[0]))}
        response, body = self._request("POST", f"/v2/models/{model}/infer", parts, headers)
        try:
            split = int(response.getheader(JSON_LENGTH_HEADER, ""))
            document = json.loads(body[:split])
            output, served = document["outputs"][0], document["parameters"]
            data = memoryview(body)[split:]
            array = from_binary(OUTPUT, output["datatype"], output["shape"], data, lambda _: None)
        except (ValueError, LookupError, TypeError) as error:
            raise ServiceError(f"{self.url} did not answer as dsa-runtime does", 200) from error
        if served.get("ranks_agree") is False:
            raise GroupError(f"the ranks of group {served['group']} hold different indices")
        return to_tensor(array)

    def _request(
        self, method: str, path: str, parts: list[Any], headers: dict[str, str]
    ) -> tuple[http.client.HTTPResponse, bytes]:
        size = sum(map(len, parts))
        headers = {**self._headers, **headers, "Content-Length": str(size)}
        payload = b"".join(parts) if size < _JOIN_BYTES else parts
        while True:
            connection, reused = self._connection()
            try:
                # A server that refuses early may hang up; its answer still says why.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, self._prefix + path, payload, headers)
                response = connection.getresponse()
                body = response.read()
                break
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                # A kept connection may have been closed since. Every request is safe to repeat.
                if not reused or isinstance(error, TimeoutError):
                    raise ServiceError(f"no answer from {self.url}: {error}", None) from error
        self._idle.put(connection)
        if response.status != 200:
            raise _refusal(response, body)
        return response, body

    def _connection(self) -> tuple[http.client.HTTPConnection, bool]:
        if connection := self._idle.take():
            return connection, True
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        return kind(self._host, self._port, timeout=self._timeout), False


class _IdleConnections:
    """Connections that are kept open, for the process that opened them and no other.

    It has no lock, which `fork` could copy while another thread holds it.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, list[http.client.HTTPConnection]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _IdleConnections, ()

    def put(self, connection: http.client.HTTPConnection) -> None:
        self._by_process.setdefault(os.getpid(), []).append(connection)

    def take(self) -> http.client.HTTPConnection | None:
        me = os.getpid()
        for parent in set(self._by_process) - {me}:
            for connection in self._by_process.pop(parent, ()):
                connection.close()  # only this process's copy of it
        try:
            return self._by_process[me].pop()
        except LookupError:
            return None


class IndexerSequence:
    """One sequence's keys on the server; from `Client.sequence`, for one thread at a time.

    A call that raises has not advanced the sequence here. Repeat it with the same keys: the server
    does not append them twice, even if only its answer was lost.
    """

    def __init__(
        self,
        client: Client,
        sequence_id: int | str,
        k: int,
        group: int | None,
        keep_first: int = 0,
        keep_last: int = 0,
        grouping: Grouping | None = None,
    ) -> None:
        if not isinstance(grouping, Grouping | None):
            raise ConfigError(f"grouping must be a Grouping or None, got {type(grouping).__name__}")
        self.sequence_id = sequence_id
        self._client = client
        self._parameters = {"sequence_id": sequence_id, "k": k, "group": group}
        self._parameters |= {"keep_first": keep_first, "keep_last": keep_last}
        self._tokens_per_key = 1
        if grouping is not None:
            self._parameters |= {
                **asdict(grouping),
                "expansion": Expansion(grouping.expansion).value,
            }
            self._tokens_per_key = grouping.tokens_per_key
        self._lengths: dict[int, int] = {}
        self._owner: str | None = None
        """Set while the server may hold keys of ours. It tells them from others of the same id."""
        self._steps = 0

    def __enter__(self) -> "IndexerSequence":
        self._entered_in = os.getpid()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if os.getpid() != self._entered_in:  # a forked child leaves the block; its parent has not
            return
        try:
            self.close()
        except ServiceError:
            if kind is None:  # otherwise the first error says more, and the keys will expire
                raise

    def length(self, layer: int = 0) -> int:
        """How many tokens a layer holds."""
        return self._lengths.get(_layer(layer), 0)

    def step(
        self,
        keys: Tensor,
        queries: Tensor,
        weights: Tensor,
        layer: int = 0,
        *,
        phase: str | None = None,
        verify: bool = False,
        keep_first: int | None = None,
        keep_last: int | None = None,
    ) -> Tensor:
        """Append T tokens, and select for each among the keys up to and including its own.

        Args:
            keys: `[T, 128]`, after the norm and RoPE. With a grouping, a row for each group that
                the tokens finish, which may be none.
            queries: `[T, H, 128]`, after RoPE; H is 4, 8, 16, 32 or 64. FP8 e4m3 is used as it is.
            weights: `[T, H]`. With FP8 queries, they include the queries' scales.
            layer: each layer has keys of its own.
            phase, verify: as in `Client.topk`.
            keep_first, keep_last: for this step only.

        Returns:
            int32 `[T, k]` on the CPU: token positions, ascending, then -1. With a grouping, what
            `Indexer.select` returns.
        """
        options = {
            "phase": phase,
            "verify": verify,
            "keep_first": keep_first,
            "keep_last": keep_last,
        }
        inputs = {"keys": keys, "queries": queries, "weights": weights}
        return self._extend(inputs, layer, _given(options))

    def append(self, keys: Tensor, layer: int = 0, *, tokens: int | None = None) -> None:
        """Append `[T, 128]` keys whose own selections are not needed, such as a prompt's.

        Args:
            tokens: with a grouping, how many to advance by. None: a whole group for each key.
        """
        if tokens is not None:
            tokens = check_integer("tokens", tokens, 0, MAX_COLUMNS)
        self._extend({"keys": keys}, layer, {}, tokens)

    def truncate(self, length: int, layer: int | None = None) -> None:
        """Keep only the first `length` tokens, as after rejected draft tokens.

        Args:
            length: at most what the layer, or the longest layer, holds.
            layer: the one to cut. None: every layer that is longer.
        """
        layers = list(self._lengths) if layer is None else [_layer(layer)]
        length = check_integer("length", length, 0, max(map(self.length, layers), default=0))
        if not self._lengths:  # only a first step whose answer was lost can have left keys
            self.close()
            return
        self._send({}, {"truncate": length, "layer": layer})
        self._lengths |= {each: min(self.length(each), length) for each in layers}

    def close(self) -> None:
        """Free the keys on the server. Safe to repeat."""
        if self._owner is not None:
            try:
                self._send({}, {"sequence_end": True})
            except ServiceError as error:
                if error.status != 404:  # expired or lost: nothing is left to free
                    raise
            self._lengths, self._owner = {}, None

    def _extend(
        self,
        inputs: dict[str, Tensor],
        layer: int,
        options: dict[str, Any],
        tokens: int | None = None,
    ) -> Tensor:
        keys, layer = _on_host("keys", inputs["keys"]), _layer(layer)
        position = self.length(layer)
        place = {"layer": layer, "position": position, "sequence_start": not self._lengths}
        indices = self._send({**inputs, "keys": keys}, {**place, **options, "tokens": tokens})
        if tokens is None:
            groups = len(keys) if keys.dim() > 1 else min(keys.numel(), 1)
            tokens = len(indices) or groups * self._tokens_per_key
        self._lengths[layer] = position + tokens
        return indices

    def _send(self, inputs: dict[str, Tensor], parameters: dict[str, Any]) -> Tensor:
        """A call that is repeated after an error has the same request id, and so is a retry."""
        before, self._owner = self._owner, self._owner or uuid.uuid4().hex
        parameters = {**self._parameters, **parameters, "sequence_owner": self._owner}
        try:
            indices = self._client._infer(
                "indexer", inputs, parameters, f"{self._owner}-{self._steps}"
            )
        except ServiceError as error:
            if error.status in _NOTHING_DONE:
                self._owner = before
            raise
        self._steps += 1
        return indices


def _layer(layer: int) -> int:
    return check_integer("layer", layer, 0, MAX_COLUMNS)  # the server names its own limit


def _given(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}


def _encode_request(
    inputs: dict[str, Any], parameters: dict[str, Any], request_id: str | None
) -> list[Any]:
    """A binary request's JSON, then each input's bytes. What is None is left out."""
    entries, parts = [], []
    for name, values in _given(inputs).items():
        tensor = _on_host(name, values)
        parts.append(to_bytes(to_array(tensor)))
        entry = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        entries.append({**entry, "parameters": {"binary_data_size": len(parts[-1])}})
    parameters = {**_given(parameters), "binary_data_output": True}
    document = _given({"id": request_id, "inputs": entries, "parameters": parameters})
    return [json.dumps(document, default=_plain).encode(), *parts]


def _on_host(name: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor | np.ndarray):
        try:
            values = np.array(values)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"{name} must be a tensor, or numbers that form one: {error}"
            ) from None
    tensor = as_tensor(name, values)
    if tensor.dtype == torch.float8_e4m3fn and name in ("keys", "queries"):
        tensor = tensor.view(torch.uint8)
    if tensor.dtype not in DATATYPES:
        raise ArgumentError(f"{name} has dtype {tensor.dtype}, which the service does not take")
    return tensor.detach().cpu()


def _plain(value: object) -> object:
    if (whole := as_int(value)) is not None:
        return whole
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.numel() == 1):
        return value.item()
    raise ArgumentError(f"a parameter must be a number, string or boolean, got {value!r}")


def _refusal(response: http.client.HTTPResponse, body: bytes) -> ServiceError:
    try:
        message = str(json.loads(body)["error"])
    except (ValueError, LookupError, TypeError):  # a proxy's page, or another server's
        message = f"{response.status} {response.reason}: {body[:200].decode(errors='replace')}"
    wait = response.getheader("Retry-After", "")
    return ServiceError(message, response.status, int(wait) if wait.isdecimal() else None)
