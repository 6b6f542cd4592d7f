"""`attach`: makes the DSA layers of a Megatron-Core model select with us, record or replay."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.megatron import patches
from dsa_runtime.adapters.megatron.modules import DsaModules, is_a
from dsa_runtime.adapters.megatron.passes import ForwardPass, Passes
from dsa_runtime.adapters.megatron.rows import BatchRows
from dsa_runtime.adapters.megatron.scoring import RowSelector
from dsa_runtime.adapters.trainers.attachment import TrainerAttachment
from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.adapters.trainers.layer_replay import LayerReplay
from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.adapters.trainers.recomputation import LayerCall, lost_replay, may_be_checkpointed
from dsa_runtime.arguments import INDEX_DTYPES
from dsa_runtime.errors import UnavailableError
from dsa_runtime.models.families.registry import describe
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording

# The parameters of `DSAttention.forward`, up to the last one that we read.
_PARAMETERS = (
    *("query", "key", "value", "attention_mask", "x", "qr"),
    *("position_ids", "attn_mask_type", "attention_bias", "packed_seq_params"),
)


def attach(
    model: nn.Module | Sequence[nn.Module],
    *,
    scorer: str = "native",
    hf_config: object = None,
    arithmetic: str | Recording | None = None,
    scale_format: str | None = None,
    tie_break: str | None = None,
    layers: Iterable[int] | None = None,
) -> "MegatronAttachment":
    """Switch every `DSAttention` in `model` to our selection, until `detach`.

    No other rank takes part: ranks that have the same inputs select the same bytes.

    Args:
        model: a module, or the list of this rank's chunks that Megatron's `get_model` returns.
        scorer: "native" scores in FP8, as a rollout does. "megatron" keeps Megatron's float32.
        hf_config: the checkpoint's `config.json`, as a mapping or a transformers config.
        arithmetic: how the rollout rotated and quantised: a recording, the name of an arithmetic,
            or, with `hf_config`, "sglang" or "vllm". None: as the replayed recordings say, or else
            as `hf_config` says, or else Megatron rotates and the scales are float32.
        scale_format: keep Megatron's rotation, and quantise with these FP8 scales.
        tie_break: as in `select_topk`.
        layers: for each layer of a recording, Megatron's layer that has its attention, counted
            from 0 over all stages. None: the same numbers.
    """
    description = None if hf_config is None else describe(hf_config)
    selector = RowSelector.of(scorer, tie_break, scale_format, arithmetic, description)
    return MegatronAttachment(model, selector, layers)


class MegatronAttachment(TrainerAttachment):
    """What `attach` returns. A `record` or `replay` block holds one micro-batch."""

    def __init__(self, model: Any, selector: RowSelector, layers: Iterable[int] | None) -> None:
        patches.replace_functions()
        found = DsaModules(model, layers)
        self._claim(found.modules)
        for config in found.dsa_configs:
            selector.check(config, found.model.k)
        self._selector, self._configs = selector, found.configs
        super().__init__(found.model, found.attentions)
        for module in found.enclosing:
            self._wrap(module, MegatronAttachment._run_module)
        for attention in found.attentions:
            layer = found.recorded_layer(attention)
            self._wrap(attention, functools.partial(MegatronAttachment._run_attention, layer=layer))

    def _start(self) -> None:
        super()._start()
        self._passes = Passes(lambda: self._attached)

    def _check_supported(self, action: str) -> None:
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

    def _run_module(self, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a module around the DSA layers, and note what only that module is given."""

        def run(running: ForwardPass) -> Any:
            if is_a(module, "LanguageModule"):
                ids = kwargs.get("input_ids", args[0] if args else None)
                if isinstance(ids, Tensor) and ids.dtype in INDEX_DTYPES:
                    running.token_ids = ids
                running.padding = kwargs.get("padding_mask")
            return forward(*args, **kwargs)

        if (replay := self._blocks.thread.replay) is not None:
            replay.is_used = True  # a pipeline stage may have no DSA layer
        return self._passes.run(run)

    def _run_attention(
        self, attention: Any, forward: Callable[..., Any], args: Any, kwargs: Any, layer: int | None
    ) -> Any:
        """Run a `DSAttention`. `layer` is its number in a recording, or None if it has none."""
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs

        def run(running: ForwardPass) -> Any:
            call = replay = None
            if layer is not None:
                call = LayerCall(layer, running, given["x"])
                replay = self._replay_for(call, running)
            block = None if replay is None else replay.block
            selections, selector = [], self._selector.for_replay(block)

            def select(inputs: tuple[Tensor, Tensor, Tensor], rows: BatchRows) -> Tensor:
                selections.append(rows)
                relu, k = attention.config.dsa_indexer_scoring_relu, self._model.k
                own = functools.partial(selector.select, inputs, rows, k, relu)
                layout = functools.partial(_layout, rows, running, given)
                found = (
                    own(None) if call is None else self._blocks.select(call, replay, own, layout)
                )
                return torch.unflatten(found, 0, rows.starts.shape)

            is_named = selector.arithmetic is not None
            with patches.selecting_with(select, wants_plain_inputs=is_named), _sharing_on(block):
                output = forward(*args, **kwargs)
            if not (selections or attention.skip_topk):
                raise UnavailableError(
                    f"{type(attention).__name__} selected by a way that dsa-runtime does not know, "
                    "so this layer's selection is not ours"
                )
            return output

        return self._passes.run(run)

    def _replay_for(self, call: LayerCall, running: ForwardPass) -> LayerReplay | None:
        blocks = self._blocks
        # Without a hook, nothing keeps the replay alive, nor the shared selections stored on it.
        if not running.is_known and blocks.calls.has_replayed and not blocks.open_replays:
            raise RecordingError(
                "backward runs a layer again, and we cannot tell which forward pass it repeats; "
                "attach to a module that has the checkpoint inside it, "
                "or run backward inside the replay block"
            )
        replay, *others = blocks.replays_for(call, may_be_checkpointed())
        if others:
            raise lost_replay(call.layer)
        return replay


def _sharing_on(replay: BatchReplay | None) -> Any:
    """Make Megatron store the selections that layers share on `replay`.

    It may otherwise store them on the config, where a later micro-batch's would replace them
    before this micro-batch is recomputed.
    """
    if replay is None:
        return contextlib.nullcontext()
    return find(f"{patches.DSA}:_dsa_index_share_carrier_scope")(replay)


def _layout(rows: BatchRows, running: ForwardPass, given: dict[str, Any]) -> TokenLayout:
    """`given` has the arguments of `DSAttention.forward`."""
    packing, mask = given.get("packed_seq_params"), given.get("attention_mask")
    padding = [running.padding]
    if (is_real := getattr(packing, "real_token_mask_q", None)) is not None:
        padding.append(~is_real.bool())
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[-2] == mask.shape[-1]:
        # A real token may attend to itself. A causal layer ignores the mask, so callers also pass
        # dummies of all ones, which declare nothing.
        hides_itself = mask[:, 0].diagonal(0, -2, -1)
        padding.append(None if hides_itself.all() else hides_itself)
    is_packed = packing is not None and packing.qkv_format == "thd"
    layout = rows.layout(packing if is_packed else None, padding)
    if (ids := running.token_ids) is not None and ids.shape == rows.starts.shape:
        layout.token_ids = ids.flatten().cpu()
    return layout
