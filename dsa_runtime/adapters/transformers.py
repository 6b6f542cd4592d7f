"""Our selection inside a transformers DSA model. It imports nothing from transformers.

The model's own indexer still scores, caches and formats its result, whichever way its release
does that. Only the `topk` that it calls on its scores is replaced.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsa_runtime.adapters import token_positions
from dsa_runtime.config import RuntimeConfig
from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.indexer.recording import Recording, RecordingError
from dsa_runtime.rules import check_config
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.topk.registry import create_backends
from dsa_runtime.topk.select import select_topk

__all__ = ["Attachment", "attach"]

_INDEXERS = ("DeepseekV32Indexer", "GlmMoeDsaIndexer", "HYV4Indexer", "AXK2Indexer")
_MASK_POSITION = 3


def attach(
    model: nn.Module, group: Any = None, config: RuntimeConfig | None = None
) -> "Attachment":
    """Switch `model` to our selection until `detach`, or the end of a `with` block.

    Args:
        model: a DeepSeek V3.2, GLM DSA, HY4 or AXK2 model, or a module that holds one.
        group: ranks that run the same batch and must select the same tokens, as `TopKRuntime`
            takes it. Attaching and every forward pass are then collectives. None: no other rank.
        config: None: the defaults and the environment.
    """
    return Attachment(model, group, config or RuntimeConfig.from_environment())


class Attachment:
    """What `attach` returns. A deep copy of the model shares it."""

    def __init__(self, model: nn.Module, group: Any, config: RuntimeConfig) -> None:
        indexers = _find_indexers(model)
        self._layers, self._k = indexers[0].config.num_hidden_layers, indexers[0].index_topk
        self._config, self._runtime = config, None
        self._tape: token_positions.Tape | None = None
        self._replayed: Sequence[Recording] | None = None
        self._cleanup = contextlib.ExitStack()
        device = next(indexers[0].parameters()).device
        if group is None:
            check_config(config, device_type=device.type)
            self._backends = create_backends(config, device)
        else:
            placed = dataclasses.replace(config, device=str(device))
            self._runtime = self._cleanup.enter_context(TopKRuntime(placed, group))
        self._attached = True
        for indexer in indexers:
            self._cleanup.callback(_restore, indexer, vars(indexer).get("forward"))
            indexer.forward = functools.partial(_forward, self, indexer.layer_idx, indexer.forward)

    def detach(self) -> None:
        """Give the model its own selection back. Safe to repeat."""
        self._attached = False
        self._cleanup.close()

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Recording]]:
        """Record one batch. When the block ends, the list holds a `Recording` for each sequence.

        Positions count a sequence's own tokens, without padding. Beam search, which moves
        sequences between rows, cannot be recorded.
        """
        self._check_idle(self._tape, "record")
        recordings: list[Recording] = []
        self._tape = tape = token_positions.Tape(self._layers, self._k)
        try:
            yield recordings
        finally:
            self._tape = None
        recordings += tape.recordings()

    @contextlib.contextmanager
    def replay(self, recordings: Sequence[Recording]) -> Iterator[None]:
        """Attend to the recorded tokens: one recording for each sequence of the batch, in order.

        With gradient checkpointing, call `backward` inside the block too.
        """
        self._check_idle(self._replayed, "replay")
        recordings = [recordings] if isinstance(recordings, Recording) else list(recordings)
        for index, recording in enumerate(recordings):
            if not isinstance(recording, Recording):
                raise ArgumentError(f"replay takes Recordings, got {type(recording).__name__}")
            _, layers, k = recording.indices.shape
            if (layers, k) != (self._layers, self._k):
                raise RecordingError(
                    f"recording {index} has {layers} layers and k={k}, "
                    f"but the model has {self._layers} layers and k={self._k}"
                )
        self._replayed = recordings
        try:
            yield
        finally:
            self._replayed = None

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        return self

    def _check_idle(self, running: object, action: str) -> None:
        if not self._attached:
            raise ArgumentError(f"cannot {action}: the model is detached; call attach again")
        if running is not None:
            raise ArgumentError(f"cannot {action} inside another {action} block")

    def _columns(self, layer: int, mask: Any, scores: Tensor, k: int) -> Tensor:
        """`[batch, queries, k]` columns of masked scores: the visible ones first, ascending."""
        flat, phase = scores.flatten(0, 1), "decode" if scores.shape[1] == 1 else "prefill"
        if self._runtime is None:
            chosen = select_topk(flat, None, k, None, self._config.tie_break, self._backends[phase])
        else:
            chosen = self._runtime.select(flat, None, k, phase=phase)
        visible, columns = _visible(mask, scores), chosen.long()
        hidden = ~visible.flatten(0, 1).gather(1, columns)
        columns = columns.gather(1, hidden.byte().argsort(dim=1, stable=True))
        if self._replayed is not None or self._tape is not None:
            rows = token_positions.Rows(visible)
            if self._replayed is not None:
                columns = token_positions.replay(self._replayed, layer, rows, columns)
            if self._tape is not None:
                self._tape.write(layer, rows, columns)
        return columns.view(*scores.shape[:2], k)


class _OurTopk(TorchFunctionMode):
    """While it is entered, on this thread, `topk` along the keys of 3-D scores is `choose`."""

    def __init__(self, choose: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._choose, self.calls = choose, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            call = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | kwargs
            scores = call["input"]
            if scores.dim() == 3 and call.get("dim", -1) in (-1, 2) and call.get("largest", True):
                self.calls += 1
                columns = self._choose(scores, call["k"])
                return torch.return_types.topk((scores.gather(2, columns), columns))
        return func(*args, **kwargs)


def _forward(
    attachment: Attachment, layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not attachment._attached:  # a copy of a model that has since been detached
        return forward(*args, **kwargs)
    mask = args[_MASK_POSITION] if len(args) > _MASK_POSITION else kwargs.get("attention_mask")
    with _OurTopk(functools.partial(attachment._columns, layer, mask)) as ours:
        indices = forward(*args, **kwargs)
    if ours.calls != 1:
        raise UnavailableError(
            f"layer {layer}'s indexer called topk {ours.calls} times, not once, so we cannot "
            "select for it; use transformers 5.17 to 5.27, without hub kernels"
        )
    return indices


def _visible(mask: Any, scores: Tensor) -> Tensor:
    """Early releases pass a dense mask, boolean or additive. Later ones just leave -inf."""
    if not isinstance(mask, Tensor) or mask.dim() != 3:
        return scores != -torch.inf
    if mask.dtype != torch.bool:
        mask = mask > torch.finfo(mask.dtype).min / 2
    return mask.expand(scores.shape)  # type: ignore[no-any-return]


def _find_indexers(model: nn.Module) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    indexers = [m for m in modules if any(c.__name__ in _INDEXERS for c in type(m).__mro__)]
    if not indexers:
        raise ArgumentError(
            f"{type(model).__name__} has no DSA indexer that we know ({', '.join(_INDEXERS)})"
        )
    for indexer in indexers:
        forward: Any = indexer.forward
        if getattr(forward, "func", None) is _forward and forward.args[0]._attached:
            raise ArgumentError("the model is already attached; detach it first")
    return indexers


def _restore(indexer: nn.Module, own_forward: Any) -> None:
    vars(indexer).pop("forward", None)
    if own_forward is not None:
        indexer.forward = own_forward
