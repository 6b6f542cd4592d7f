"""The indexer classes of transformers: finding them in a model, and describing that model."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from dsa_runtime.errors import ArgumentError, UnavailableError
from dsa_runtime.models.description import ModelDescription
from dsa_runtime.models.families.registry import describe


class IndexerClass(NamedTuple):
    """What we need to know of one."""

    model_type: str
    parameters: tuple[str, ...]
    """Those of `forward`, up to the mask. Releases differ in the rest."""
    projection: str
    """The linear layer whose dtype the indexer computes in."""
    sizes: Mapping[str, str]
    """For each name in the config, the attribute in which the indexer keeps its value."""
    needs_counts: bool = True
    """Whether we cover it only in releases whose masks are counts of tokens."""


_HIDDEN, _ROPE, _MASK = "hidden_states", "position_embeddings", "attention_mask"
_SIZES = {"index_n_heads": "n_heads", "index_head_dim": "head_dim", "index_topk": "index_topk"}


def _like_v32(model_type: str, needs_counts: bool) -> IndexerClass:
    parameters = (_HIDDEN, "q_resid", _ROPE, _MASK)
    return IndexerClass(model_type, parameters, "wq_b", _SIZES, needs_counts)


def _qsa(model_type: str) -> IndexerClass:
    sizes = {
        "indexer_n_heads": "index_n_heads",
        "indexer_head_dim": "index_head_dim",
        "indexer_budget": "token_budget",
        "indexer_compress_ratio": "compress_ratio",
    }
    return IndexerClass(model_type, (_HIDDEN, _ROPE, _MASK), "index_qk_proj", sizes)


_CLASSES = {
    "DeepseekV32Indexer": _like_v32("deepseek_v32", needs_counts=False),
    "GlmMoeDsaIndexer": _like_v32("glm_moe_dsa", needs_counts=False),
    "HYV4Indexer": _like_v32("hy_v4", needs_counts=False),
    "AXK2Indexer": _like_v32("axk2", needs_counts=False),
    "HYV4VLIndexer": _like_v32("hy_v4_vl", needs_counts=True),
    "Dots3NoteTextIndexer": _like_v32("dots3_note", needs_counts=True),
    "MistralLarge4TextIndexer": IndexerClass(
        "mistral_large4", (_HIDDEN, _ROPE, "position_ids", _MASK), "wq_b", _SIZES
    ),
    "DeepseekV4Indexer": IndexerClass(
        "deepseek_v4",
        (_HIDDEN, "q_residual", "position_ids", _MASK),
        "q_b_proj",
        {**_SIZES, "index_n_heads": "num_heads", "compress_rate_csa": "compress_rate"},
    ),
    "Glm5NextTextIndexer": IndexerClass(
        "glm5_next",
        (_HIDDEN, "q_resid", _MASK),
        "wq_b",
        {**_SIZES, **{name: name for name in ("index_kpool", "index_kpool_always_select_tail")}},
    ),
    "Qwen4ExpTextQSAIndexer": _qsa("qwen4_exp"),
    "Qwen4TextQSAIndexer": _qsa("qwen4"),
    "Qwen4MoeTextQSAIndexer": _qsa("qwen4_moe"),
    "MiniMaxM3VLIndexer": IndexerClass(
        "minimax_m3_vl",
        (_HIDDEN, _ROPE, _MASK),
        "q_proj",
        {
            "index_n_heads": "num_heads",
            "index_head_dim": "head_dim",
            "index_block_size": "block_size",
            "index_topk_blocks": "topk_blocks",
            "index_local_blocks": "local_blocks",
        },
    ),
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


def describe_model(
    model: nn.Module, indexers: Mapping[Any, IndexerClass]
) -> tuple[ModelDescription, int]:
    """The whole model, of which `model` may be a part, and its number of layers.

    Sizes come from the indexers, and only `indexer_types` says which layers reuse: a config may
    hold other settings, which transformers does not follow.
    """
    selecting = {indexer.layer_idx for indexer in indexers}
    config = _nearest_config(model, next(iter(indexers)))
    layers = max(getattr(config, "num_hidden_layers", 0), max(selecting) + 1)
    kinds = getattr(config, "indexer_types", None) or []
    reusing = {layer for layer, kind in enumerate(kinds) if kind == "shared"} - selecting - {0}
    schedule = {
        "num_hidden_layers": layers,
        "layer_types": getattr(config, "layer_types", None) or [],
        "indexer_types": ["shared" if layer in reusing else "full" for layer in range(layers)],
        "use_dsa": False,  # transformers has already renamed the layers that it applies to
    }
    first, *others = (
        describe(
            {"model_type": kind.model_type, **schedule}
            | {name: getattr(indexer, attribute) for name, attribute in kind.sizes.items()}
        )
        for indexer, kind in indexers.items()
    )
    for other, kind in zip(others, list(indexers.values())[1:], strict=True):
        if (other.tokens_per_key, other.by_head) != (first.tokens_per_key, first.by_head):
            raise ArgumentError(
                f"{type(model).__name__} holds a {kind.model_type} indexer whose keys are of "
                "another kind than its first indexer's; attach each model by itself"
            )
    return first, layers


def _class_of(module: nn.Module) -> IndexerClass | None:
    known = next((each for each in type(module).__mro__ if each.__name__ in _CLASSES), None)
    if known is None:
        return None
    kind = _CLASSES[known.__name__]
    # This function came with the counts. Before, each of these models masked in its own way.
    if kind.needs_counts and not hasattr(sys.modules.get(known.__module__), "select_topk_indices"):
        raise UnavailableError(
            f"we cannot select for this release's {known.__name__} ({known.__module__}); "
            f"for {kind.model_type}, use the model that comes with transformers 5.27"
        )
    return kind


def _nearest_config(model: nn.Module, indexer: nn.Module) -> Any:
    """The indexer's, or that of the closest module around it. None if there is none."""
    path = next(name for name, module in model.named_modules() if module is indexer).split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    return next((module.config for module in around if hasattr(module, "config")), None)
