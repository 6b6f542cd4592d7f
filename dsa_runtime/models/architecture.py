"""`Architecture`: how one family of models computes its indexer's queries, keys and head weights.

An architecture holds a model's settings but no weights. `IndexerFrontEnd` owns the modules that
`parts` creates, and passes itself to the architecture's methods as `front`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dsa_runtime.cache.formats import head_sizes
from dsa_runtime.cache.pooling import Pooling
from dsa_runtime.config.config_json import Settings, read_size
from dsa_runtime.errors import ConfigError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.unsupported import refuse_unsupported

Parts = dict[str, nn.Module | nn.Parameter]
USUAL_SIZES = ("index_n_heads", "index_head_dim", "index_topk")
_SIZE_KEYS = (
    *("hidden_size", "q_lora_rank", "index_n_heads", "indexer_n_heads"),
    *("index_kpool", "compress_rate_csa", "compress_rates"),
)
_MAX_PARAMETERS = 2**28  # 1 GiB in float32. The largest known indexer has under 2**26.


class IndexerInputs(NamedTuple):
    queries: Tensor
    """`[tokens, heads, head size]`, for `Indexer.select`."""
    keys: Tensor
    """`[tokens, head size]`, for the cache. A model that pools tokens has wider, float32 rows here,
    which its cache turns into pooled keys."""
    weights: Tensor
    """float32 `[tokens, heads]`, for `Indexer.select`."""


class Architecture(ABC):
    supported: ClassVar[tuple[str, ...]]
    """The indexer settings that this class or the description reads. Any other is refused."""
    projections: ClassVar[tuple[str, ...]]
    """The parameters that take the model's dtype. All others are float32."""
    key_format: ClassVar[str] = "fp8"
    head_size_key: ClassVar[str] = "index_head_dim"
    takes_q_lora: ClassVar[bool] = True
    position_axes: ClassVar[int] = 1
    renamed: ClassVar[Mapping[str, str]] = {}
    """Maps the start of a parameter's name in some checkpoints to the start of our name."""

    def __init__(self, config: Settings, model: ModelDescription) -> None:
        refuse_unsupported(config, self.supported)
        if model.head_size not in (sizes := head_sizes(self.key_format)):
            listed = " or ".join(map(str, sizes))
            raise ConfigError(f"{self.head_size_key} must be {listed}, got {model.head_size}")
        self.config, self.model = config, model
        self.hidden_size = read_size(config, "hidden_size")
        self.query_rank = read_size(config, "q_lora_rank") if self.takes_q_lora else 0

    @abstractmethod
    def parts(self) -> Parts:
        """New layers and parameters, named as in the checkpoints."""

    @abstractmethod
    def project(self, front: Any, hidden: Tensor, q_lora: Any, positions: Tensor) -> IndexerInputs:
        """The forward pass. `positions` is `[position_axes, tokens]`."""

    def check_size(self) -> None:
        """Refuse sizes that no indexer has, before anything is allocated."""
        with torch.device("meta"):
            parts = self.parts().values()
        count = sum(
            each.numel()
            for part in parts
            for each in (part.parameters() if isinstance(part, nn.Module) else [part])
        )
        if count > _MAX_PARAMETERS:
            sizes = (key for key in _SIZE_KEYS if self.config.get(key) is not None)
            raise ConfigError(
                f"the indexer would have {count:,} parameters, but the limit is "
                f"{_MAX_PARAMETERS:,}; check {', '.join(f'{k}={self.config[k]}' for k in sizes)}"
            )

    def pooling(self, front: Any) -> Pooling | None:
        """How tokens are pooled into keys. None if each token has a key of its own."""
        return None

    def tensor_prefixes(self, layer: int) -> list[str]:
        """How the names of a layer's tensors may begin, after a prefix such as `model.`."""
        return [f"layers.{layer}.self_attn.indexer."]

    def _query_parts(self) -> Parts:
        """The projections that `_queries_and_weights` uses."""
        heads, size = self.model.heads, self.model.head_size
        return {
            "wq_b": nn.Linear(self.query_rank, heads * size, bias=False),
            "weights_proj": nn.Linear(self.hidden_size, heads, bias=False, dtype=torch.float32),
        }

    def _queries_and_weights(
        self, front: Any, hidden: Tensor, q_lora: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Queries before RoPE, and head weights, as in DeepSeek V3.2."""
        heads, size = self.model.heads, self.model.head_size
        queries = apply_linear(front.wq_b, q_lora).view(-1, heads, size)
        return queries, apply_linear(front.weights_proj, hidden).float() * (heads * size) ** -0.5


def apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Apply `layer` in its own dtype, whatever the dtype of `inputs`."""
    result: Tensor = layer(inputs.to(layer.weight.dtype))
    return result
