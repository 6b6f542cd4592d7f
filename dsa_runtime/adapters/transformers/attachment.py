"""`attach`: makes a transformers DSA model use our top-k. It imports nothing from transformers.

The model's own indexer still scores, caches and formats its result, whichever way its release
does that. Only the `topk` that the indexer calls on its scores is replaced.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.adapters.trainers.attachment import TrainerAttachment
from dsa_runtime.adapters.transformers import generation_hooks
from dsa_runtime.adapters.transformers.generation import GenerationRecorder
from dsa_runtime.adapters.transformers.indexer_call import IndexerCall
from dsa_runtime.adapters.transformers.known_indexers import describe_model, find_indexers
from dsa_runtime.adapters.transformers.selector import Select, Selector
from dsa_runtime.arguments import INDEX_DTYPES
from dsa_runtime.config.rules import check_config
from dsa_runtime.config.settings import RuntimeConfig, as_config
from dsa_runtime.errors import ConfigError
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.runtime import TopKRuntime
from dsa_runtime.topk.registry import backend_classes, create_backends
from dsa_runtime.topk.select import select_topk

# A module with one of these is given token ids: a text model, or a multimodal one around it.
_TAKES_TOKENS = ("embed_tokens", "language_model")


def attach(
    model: nn.Module, group: Any = None, config: RuntimeConfig | None = None
) -> "Attachment":
    """Switch `model` to our selection until `detach`, or until the end of a `with` block.

    Args:
        model: a model that docs/models.md lists, a part of one, or a module that holds one.
        group: the process group whose ranks run the same batch and must select the same tokens.
            Attaching and every forward pass are then collectives. None: no other rank takes part.
        config: None: the defaults and the environment.
    """
    config = RuntimeConfig.from_environment() if config is None else as_config(config)
    return Attachment(model, group, config)


class ModelInputs(threading.local):
    """What this thread has passed to the model inside a block. The indexers are not given it."""

    def __init__(self) -> None:
        self.token_ids: Tensor | None = None
        self.first_tokens: Tensor | None = None
        """bool `[batch, queries]`: where the caller says that a sequence starts."""
        self.watched_caches: list[Any] = []


class Attachment(TrainerAttachment):
    """What `attach` returns. One `record` block may hold `generate` calls for several turns."""

    _recorder_class = GenerationRecorder

    def __init__(self, model: nn.Module, group: Any, config: RuntimeConfig) -> None:
        kinds = find_indexers(model)
        self._claim(kinds)
        self._description = describe_model(model, kinds)
        recorded = RecordedModel.of(self._description)
        # Layers that belong to another pipeline stage may have been left on the meta device.
        devices = [next(indexer.parameters()).device for indexer in kinds]
        device = next((each for each in devices if each.type != "meta"), devices[0])
        if config.device not in ("auto", device.type, str(device)):
            raise ConfigError(
                f"device is {config.device!r}, but the model is on {device}; "
                "move the model first, or use 'auto'"
            )
        config = dataclasses.replace(config, topk=recorded.k, device=str(device))
        runtime = None if group is None else TopKRuntime(config, group)
        self._select = _alone(config, device) if runtime is None else _in_group(runtime)
        self._is_collective, self._kind = runtime is not None, next(iter(kinds.values()))
        self._pad_ids: dict[int, bool] = {}
        super().__init__(recorded, list(kinds))
        if runtime is not None:
            self._cleanup.enter_context(runtime)
        for module in model.modules():
            if module in kinds:
                self._wrap(module, Attachment._run_indexer)
            elif not set(kinds).isdisjoint(module.modules()):
                self._watch(module)

    def _start(self) -> None:
        super()._start()
        self._inputs = ModelInputs()
        self._selector = Selector(
            self._select, self._is_collective, self._description, self._blocks, self._pad_ids
        )

    def _check_supported(self, action: str) -> None:
        if self._description.by_head:
            raise RecordingError(
                f"cannot {action}: each head of this model selects its own blocks, "
                "and a recording holds one selection for a token and a layer"
            )

    def _end_recording(self) -> None:
        generation_hooks.release_caches(self._blocks, self._inputs.watched_caches)

    def _watch(self, module: nn.Module) -> None:
        """Follow the calls of a module that has indexers inside it."""
        if any(hasattr(module, name) for name in _TAKES_TOKENS):
            before = module.register_forward_pre_hook(self._note_inputs, with_kwargs=True)
            after = module.register_forward_hook(self._forget_inputs, always_call=True)
            self._cleanup.enter_context(before)
            self._cleanup.enter_context(after)
            self._note_pad_id(getattr(module, "config", None))
        if hasattr(type(module), "_get_stopping_criteria"):
            self._wrap(module, Attachment._begin_generating, "_get_stopping_criteria")
            self._note_pad_id(getattr(module, "generation_config", None))

    def _run_indexer(
        self, indexer: Any, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call, inputs = IndexerCall(indexer, self._kind, args, kwargs), self._inputs
        if self._blocks.thread.recording and call.cache is not None:
            watched = inputs.watched_caches
            call.has_new_cache = generation_hooks.watch_cache(call.cache, self._blocks, watched)
        return self._selector.run(call, forward, inputs.token_ids, inputs.first_tokens)

    def _begin_generating(
        self, model: nn.Module, get_criteria: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`generate` asks for its stopping criteria once, with the settings of that call."""
        criteria = get_criteria(*args, **kwargs)
        if not any(hasattr(each, "eos_token_id") for each in criteria):
            return criteria  # without an EOS token, `generate` pads no row
        self._note_pad_id(args[0] if args else kwargs["generation_config"], "_pad_token_tensor")
        if isinstance(recorder := self._blocks.thread.recorder, GenerationRecorder):
            return generation_hooks.watch_endings(criteria, recorder)
        return criteria

    def _note_pad_id(self, config: object, name: str = "pad_token_id") -> None:
        if (pad_id := getattr(config, name, None)) is not None:
            eos = getattr(config, "eos_token_id", None)
            is_eos = eos is not None and int(pad_id) in torch.as_tensor(eos, device="cpu")
            self._pad_ids[int(pad_id)] = is_eos or self._pad_ids.get(int(pad_id), False)

    def _note_inputs(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._blocks.thread.recording or self._blocks.thread.replaying:
            ids = args[0] if args else kwargs.get("input_ids")
            # A later pipeline stage may be given hidden states in place of the ids.
            if isinstance(ids, Tensor) and ids.dtype in INDEX_DTYPES:
                self._inputs.token_ids = ids
            tokens = ids if isinstance(ids, Tensor) else kwargs.get("inputs_embeds")
            if tokens is not None and tokens.dim() > 1:
                self._inputs.first_tokens = _first_tokens(tokens, kwargs)

    def _forget_inputs(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._blocks.thread.recording or self._blocks.thread.replaying:
            self._inputs.token_ids = self._inputs.first_tokens = None


def _first_tokens(tokens: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """Where a model's arguments say that a sequence starts. `tokens` is `[batch, queries, ...]`."""
    batch, queries = tokens.shape[:2]
    edges: Tensor | None = kwargs.get("cu_seq_lens_q")
    if edges is not None:
        return (torch.arange(batch * queries, device=edges.device)[:, None] == edges).any(1)
    positions: Tensor | None = kwargs.get("position_ids")
    if positions is None or positions.shape[-1] != queries:
        return None
    is_zero = positions == 0  # a multimodal model has several positions for each token
    is_zero = is_zero.all(0) if positions.dim() == 3 else is_zero.reshape(-1, queries)
    return is_zero.expand(batch, queries) if len(is_zero) in (1, batch) else None


def _alone(config: RuntimeConfig, device: torch.device) -> Select:
    check_config(config, backend_classes())
    backends = create_backends(config, device)
    return lambda scores, k, phase: select_topk(
        scores, None, k, None, config.tie_break, backends[phase]
    )


def _in_group(runtime: TopKRuntime) -> Select:
    return lambda scores, k, phase: runtime.select(scores, None, k, phase=phase)
