"""The indexer classes of transformers: finding them in a model, and describing that model."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.registry import describe_built


class IndexerClass(NamedTuple):
    """How to call one of transformers' indexer classes."""

    model_type: str
    parameters: tuple[str, ...]
    """The parameters of `forward`, up to the mask. Releases differ in the rest."""
    projection: str = "wq_b"
    """The linear layer whose dtype the indexer computes in."""
    needs_counts: bool = True
    """Whether we cover the class only in releases whose masks are counts of tokens."""


_HIDDEN, _ROPE, _MASK = "hidden_states", "position_embeddings", "attention_mask"
_LIKE_V32, _LIKE_QWEN = (_HIDDEN, "q_resid", _ROPE, _MASK), (_HIDDEN, _ROPE, _MASK)
_CLASSES = {
    "DeepseekV32Indexer": IndexerClass("deepseek_v32", _LIKE_V32, needs_counts=False),
    "GlmMoeDsaIndexer": IndexerClass("glm_moe_dsa", _LIKE_V32, needs_counts=False),
    "HYV4Indexer": IndexerClass("hy_v4", _LIKE_V32, needs_counts=False),
    "AXK2Indexer": IndexerClass("axk2", _LIKE_V32, needs_counts=False),
    "HYV4VLIndexer": IndexerClass("hy_v4_vl", _LIKE_V32),
    "Dots3NoteTextIndexer": IndexerClass("dots3_note", _LIKE_V32),
    "MistralLarge4TextIndexer": IndexerClass(
        "mistral_large4", (_HIDDEN, _ROPE, "position_ids", _MASK)
    ),
    "DeepseekV4Indexer": IndexerClass(
        "deepseek_v4", (_HIDDEN, "q_residual", "position_ids", _MASK), "q_b_proj"
    ),
    "Glm5NextTextIndexer": IndexerClass("glm5_next", (_HIDDEN, "q_resid", _MASK)),
    "Qwen4ExpTextQSAIndexer": IndexerClass("qwen4_exp", _LIKE_QWEN, "index_qk_proj"),
    "Qwen4TextQSAIndexer": IndexerClass("qwen4", _LIKE_QWEN, "index_qk_proj"),
    "Qwen4MoeTextQSAIndexer": IndexerClass("qwen4_moe", _LIKE_QWEN, "index_qk_proj"),
    "MiniMaxM3VLIndexer": IndexerClass("minimax_m3_vl", _LIKE_QWEN, "q_proj"),
}
# V4's and Qwen's indexers keep no config. To attach one by itself, we read these attributes.
_SIZES = {
    "index_n_heads": "num_heads",
    "index_head_dim": "head_dim",
    "index_topk": "index_topk",
    "compress_rate_csa": "compress_rate",
    "indexer_n_heads": "index_n_heads",
    "indexer_head_dim": "index_head_dim",
    "indexer_budget": "token_budget",
    "indexer_compress_ratio": "compress_ratio",
}


def find_indexers(model: nn.Module) -> dict[Any, IndexerClass]:
    """The indexers of `model`, in order. A model without any that we cover is refused."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = {module: kind for module in modules if (kind := _class_of(module)) is not None}
    if not found:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        named = f" for model_type {model_type!r}" if model_type else ""
        raise ArgumentError(
            f"{type(model).__name__} has no DSA indexer that we know{named}; we know those of "
            f"{', '.join(kind.model_type for kind in _CLASSES.values())}. "
            "A pipeline stage none of whose layers select needs no attaching"
        )
    return found


def describe_model(model: nn.Module, indexers: Mapping[Any, IndexerClass]) -> ModelDescription:
    """Describe the whole model, of which `model` may be only a part."""
    (first, kind), *others = indexers.items()
    for _, other in others:
        if other.model_type != kind.model_type:
            raise ArgumentError(
                f"{type(model).__name__} holds a {other.model_type} indexer beside a "
                f"{kind.model_type} indexer; attach each model by itself"
            )
    selecting = {indexer.layer_idx for indexer in indexers}
    if (config := _nearest_config(model, first)) is None:
        config = {key: getattr(first, name) for key, name in _SIZES.items() if hasattr(first, name)}
    return describe_built(config, kind.model_type, selecting)


def _class_of(module: nn.Module) -> IndexerClass | None:
    known = next((each for each in type(module).__mro__ if each.__name__ in _CLASSES), None)
    if known is None:
        return None
    kind = _CLASSES[known.__name__]
    # transformers added this function with the counts. Before, each model masked in its own way.
    if kind.needs_counts and not hasattr(sys.modules.get(known.__module__), "select_topk_indices"):
        raise UnavailableError(
            f"we cannot select for this release's {known.__name__} ({known.__module__}); "
            f"for {kind.model_type}, use the model that comes with transformers 5.27"
        )
    return kind


def _nearest_config(model: nn.Module, indexer: nn.Module) -> Any:
    """The config of the indexer, or of the closest module around it. None if there is none."""
    path = next(name for name, module in model.named_modules() if module is indexer).split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    return next((module.config for module in around if hasattr(module, "config")), None)
