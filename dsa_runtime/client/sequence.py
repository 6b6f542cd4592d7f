"""`IndexerSequence`: a client's handle on one sequence of the service's `indexer` model."""

import os
import uuid
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch import Tensor

from dsa_runtime.arguments import check_integer
from dsa_runtime.cache.grouping import Expansion, Grouping
from dsa_runtime.client.encoding import to_host_tensor, without_none
from dsa_runtime.config.limits import MAX_COLUMNS
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.protocol.refusal import ServiceError

# After one of these statuses a step has certainly not run. After any other, it may have.
_NOT_RUN = (400, 401, 404, 413)


class IndexerSequence:
    """A sequence whose keys the server keeps. `Client.sequence` makes one.

    Use it from one thread at a time. A call that raises does not change `length`, and may be
    repeated with the same keys: the server never appends them twice.
    """

    def __init__(
        self,
        infer: Callable[[dict[str, Any], dict[str, Any], str], Tensor],
        sequence_id: int | str,
        options: dict[str, Any],
        grouping: Grouping | None,
    ) -> None:
        if not isinstance(grouping, Grouping | None):
            raise ConfigError(f"grouping must be a Grouping or None, got {type(grouping).__name__}")
        self.sequence_id, self._infer = sequence_id, infer
        self._parameters = {"sequence_id": sequence_id, **options}
        if grouping is not None:
            expansion = Expansion(grouping.expansion).value
            self._parameters |= {**asdict(grouping), "expansion": expansion}
        self._lengths: dict[int, int] = {}
        self._steps = 0
        # A random string, set while the server may hold keys of this handle. The server uses it
        # to tell this sequence from another one with the same `sequence_id`.
        self._owner: str | None = None

    def __enter__(self) -> "IndexerSequence":
        self._entered_in = os.getpid()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if os.getpid() != self._entered_in:  # a forked child must not free its parent's keys
            return
        try:
            self.close()
        except ServiceError:
            if error_type is None:  # otherwise the block's own error says more, and the keys expire
                raise

    def length(self, layer: int = 0) -> int:
        """How many tokens a layer holds."""
        return self._lengths.get(_check_layer(layer), 0)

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
            keys: `[T, 128]`, after the norm and RoPE. With a grouping, one row for each pooled key
                that these tokens complete, which may be no rows.
            queries: `[T, H, 128]`, after RoPE; H is 4, 8, 16, 32 or 64. FP8 e4m3 is used as it is.
            weights: `[T, H]`. With FP8 queries, they include the queries' scales.
            layer: the model layer. Each layer has its own keys and length.
            phase, verify: as in `Client.topk`.
            keep_first, keep_last: override the sequence's values for this step.

        Returns:
            int32 `[T, k]` on the CPU: token positions, ascending, then -1. With a grouping, what
            `Indexer.select` returns.
        """
        inputs = {"keys": keys, "queries": queries, "weights": weights}
        forced = without_none({"keep_first": keep_first, "keep_last": keep_last})
        return self._extend(inputs, layer, {"phase": phase, "verify": verify, **forced})

    def append(self, keys: Tensor, layer: int = 0, *, tokens: int | None = None) -> None:
        """Append `[T, 128]` keys without selecting for them, as for a prompt.

        Args:
            tokens: with a grouping, how many tokens to add. By default, `tokens_per_key` a key.
        """
        if tokens is not None:
            tokens = check_integer("tokens", tokens, 0, MAX_COLUMNS)
        self._extend({"keys": keys}, layer, {"tokens": tokens})

    def truncate(self, length: int, layer: int | None = None) -> None:
        """Keep only the first `length` tokens, as after rejected draft tokens.

        Args:
            length: at most the length of `layer`, or of the longest layer.
            layer: the layer to cut. By default, every layer that is longer than `length`.
        """
        layers = list(self._lengths) if layer is None else [_check_layer(layer)]
        length = check_integer("length", length, 0, max(map(self.length, layers), default=0))
        if not self._lengths:  # no step has succeeded, but one whose response was lost may have run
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
                if error.status != 404:  # a sequence that expired or was lost has nothing to free
                    raise
            self._lengths, self._owner = {}, None

    def _extend(self, inputs: dict[str, Tensor], layer: int, options: dict[str, Any]) -> Tensor:
        keys, layer = to_host_tensor("keys", inputs["keys"]), _check_layer(layer)
        position = self.length(layer)
        place = {"layer": layer, "position": position, "sequence_start": not self._lengths}
        indices = self._send({**inputs, "keys": keys}, {**place, **options})
        if (tokens := options.get("tokens")) is None:
            key_rows = len(keys) if keys.dim() > 1 else min(keys.numel(), 1)
            tokens = len(indices) or key_rows * self._parameters.get("tokens_per_key", 1)
        self._lengths[layer] = position + tokens
        return indices

    def _send(self, inputs: dict[str, Tensor], parameters: dict[str, Any]) -> Tensor:
        """The request id advances only on success, so a repeated call is seen as a retry."""
        owner_before, self._owner = self._owner, self._owner or uuid.uuid4().hex
        parameters = {**self._parameters, **parameters, "sequence_owner": self._owner}
        try:
            indices = self._infer(inputs, parameters, f"{self._owner}-{self._steps}")
        except (ArgumentError, ServiceError) as error:
            if isinstance(error, ArgumentError) or error.status in _NOT_RUN:
                self._owner = owner_before
            raise
        self._steps += 1
        return indices


def _check_layer(layer: int) -> int:
    return check_integer("layer", layer, 0, MAX_COLUMNS)  # the server has a lower limit of its own
