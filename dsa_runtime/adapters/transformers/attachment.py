"""Our selection inside a transformers DSA model. It imports nothing from transformers.

The model's own indexer still scores, caches and formats its result, whichever way its release
does that. Only the `topk` that it calls on its scores is replaced.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from dsa_runtime.adapters.transformers import token_positions
from dsa_runtime.adapters.transformers.indexer_call import IndexerCall
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.settings.config import RuntimeConfig, as_config
from dsa_runtime.settings.rules import check_config
from dsa_runtime.topk.registry import backend_classes, create_backends
from dsa_runtime.topk.select import select_topk
from dsa_runtime.training.recording import Recording, RecordingError

_INDEXERS = ("DeepseekV32Indexer", "GlmMoeDsaIndexer", "HYV4Indexer", "AXK2Indexer")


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
    config = RuntimeConfig.from_environment() if config is None else as_config(config)
    return Attachment(model, group, config)


class Attachment:
    """What `attach` returns. A deep copy of the model shares it."""

    def __init__(self, model: nn.Module, group: Any, config: RuntimeConfig) -> None:
        indexers = _find_indexers(model)
        self._layers, self._k = indexers[0].config.num_hidden_layers, indexers[0].index_topk
        device = next(indexers[0].parameters()).device
        if config.device not in ("auto", device.type, str(device)):
            raise ConfigError(
                f"device is {config.device!r}, but the model is on {device}; "
                "move the model first, or use 'auto'"
            )
        config = dataclasses.replace(config, topk=self._k, device=str(device))
        self._config, self._runtime = config, None
        self._tape: token_positions.Tape | None = None
        self._guarded_caches: list[Any] = []
        self._replayed: Sequence[Recording] | None = None
        self._replayed_by_pass = WeakIdKeyDictionary()
        self._cleanup, self._autograd = contextlib.ExitStack(), ModuleTracker()
        if group is None:
            check_config(config, backend_classes())
            self._backends = create_backends(config, device)
        else:
            self._runtime = self._cleanup.enter_context(TopKRuntime(config, group))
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

        Positions count a sequence's own tokens, without padding. Beam search, a second batch and
        a cache that was filled before the block raise `RecordingError`.
        """
        self._check_idle(self._tape, "record")
        recordings: list[Recording] = []
        self._tape = tape = token_positions.Tape(self._layers, self._k)
        try:
            yield recordings
        finally:
            self._tape = None
            while self._guarded_caches:
                del self._guarded_caches.pop().reorder_cache
        recordings += tape.recordings()

    @contextlib.contextmanager
    def replay(self, recordings: Iterable[Recording]) -> Iterator[None]:
        """Attend to the recorded tokens: one recording for each sequence of the batch, in order.

        Checkpointed layers replay again in `backward`, after the block too, until `detach`.
        """
        self._check_idle(self._replayed, "replay")
        recordings = list(recordings) if isinstance(recordings, Iterable) else [recordings]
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

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("an attached model cannot be pickled; detach it, or save its weights")

    def _check_idle(self, running: object, action: str) -> None:
        if not self._attached:
            raise ArgumentError(f"cannot {action}: the model is detached; call attach again")
        if running is not None:
            raise ArgumentError(f"cannot {action} inside another {action} block")

    def _columns(self, call: IndexerCall, scores: Tensor, k: int) -> Tensor:
        """`[batch, queries, k]` columns of masked scores: the visible ones first, ascending."""
        flat, phase = scores.flatten(0, 1), "decode" if scores.shape[1] == 1 else "prefill"
        # A short batch asks for all of its keys, and a backend may have no k but the model's.
        asked = max(k, self._k) if k == flat.shape[1] else k
        if self._runtime is None:
            tie_break = self._config.tie_break
            chosen = select_topk(flat, None, asked, None, tie_break, self._backends[phase])
        else:
            chosen = self._runtime.select(flat, None, asked, phase=phase)
        visible, columns = call.visible(scores), chosen[:, :k].long()
        hidden = ~visible.flatten(0, 1).gather(1, columns)
        columns = columns.gather(1, hidden.byte().argsort(dim=1, stable=True))
        replayed = self._recordings_for(call)
        if replayed is not None or self._tape is not None:
            rows = token_positions.Rows(visible)
            if replayed is not None:
                columns = token_positions.replay(replayed, call.layer, rows, columns)
            if self._tape is not None:
                self._tape.write(call.layer, rows, columns, call.inputs())
                self._guard(call.cache())
        return columns.view(*scores.shape[:2], k)

    def _recordings_for(self, call: IndexerCall) -> Sequence[Recording] | None:
        """A checkpointed layer runs again in `backward`, and must attend as it did before."""
        if not self._autograd.is_bw:
            self._replayed_by_pass[call.forward_pass()] = self._replayed
        found: Sequence[Recording] | None
        found = self._replayed_by_pass.get(call.forward_pass(), self._replayed)
        return found

    def _guard(self, cache: Any) -> None:
        if cache is not None and "reorder_cache" not in vars(cache):
            cache.reorder_cache = functools.partial(_reorder, self, cache.reorder_cache)
            self._guarded_caches.append(cache)


def _forward(
    attachment: Attachment, layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not attachment._attached:  # a copy of a model that has since been detached
        return forward(*args, **kwargs)
    call = IndexerCall(layer, args, kwargs)
    return call.run(forward, functools.partial(attachment._columns, call))


def _reorder(attachment: Attachment, reorder: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if attachment._tape is None:  # a copy of a cache that has outlived the recording
        return reorder(*args, **kwargs)
    raise RecordingError(
        "beam search moves sequences between rows, so it cannot be recorded; use num_beams=1"
    )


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
