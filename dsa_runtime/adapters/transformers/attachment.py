"""`attach`: makes a transformers DSA model use our top-k. It imports nothing from transformers.

The model's own indexer still scores, caches and formats its result, whichever way its release
does that. Only the `topk` that it calls on its scores is replaced.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dsa_runtime.adapters.transformers.batch_recorder import BatchRecorder
from dsa_runtime.adapters.transformers.indexer_call import IndexerCall
from dsa_runtime.adapters.transformers.known_indexers import (
    IndexerClass,
    describe_model,
    find_indexers,
)
from dsa_runtime.adapters.transformers.late_backward import LateBackwardGuard
from dsa_runtime.adapters.transformers.selector import Select, Selector
from dsa_runtime.arguments import INDEX_DTYPES
from dsa_runtime.config.rules import check_config
from dsa_runtime.config.settings import RuntimeConfig, as_config
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.recordings.recording import Recording, RecordingError
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.topk.registry import backend_classes, create_backends
from dsa_runtime.topk.select import select_topk

# A module with one of these is given token ids: a text model, or a multimodal one around it.
_TAKES_TOKENS = ("embed_tokens", "language_model")
_RECORDED_FACTS = ("heads", "head_size", "tokens_per_key", "keep_first", "keep_last")


def attach(
    model: nn.Module, group: Any = None, config: RuntimeConfig | None = None
) -> "Attachment":
    """Switch `model` to our selection until `detach`, or the end of a `with` block.

    Args:
        model: one that docs/models.md lists, a part of one, or a module that holds one.
        group: ranks that run the same batch and must select the same tokens, as `TopKRuntime`
            takes it. Attaching and every forward pass are then collectives. None: no other rank.
        config: None: the defaults and the environment.
    """
    config = RuntimeConfig.from_environment() if config is None else as_config(config)
    return Attachment(model, group, config)


class Attachment:
    """What `attach` returns. A deep copy of the model shares it."""

    def __init__(self, model: nn.Module, group: Any, config: RuntimeConfig) -> None:
        kinds = find_indexers(model)
        indexers = list(kinds)
        _check_unattached(indexers)
        self._model, layers = describe_model(model, kinds)
        self._sources, self._k = list(map(self._model.source, range(layers))), self._model.k
        # Layers that belong to another pipeline stage may have been left on the meta device.
        devices = [next(indexer.parameters()).device for indexer in indexers]
        device = next((each for each in devices if each.type != "meta"), devices[0])
        if config.device not in ("auto", device.type, str(device)):
            raise ConfigError(
                f"device is {config.device!r}, but the model is on {device}; "
                "move the model first, or use 'auto'"
            )
        config = dataclasses.replace(config, topk=self._k, device=str(device))
        self._cleanup = contextlib.ExitStack()
        select = _alone(config, device) if group is None else self._in_group(config, group)
        self._selector = Selector(select, self._model, collective=group is not None)
        self._watched_caches: list[Any] = []
        self._attached = True
        self._cleanup.callback(_guard_backward, self._selector, indexers)
        for indexer, kind in kinds.items():
            self._cleanup.callback(_restore, indexer, vars(indexer).get("forward"))
            indexer.forward = functools.partial(_forward, self, indexer, kind, indexer.forward)
        for module in model.modules():
            takes_tokens = any(hasattr(module, name) for name in _TAKES_TOKENS)
            if takes_tokens and not set(indexers).isdisjoint(module.modules()):
                before = module.register_forward_pre_hook(self._note_tokens, with_kwargs=True)
                after = module.register_forward_hook(self._forget_tokens, always_call=True)
                self._cleanup.enter_context(before)
                self._cleanup.enter_context(after)

    def detach(self) -> None:
        """Give the model its own selection back. Safe to repeat."""
        self._attached = False
        self._cleanup.close()

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Recording]]:
        """Record one batch. When the block ends, the list holds a `Recording` for each sequence.

        Positions count a sequence's own keys, without padding: in a model that pools tokens they
        are entries, before expansion. A later turn of the same conversations extends the
        recordings. Beam search, a second batch and a cache that was filled before the block raise
        `RecordingError`.
        """
        selector = self._selector
        self._check_can_open(selector.recording, "record")
        recordings: list[Recording] = []
        recorder = BatchRecorder(self._sources, self._k)
        selector.recorder, selector.recording = recorder, True
        try:
            yield recordings
        finally:
            selector.recorder, selector.recording = None, False
            while self._watched_caches:
                cache = self._watched_caches.pop()
                del cache.reorder_cache, cache.crop
        facts = {name: getattr(self._model, name) for name in _RECORDED_FACTS}
        for recording in recorder.recordings():
            recording.model = facts | {"expansion": self._model.expansion.value}
            recordings.append(recording.packed())

    @contextlib.contextmanager
    def replay(self, recordings: Iterable[Recording]) -> Iterator[None]:
        """Attend to the recorded tokens: one recording for each sequence of the batch, in order.

        Checkpointed layers replay again in `backward`, after the block too, until `detach`.
        """
        selector = self._selector
        self._check_can_open(selector.replaying, "replay")
        recordings = list(recordings) if isinstance(recordings, Iterable) else [recordings]
        for index, recording in enumerate(recordings):
            if not isinstance(recording, Recording):
                raise ArgumentError(f"replay takes Recordings, got {type(recording).__name__}")
            _, layers, k = recording.shape
            if (layers, k) != (len(self._sources), self._k):
                raise RecordingError(
                    f"recording {index} has {layers} layers and k={k}, "
                    f"but the model has {len(self._sources)} layers and k={self._k}"
                )
        selector.replayed, selector.replaying = recordings, True
        try:
            yield
        finally:
            selector.replayed, selector.replaying = None, False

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

    def _check_can_open(self, running: bool, action: str) -> None:
        if not self._attached:
            raise ArgumentError(f"cannot {action}: the model is detached; call attach again")
        if running:
            raise ArgumentError(f"cannot {action} inside another {action} block")
        if self._model.by_head:
            raise RecordingError(
                f"cannot {action}: each head of this model selects its own blocks, "
                "and a recording holds one selection for a token and a layer"
            )

    def _in_group(self, config: RuntimeConfig, group: Any) -> Select:
        runtime = self._cleanup.enter_context(TopKRuntime(config, group))
        return lambda scores, k, phase: runtime.select(scores, None, k, phase=phase)

    def _note_tokens(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Before the model's forward pass: the indexers see no token ids, so keep them."""
        if self._selector.recording or self._selector.replaying:
            ids = args[0] if args else kwargs.get("input_ids")
            # A later pipeline stage may be given hidden states in their place.
            if isinstance(ids, Tensor) and ids.dtype in INDEX_DTYPES:
                self._selector.token_ids = ids

    def _forget_tokens(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._selector.token_ids is not None:
            self._selector.token_ids = None

    def _watch(self, cache: Any) -> None:
        """Follow what generation does to the sequences between forward passes."""
        if "reorder_cache" not in cache.__dict__:
            cache.reorder_cache = functools.partial(_reorder, self, cache)
            cache.crop = functools.partial(_crop, self, cache)
            self._watched_caches.append(cache)

    def _recorder_of(self, cache: Any) -> BatchRecorder | None:
        """None for a deep copy of a watched cache, which has the same replaced methods."""
        watched = any(cache is each for each in self._watched_caches)
        return self._selector.recorder if watched else None


def _alone(config: RuntimeConfig, device: torch.device) -> Select:
    check_config(config, backend_classes())
    backends = create_backends(config, device)
    return lambda scores, k, phase: select_topk(
        scores, None, k, None, config.tie_break, backends[phase]
    )


def _forward(
    attachment: Attachment,
    indexer: Any,
    kind: IndexerClass,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not attachment._attached:  # a copy of a model that has since been detached
        return forward(*args, **kwargs)
    call, selector = IndexerCall(indexer, kind, args, kwargs), attachment._selector
    if selector.recording and call.cache is not None:
        attachment._watch(call.cache)
    return call.run(forward, functools.partial(selector.columns, call))


def _reorder(attachment: Attachment, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not attachment._selector.recording:
        return type(cache).reorder_cache(cache, *args, **kwargs)
    raise RecordingError(
        "beam search moves sequences between rows, so it cannot be recorded; use num_beams=1"
    )


def _crop(attachment: Attachment, cache: Any, /, *args: Any, **kwargs: Any) -> None:
    """Draft tokens that were rejected are no part of the sequence."""
    before = int(cache.get_seq_length())
    type(cache).crop(cache, *args, **kwargs)
    if (recorder := attachment._recorder_of(cache)) is not None:
        recorder.take_back(before - int(cache.get_seq_length()))


def _check_unattached(indexers: list[Any]) -> None:
    for indexer in indexers:
        forward: Any = indexer.forward
        if getattr(forward, "func", None) is _forward and forward.args[0]._attached:
            raise ArgumentError("the model is already attached; detach it first")


def _guard_backward(selector: Selector, indexers: list[Any]) -> None:
    if selector.calls.awaits_backward:
        LateBackwardGuard(indexers)


def _restore(indexer: nn.Module, own_forward: Any) -> None:
    vars(indexer).pop("forward", None)
    if own_forward is not None:
        indexer.forward = own_forward
