"""`DsaModules`: finds the DSA layers of a Megatron-Core model, and describes the model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from dsa_runtime.arguments import check_integer
from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.errors import ArgumentError
from dsa_runtime.recordings.recorded_model import RecordedModel

_UNCOVERED = ("CompressedSparseAttention", "DSGQACoreAttention")


class DsaModules:
    """`model` and `layers` are the arguments of `attach`."""

    def __init__(self, model: Any, layers: Iterable[int] | None) -> None:
        chunks = model if isinstance(model, list | tuple) else [model]
        if not chunks or not all(isinstance(each, nn.Module) for each in chunks):
            raise ArgumentError(f"model must be a module or a list of modules, got {model!r}")
        self.modules: list[Any] = list(nn.ModuleList(chunks).modules())[1:]
        self.attentions = _find_attentions(self.modules)
        self.enclosing = [
            each
            for each in self.modules
            if not (isinstance(each, nn.ModuleList) or each in self.attentions)
            and (each in chunks or not set(each.modules()).isdisjoint(self.attentions))
        ]
        """The chunks, and the modules that have a DSA layer inside them."""
        self.configs: list[Any] = [
            each.config for each in self.modules if is_a(each, "MegatronModule")
        ]
        self.dsa_configs = [each.config for each in self.attentions] or [_dsa_config(self.configs)]
        self._places = _recorded_places(layers, self.dsa_configs[0].num_layers)
        # Multi-token prediction numbers its layers from 1 again, and no rollout records them.
        predicting = [each for each in self.modules if is_a(each, "MultiTokenPredictionLayer")]
        self._unrecorded = set(nn.ModuleList(predicting).modules())
        k, facts = _shared_k(self.dsa_configs), _facts(self.dsa_configs[0])
        self.model = RecordedModel(k, self._sources(), facts)

    def recorded_layer(self, attention: Any) -> int | None:
        """The number of an attention's layer in a recording. None if recordings leave it out."""
        return None if attention in self._unrecorded else self._places[attention.layer_number - 1]

    def _sources(self) -> list[int | None]:
        """The layers of other pipeline stages count as selecting; their stages check them."""
        places = self._places
        sources: list[int | None] = list(range(len(places)))
        for module in set(self.modules) - self._unrecorded:
            if is_a(module, "TransformerLayer") and module.layer_number - 1 in places:
                sources[places[module.layer_number - 1]] = None
        for attention in self.attentions:
            if attention not in self._unrecorded:
                if (layer := attention.layer_number - 1) not in places:
                    raise ArgumentError(f"layers leaves out {layer}, which is a DSA layer")
                sources[places[layer]] = places[attention.source_layer - 1]
        return sources


def is_a(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _find_attentions(modules: list[nn.Module]) -> list[Any]:
    for module in modules:
        if any(is_a(module, name) for name in _UNCOVERED):
            raise ArgumentError(
                f"the model has a {type(module).__name__}, which selects in its own way; "
                "only DSAttention is covered"
            )
    return [each for each in modules if is_a(each, "DSAttention")]


def _facts(config: Any) -> dict[str, Any]:
    """The entries of `Recording.model`, from a `TransformerConfig`."""
    expansion = Expansion.NONE
    if config.dsa_indexer_kpool > 1:
        has_tail = config.dsa_indexer_kpool_always_select_tail
        expansion = Expansion.GROUPS_AND_TAIL if has_tail else Expansion.GROUPS
    return {
        "heads": config.dsa_indexer_n_heads,
        "head_size": config.dsa_indexer_head_dim,
        "tokens_per_key": config.dsa_indexer_kpool,
        "expansion": expansion.value,
        "keep_first": 0,
        "keep_last": 0,
    }


def _dsa_config(configs: list[Any]) -> Any:
    """The config of a pipeline stage that has none of the model's DSA layers."""
    for config in configs:
        if (
            config.experimental_attention_variant == "dsa"
            and config.pipeline_model_parallel_size > 1
        ):
            return config
    raise ArgumentError("the model has no DSAttention layer of Megatron-Core")


def _shared_k(configs: list[Any]) -> int:
    """How many keys a row selects. In a model that pools tokens, those are pooled keys."""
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
