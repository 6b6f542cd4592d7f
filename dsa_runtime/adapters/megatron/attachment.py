"""`attach`: makes the DSA layers of a Megatron-Core model select with us, record or replay."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.megatron import seams, tapes
from dsa_runtime.adapters.megatron.passes import ForwardPass, Passes, ReplayedBatch
from dsa_runtime.adapters.megatron.rows import BatchRows
from dsa_runtime.adapters.megatron.scoring import RowSelector
from dsa_runtime.arguments import check_integer
from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.recordings.recording import Recording, RecordingError

_UNCOVERED = ("CompressedSparseAttention", "DSGQACoreAttention")
_PACKING_ARGUMENT = 9  # the place of `packed_seq_params` in `DSAttention.forward`


def attach(
    model: nn.Module | Sequence[nn.Module],
    *,
    scorer: str = "native",
    scale_format: str = "float32",
    tie_break: str | None = None,
    layers: Iterable[int] | None = None,
) -> "MegatronAttachment":
    """Switch every `DSAttention` in `model` to our selection, until `detach`.

    No other rank takes part: ranks that have the same inputs select the same bytes.

    Args:
        model: a module, or the list of this rank's chunks that Megatron's `get_model` returns.
        scorer: "native" scores in FP8, as a rollout does. "megatron" keeps Megatron's float32.
        scale_format: of the FP8 scales; pass what the rollout had.
        tie_break: as in `select_topk`.
        layers: for each layer of a recording, Megatron's layer that has its attention, counted
            from 0 over all stages. None: the same numbers.
    """
    return MegatronAttachment(model, RowSelector(scorer, scale_format, tie_break), layers)


class MegatronAttachment:
    """What `attach` returns. A deep copy of the model shares it."""

    def __init__(self, model: Any, selector: RowSelector, layers: Iterable[int] | None) -> None:
        chunks = model if isinstance(model, list | tuple) else [model]
        if not chunks or not all(isinstance(each, nn.Module) for each in chunks):
            raise ArgumentError(f"model must be a module or a list of modules, got {model!r}")
        seams.replace_functions()
        modules: list[Any] = list(nn.ModuleList(chunks).modules())[1:]
        attentions = _find_attentions(modules)
        self._configs = [each.config for each in modules if _is_a(each, "MegatronModule")]
        configs = [each.config for each in attentions] or [_dsa_config(self._configs)]
        self._k = _shared_k(configs)
        for config in configs:
            selector.check(config, self._k)
        self._selector, self._passes = selector, Passes()
        self._tape: tapes.BatchTape | None = None

        places = _recorded_places(layers, configs[0].num_layers)
        # Layers that predict further tokens count from 1 again, and no rollout records them.
        predicting = [each for each in modules if _is_a(each, "MultiTokenPredictionLayer")]
        own = set(attentions).difference(nn.ModuleList(predicting).modules())
        if missing := {each.layer_number - 1 for each in own} - set(places):
            raise ArgumentError(f"layers leaves out {min(missing)}, which is a DSA layer")
        self._sources: list[int | None] = [None] * len(places)
        for each in own:
            self._sources[places[each.layer_number - 1]] = places[each.source_layer - 1]

        self._cleanup = contextlib.ExitStack()
        for module in modules:
            inside = set(module.modules())
            if isinstance(module, nn.ModuleList) or inside.isdisjoint(attentions):
                continue
            self._cleanup.callback(_restore, module, vars(module).get("forward"))
            forward = module.forward
            if module in attentions:
                layer = places[module.layer_number - 1] if module in own else None
                forward = functools.partial(_attend, self, module, layer, forward)
            module.forward = functools.partial(_forward, self, _takes_ids(module), forward)

    def detach(self) -> None:
        """Give the model its own selection back. Safe to repeat."""
        self._passes.attached = False
        self._cleanup.close()

    @contextlib.contextmanager
    def replay(self, recordings: Iterable[Recording | None]) -> Iterator[None]:
        """Attend to the recorded tokens: one recording for each sequence of the micro-batch.

        Tokens past the end of a recording, and a sequence that has None, select for themselves.
        Recomputed layers replay again in backward, after the block too.
        """
        self._check_can_open(self._passes.open, "replay")
        recordings = list(recordings) if isinstance(recordings, Iterable) else [recordings]
        for index, recording in enumerate(recordings):
            if not isinstance(recording, Recording | None):
                raise ArgumentError(f"replay takes Recordings, got {type(recording).__name__}")
            if recording is not None and recording.shape[1:] != (len(self._sources), self._k):
                raise RecordingError(
                    "recording {} has {} layers and k={}, but the model has {} layers and "
                    "k={}".format(index, *recording.shape[1:], len(self._sources), self._k)
                )
        self._passes.open, self._passes.has_replayed = ReplayedBatch(recordings), True
        try:
            yield
        finally:
            self._passes.open = None

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Recording]]:
        """Record one micro-batch. When the block ends, the list has a `Recording` a sequence.

        Padding at a sequence's end is recorded too. Another stage's layers hold -1.
        """
        self._check_can_open(self._tape, "record")
        recordings: list[Recording] = []
        tape = self._tape = tapes.BatchTape(self._k)
        try:
            yield recordings
        finally:
            self._tape = None
        recordings += tape.recordings(self._sources)

    def __enter__(self) -> "MegatronAttachment":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> "MegatronAttachment":
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("an attached model cannot be pickled; detach it, or save its weights")

    def _check_can_open(self, block: object, action: str) -> None:
        if not self._passes.attached:
            raise ArgumentError(f"cannot {action}: the model is detached; call attach again")
        if block is not None:
            raise ArgumentError(f"cannot {action} inside another {action} block")
        for config in self._configs:
            if config.overlap_moe_expert_parallel_comm:
                raise RecordingError(
                    f"cannot {action} with overlap_moe_expert_parallel_comm, whose schedule runs "
                    "the layers after the block has closed; turn it off"
                )
            if config.cuda_graph_impl != "none":
                raise RecordingError(
                    f"cannot {action} with cuda_graph_impl={config.cuda_graph_impl!r}: a graph "
                    "would keep the micro-batch that it was captured with; use 'none'"
                )

    def _select(
        self,
        attention: Any,
        layer: int | None,
        running: ForwardPass,
        packing: Any,
        inputs: tuple[Tensor, Tensor, Tensor],
        rows: BatchRows,
    ) -> Tensor:
        """int32 `[batch, rows, k]`, from inputs that are laid out `[tokens, batch, ...]`."""
        queries, keys, weights = (each.detach() for each in inputs)
        indices = queries.new_empty((*rows.starts.shape, self._k), dtype=torch.int32)
        replayed, tape = running.replayed, None if running.is_repeat else self._tape
        filled = None
        running.selections += 1
        if layer is not None and (replayed or tape):
            sequences, ids = rows.sequences(_boundaries(packing)), running.token_ids
            ids = None if ids is None or ids.shape != rows.starts.shape else ids.flatten().cpu()
            batch = layer, rows, sequences, ids, indices.flatten(0, 1)
            if replayed:
                filled = tapes.replay(replayed.recordings, *batch).view(rows.starts.shape)
        relu = attention.config.dsa_indexer_scoring_relu
        for entry, out in enumerate(indices):
            own = slice(None) if filled is None else (~filled[entry]).nonzero()[:, 0]
            chosen = queries[own, entry], keys[:, entry], weights[own, entry]
            starts, ends = rows.starts[entry, own], rows.ends[entry, own]
            out[own] = self._selector.select(chosen, starts, ends, self._k, relu)
        if layer is not None and tape:
            tape.add(*batch)
        return indices


def _forward(
    attachment: MegatronAttachment,
    takes_ids: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not attachment._passes.attached:  # a copy of a model that has since been detached
        return forward(*args, **kwargs)
    return attachment._passes.run(forward, takes_ids, args, kwargs)


def _attend(
    attachment: MegatronAttachment,
    attention: Any,
    layer: int | None,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (running := attachment._passes.running) is None:
        return forward(*args, **kwargs)
    packing = kwargs.get("packed_seq_params", *args[_PACKING_ARGUMENT : _PACKING_ARGUMENT + 1])
    select = functools.partial(attachment._select, attention, layer, running, packing)
    selections = running.selections
    with seams.selecting_with(select), contextlib.ExitStack() as sharing:
        # Megatron may keep shared selections on the config, where a later micro-batch's would
        # replace them before this one is recomputed.
        if running.replayed and layer is not None:
            scope = find(f"{seams.DSA}:_dsa_index_share_carrier_scope")
            sharing.enter_context(scope(running.replayed))
        output = forward(*args, **kwargs)
    if running.selections == selections and not attention.skip_topk:
        raise UnavailableError(
            f"{type(attention).__name__} selected by a way that dsa-runtime does not know, "
            "so this layer's selection is not ours"
        )
    return output


def _boundaries(packing: Any) -> Tensor | None:
    if packing is None or packing.qkv_format != "thd":
        return None
    boundaries: Tensor = find(f"{seams.VARIANTS}.dsa_layout:get_packed_qk_cu_seqlens")(packing)[0]
    return boundaries


def _is_a(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _takes_ids(module: nn.Module) -> bool:
    return _is_a(module, "LanguageModule")


def _find_attentions(modules: list[nn.Module]) -> list[Any]:
    for module in modules:
        if any(_is_a(module, name) for name in _UNCOVERED):
            raise ArgumentError(
                f"the model has a {type(module).__name__}, which selects in its own way; "
                "only DSAttention is covered"
            )
        forward: Any = module.forward
        if getattr(forward, "func", None) is _forward and forward.args[0]._passes.attached:
            raise ArgumentError("the model is already attached; detach it first")
    return [each for each in modules if _is_a(each, "DSAttention")]


def _dsa_config(configs: list[Any]) -> Any:
    """For a pipeline stage that has none of the model's DSA layers."""
    for config in configs:
        if (
            config.experimental_attention_variant == "dsa"
            and config.pipeline_model_parallel_size > 1
        ):
            return config
    raise ArgumentError("the model has no DSAttention layer of Megatron-Core")


def _shared_k(configs: list[Any]) -> int:
    """A model that pools tokens selects pools."""
    first, *others = sorted({each.dsa_indexer_topk // each.dsa_indexer_kpool for each in configs})
    if others:
        raise ArgumentError(f"the layers select {first} and {others[0]} keys, but must agree")
    return int(first)


def _recorded_places(layers: Iterable[int] | None, count: int) -> dict[int, int]:
    if not isinstance(layers, Iterable | None):
        raise ArgumentError(f"layers must list Megatron's layers, got {layers!r}")
    given = range(count) if layers is None else layers
    listed = [check_integer("each of layers", each, 0, count - 1) for each in given]
    if listed != sorted(set(listed)):
        raise ArgumentError(f"layers must ascend, got {listed}")
    return {layer: place for place, layer in enumerate(listed)}


def _restore(module: nn.Module, own_forward: Any) -> None:
    vars(module).pop("forward", None)
    if own_forward is not None:
        module.forward = own_forward
