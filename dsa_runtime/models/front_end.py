"""`IndexerFrontEnd`: the part of a model's layer that makes the indexer's inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsa_runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    PathLike,
    as_tensor,
    check_device,
    check_integer,
    check_path,
    check_tensor,
)
from dsa_runtime.cache.paged import PagedKeyCache
from dsa_runtime.cache.pooling import PoolingKeyCache
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.indexing import Indexer
from dsa_runtime.models.architecture import IndexerInputs
from dsa_runtime.models.checkpoint import read_json, read_tensors
from dsa_runtime.models.dequantise import check_finite, count_not_finite, dequantise
from dsa_runtime.models.families.registry import read_architecture
from dsa_runtime.models.precision import at_full_precision
from dsa_runtime.recordings.recording import Recording
from dsa_runtime.reuse import MAX_LAYER
from dsa_runtime.runtime import TopKRuntime

# What comes before a layer in a tensor's name: in text models, multimodal ones and DeepSeek's own.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_MTP_PREFIXES = ("mtp.layers.", "mtp_layers.")  # where some checkpoints keep MTP layers
_BY_HAND = ("key_format", "hadamard", "scale_format")


class IndexerFrontEnd(nn.Module):
    """Projections, norms and RoPE. Its parameters are named as in the model's checkpoints.

    The large projections are made in torch's default dtype, and the rest in float32. Each computes
    in its own dtype, under autocast and TF32 too.

    Args:
        config: the contents of a `config.json`.
    """

    # The parts of a model with a key for each token. Other architectures have other parts.
    wq_b: nn.Linear
    wk: nn.Linear
    k_norm: nn.Module
    weights_proj: nn.Linear
    rope: nn.Module

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self._architecture = read_architecture(config)
        self.description = model = self._architecture.model
        self.reuse, self.heads, self.k = model.schedule(), model.heads, model.k
        self._architecture.check_size()
        for name, part in self._architecture.parts().items():
            setattr(self, name, part)

    @classmethod
    def from_checkpoint(
        cls,
        folder: PathLike,
        layer: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
    ) -> "IndexerFrontEnd":
        """Load one layer from a folder with `config.json` and safetensors files, FP8 ones too.

        The large projections get `dtype`. The other parameters stay float32. As in any module,
        the parameters require gradients, so use `torch.no_grad()` for inference.
        """
        layer = check_integer("layer", layer, 0, MAX_LAYER)
        if dtype not in FLOAT_DTYPES:
            raise ArgumentError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
        folder, device = check_path("folder", folder), check_device(device)
        config = read_json(folder / "config.json")
        with torch.inference_mode(False):
            with torch.device("meta"):  # allocates nothing, and draws no random numbers
                module = cls(config)
            with torch.device("cpu"):
                module._load(folder, layer, device, dtype)
        return module

    def forward(self, hidden: Tensor, q_lora: Tensor | None, positions: Tensor) -> IndexerInputs:
        """Compute the indexer's queries, keys and head weights.

        Args:
            hidden: `[tokens, hidden size]`, the attention block's input.
            q_lora: `[tokens, rank]`, the normalised low-rank query. None if the model has none.
            positions: `[tokens]`. A model with M-RoPE also takes `[3, tokens]`.
        """
        architecture, device = self._architecture, self._device
        hidden = check_tensor(
            "hidden", hidden, FLOAT_DTYPES, ["tokens", architecture.hidden_size], device
        )
        tokens, axes = len(hidden), architecture.position_axes
        if architecture.takes_q_lora:
            q_lora = check_tensor(
                "q_lora", q_lora, FLOAT_DTYPES, [tokens, architecture.query_rank], device
            )
        elif q_lora is not None:
            raise ArgumentError("q_lora must be None: this model projects its queries from hidden")
        by_axis = axes > 1 and as_tensor("positions", positions).dim() == 2
        shape = [axes, tokens] if by_axis else [tokens]
        positions = check_tensor("positions", positions, INDEX_DTYPES, shape, device)
        inputs = hidden, q_lora, positions.expand(axes, tokens)
        return at_full_precision(device, architecture.project, self, *inputs)

    def new_cache(
        self, pages: int, *, arithmetic: str | Recording | None = None, **options: Any
    ) -> PagedKeyCache:
        """A cache for this layer's keys, on its device. If the model pools, the cache pools.

        Args:
            arithmetic: whose way of quantising to repeat: a rollout's `Recording`, "sglang",
                "vllm", or an arithmetic's name. None means the checkpoint's, unless `options`
                describe one by hand with `key_format`, `hadamard` or `scale_format`.
            options: `PagedKeyCache`'s, and for a model that pools, `max_rewind`.
        """
        own: dict[str, Any] = {"device": self._device, "head_size": self.description.head_size}
        if arithmetic is None and any(options.get(name) is not None for name in _BY_HAND):
            own["key_format"] = self._architecture.key_format
        else:
            own["arithmetic"] = self.description.arithmetic(arithmetic)
        options = own | options
        if (pooling := self._architecture.pooling(self)) is None:
            return PagedKeyCache(pages, **options)
        return PoolingKeyCache(pooling, pages, **options)

    def new_indexer(self, runtime: TopKRuntime, **options: Any) -> Indexer:
        """One indexer for all layers, with the model's k, forced keys, grouping and reuse."""
        model = self.description
        own: dict[str, Any] = {"k": self.k, "reuse": self.reuse, "grouping": model.grouping()}
        own |= {"keep_first": model.keep_first, "keep_last": model.keep_last}
        return Indexer(runtime, **own | options)

    def pool(self, keys: Tensor) -> Tensor:
        """Turn `forward`'s `keys` for one whole sequence into `[pooled keys, head size]`.

        The result is not quantised, and has gradients. A model that does not pool gets `keys` back.
        """
        if (pooling := self._architecture.pooling(self)) is None:
            return keys
        return pooling.of_sequence(pooling.check_tokens(keys, self._device))

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """torch calls this before it loads any part, so a refused load changes nothing."""
        for name, _ in self.named_parameters(prefix.removesuffix(".")):
            values = state_dict.get(name)
            if type(values) in (Tensor, nn.Parameter) and not values.is_meta:
                check_finite(name, values)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _load(self, folder: Path, layer: int, device: torch.device, dtype: torch.dtype) -> None:
        architecture, prefixes = self._architecture, self._tensor_prefixes(layer)
        # The tensors are at their smallest now, and a GPU converts and checks them faster.
        stored = {name: v.to(device) for name, v in read_tensors(folder, prefixes).items()}
        stored = dequantise(stored, architecture.config)
        if not stored:
            if (source := self.description.source(layer)) == layer:
                raise ConfigError(f"no safetensors file in {folder} holds {prefixes[0]}*")
            cause = f"it reuses the selection of layer {source}"
            if source is None:
                cause = "its attention takes no selection"
            raise ConfigError(f"layer {layer} has no indexer: {cause}")
        names: dict[str, str] = {}
        weights = {}
        for name, values in stored.items():
            own = name.removeprefix(prefix := next(filter(name.startswith, prefixes)))
            if (old := next(filter(own.startswith, architecture.renamed), None)) is not None:
                own = architecture.renamed[old] + own.removeprefix(old)
            if names.setdefault(own, name) != name:
                raise ConfigError(f"{folder} holds both {names[own]} and {name}; remove one")
            check_finite(name, values)
            own_dtype = dtype if own in architecture.projections else torch.float32
            weights[own] = values.to(own_dtype, copy=True)  # `values` may map the file
            if count_not_finite(weights[own]):
                raise ArgumentError(f"{name} overflows {own_dtype}; pass a wider dtype")
        try:
            self.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ConfigError(f"{prefix}* in {folder} does not fit its config: {error}") from error

    def _tensor_prefixes(self, layer: int) -> tuple[str, ...]:
        places = self._architecture.tensor_prefixes(layer)
        if (layers := self.reuse.layers) is not None and layer >= layers:
            places += [f"{each}{layer - layers}.self_attn.indexer." for each in _MTP_PREFIXES]
        return tuple(root + place for root in _ROOTS for place in places)
