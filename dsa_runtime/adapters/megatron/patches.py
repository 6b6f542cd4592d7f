"""Replaces the functions by which Megatron's `DSAttention.forward` selects.

They are replaced once, for the whole process, and act as before except inside an attached layer.
There, the fused selections return None, so Megatron falls back to one of three plain functions, and
each of those calls our selection. Fused sparse attention is not touched, and runs on our indices.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from dsa_runtime.adapters.finding import engine_version, find
from dsa_runtime.adapters.megatron.rows import VARIANTS, BatchRows
from dsa_runtime.adapters.megatron.sparse_loss import sparse_loss
from dsa_runtime.errors import ArgumentError, UnavailableError

_TESTED = "0.21.0"
DSA = f"{VARIANTS}.dsa"
_FUSED = ("run_fused_dsa_attention", "run_fused_qk_topk_with_loss", "run_fused_qk_topk")
_PREPARING = ("rotate_activation", "_kpool_fp8_input")
_BOUNDS = "varlen_starts varlen_ends key_positions"

Select = Callable[[tuple[Tensor, Tensor, Tensor], BatchRows], Tensor]
"""From Megatron's queries, keys and weights to int32 `[batch, rows, k]` indices."""


class _Running(NamedTuple):
    select: Select
    wants_plain_inputs: bool
    """Whether our scorer rotates and quantises the queries and keys, so Megatron must not."""
    wants_scores: bool = False


_running: ContextVar[_Running | None] = ContextVar("dsa_runtime_megatron_layer", default=None)


@contextlib.contextmanager
def selecting_with(
    select: Select, *, wants_plain_inputs: bool = False, wants_scores: bool = False
) -> Iterator[None]:
    token = _running.set(_Running(select, wants_plain_inputs, wants_scores))
    try:
        yield
    finally:
        _running.reset(token)


@functools.cache
def replace_functions() -> None:
    """Refuse a Megatron whose functions take other parameters, which may change their meaning."""
    try:
        dsa, kernels = find(DSA), find(f"{VARIANTS}.dsa_kernels")
        for name in ("_compute_index_scores", "_dsa_index_share_carrier_scope"):
            find(f"{DSA}:{name}")
        for name in _FUSED:
            find(f"{VARIANTS}.dsa_kernels:{name}")
        tokens = _parameters(
            "fused_qk_topk_naive", f"q k weights index_topk mask {_BOUNDS} use_relu"
        )
        pools = _parameters(
            "_kpool_topk_from_score_chunks",
            f"q k_pooled weights index_topk pool_size pool_exists mask {_BOUNDS} "
            "pool_token_base sk use_relu",
        )
        loss = _parameters(
            "FusedDSAIndexerLoss.forward",
            "ctx q weights k query key softmax_scale topk loss_coeff mask sparse_loss "
            f"pg_collection {_BOUNDS} query_valid_rows calculate_per_token_loss use_relu "
            "non_compressed_lse",
        )
        preparing = {name: _parameters(name, "x") for name in _PREPARING}
    except UnavailableError as error:
        raise UnavailableError(
            f"dsa-runtime cannot attach to {engine_version('megatron-core')}: {error}. "
            f"It is tested with megatron-core {_TESTED}"
        ) from error
    for name in _FUSED:
        _divert(kernels, name, inspect.signature(getattr(kernels, name)), lambda *_: None)
    for name, signature in preparing.items():
        _divert(dsa, name, signature, _prepare)
    _divert(dsa, "fused_qk_topk_naive", tokens, _select_tokens)
    _divert(dsa, "_kpool_topk_from_score_chunks", pools, _select_pools)
    without_ctx = loss.replace(parameters=list(loss.parameters.values())[1:])
    _divert(dsa.FusedDSAIndexerLoss, "apply", without_ctx, _select_with_loss)


def _prepare(running: _Running, given: Any, theirs: Callable[[], Any]) -> Any:
    """The Hadamard rotation is orthogonal, so Megatron's loss is the same without it."""
    return given.x if running.wants_plain_inputs else theirs()


def _select_tokens(running: _Running, given: Any, theirs: Callable[[], Any]) -> Any:
    """The scores, which only Megatron's own loss reads, and the indices."""
    scores = theirs()[0] if running.wants_scores else None
    return scores, running.select((given.q, given.k, given.weights), _rows(given, len(given.k)))


def _select_pools(running: _Running, given: Any, theirs: Callable[[], Any]) -> Tensor:
    """Indices of pooled keys, which Megatron expands to tokens."""
    if given.mask is not None:
        raise ArgumentError(
            "under an explicit attention_mask, Megatron's pools do not start with their sequence; "
            "use a causal attn_mask_type, and pad on the right or pack"
        )
    rows = _rows(given, given.sk).pooled(given.pool_token_base, given.pool_size)
    return running.select((given.q, given.k_pooled, given.weights), rows).long()


def _select_with_loss(running: _Running, given: Any, theirs: Callable[[], Any]) -> Any:
    """The indices and the indexer's loss."""
    if given.sparse_loss and given.use_relu:
        indices = running.select((given.q, given.k, given.weights), _rows(given, len(given.k)))
        return indices, sparse_loss(given, indices)
    with selecting_with(running.select, wants_scores=True):
        return theirs()


def _rows(given: Any, tokens: int) -> BatchRows:
    return BatchRows.of(given.q, tokens, given.mask, given.varlen_starts, given.varlen_ends)


def _parameters(name: str, known: str) -> inspect.Signature:
    signature = inspect.signature(find(f"{DSA}:{name}"))
    if list(signature.parameters) != known.split():
        raise UnavailableError(
            f"{name} takes ({' '.join(signature.parameters)}), but we know it as ({known})"
        )
    return signature


def _divert(owner: Any, name: str, signature: inspect.Signature, ours: Callable[..., Any]) -> None:
    """Inside an attached layer, call `ours(layer, arguments by name, Megatron's own call)`."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (running := _running.get()) is None:
            return theirs(*args, **kwargs)
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return ours(running, SimpleNamespace(**given.arguments), lambda: theirs(*args, **kwargs))

    setattr(owner, name, call)
