"""Cases for the key cache, the front ends and an attached transformers model."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from bench.interfaces.case import HEADS, TOP_K, Call, Case, Setting
from bench.interfaces.library import filled_cache
from dsa_runtime import IndexerFrontEnd, PagedKeyCache
from dsa_runtime.adapters.transformers import attach

_INDEXER = {"index_n_heads": HEADS, "index_head_dim": 128, "index_topk": TOP_K}
_DEEPSEEK = _INDEXER | {"hidden_size": 7168, "q_lora_rank": 1536, "qk_rope_head_dim": 64}
_CONFIGS: dict[str, dict[str, Any]] = {
    "V3.2": _DEEPSEEK | {"model_type": "deepseek_v32", "rope_theta": 1e4},
    "V4": _DEEPSEEK
    | {"model_type": "deepseek_v4", "num_hidden_layers": 1, "compress_ratios": [4]}
    | {"compress_rope_theta": 16e4},
    "Qwen": {"model_type": "qwen4_exp", "hidden_size": 4096, "num_hidden_layers": 4}
    | {"head_dim": 256, "rope_theta": 1e7, "partial_rotary_factor": 0.25, "indexer_n_heads": 4}
    | {"indexer_head_dim": 128, "indexer_budget": TOP_K, "indexer_compress_ratio": 4},
}


def _front_end(setting: Setting, model: str) -> tuple[IndexerFrontEnd, tuple[Any, ...]]:
    """A front end with the dtypes that `from_checkpoint` gives, and a batch for it."""
    config, rows, device = _CONFIGS[model], setting.batch.rows, setting.runtime.device
    with device:
        front = IndexerFrontEnd(config).requires_grad_(False)
    for name in ("wq_b", "wk", "index_qk_proj"):
        if hasattr(front, name):
            getattr(front, name).bfloat16()
    q_lora = setting.normal(rows, config["q_lora_rank"]) if "q_lora_rank" in config else None
    positions = setting.batch.row_lengths().to(device) - 1
    return front, (setting.normal(rows, config["hidden_size"]), q_lora, positions)


def _products(front: IndexerFrontEnd, setting: Setting) -> Call:
    layers = [each for each in front.modules() if isinstance(each, nn.Linear)]
    inputs = [
        setting.normal(setting.batch.rows, n.in_features, dtype=n.weight.dtype) for n in layers
    ]
    return lambda: [layer(values) for layer, values in zip(layers, inputs, strict=True)]


def _rewinding(cache: PagedKeyCache, grow: Call) -> Call:
    """`grow`, after which the sequences are cut back so that the call can repeat."""
    lengths = cache.sequences

    def call() -> None:
        grow()
        for name, length in lengths.items():
            cache.truncate(name, length)

    return call


def cache(setting: Setting) -> Iterator[Case]:
    cache, counts, rows = filled_cache(setting), setting.counts, setting.batch.rows
    keys, device = setting.normal(rows, 128), cache.device
    slots, table = torch.arange(rows, device=device), cache.windows(counts).page_table.cpu()
    rows_of_keys, store = keys.clone(), partial(cache.store, keys, slots)
    yield Case(
        "`cache.store`", store, "`index_copy_`", partial(rows_of_keys.index_copy_, 0, slots, keys)
    )
    yield Case("`cache.read`", partial(cache.read, slots), "indexing", lambda: rows_of_keys[slots])

    def store_and_upload() -> None:
        store()
        table.to(device, non_blocking=True)

    def reserve_and_store() -> None:
        reserving.store(keys, reserving.reserve(counts))
        reserving.windows(counts)

    def fork_and_free() -> None:
        cache.fork(0, "fork")
        cache.free("fork")

    floor, reserving = ("`store`, and one upload", store_and_upload), filled_cache(setting)
    append = _rewinding(cache, partial(cache.append, counts, keys))
    yield Case("`append`", append, *floor)
    yield Case("`reserve`, `store`, `windows`", _rewinding(reserving, reserve_and_store), *floor)
    yield Case(
        "`fork`, `free`",
        fork_and_free,
        "a page's copy",
        partial(cache.data[-1].copy_, cache.data[0]),
    )
    for model in ("V4", "Qwen"):
        front, inputs = _front_end(setting, model)
        tokens = front(*inputs).keys
        pooling = front.new_cache(cache.pages, max_rewind=setting.batch.rows_each)
        for name in counts:  # with lengths such that a step completes a key of some sequence
            length = setting.batch.length - name
            pooling.append(name, tokens[:1].expand(length, -1))
        append = _rewinding(pooling, partial(pooling.append, counts, tokens))
        yield Case(f"`append` that pools, {model}", append, *floor)


def front_ends(setting: Setting) -> Iterator[Case]:
    for model in _CONFIGS:
        front, inputs = _front_end(setting, model)
        floor = "its matrix products", _products(front, setting)
        yield Case(f"front end, {model}", partial(front, *inputs), *floor)
    if setting.batch.is_prefill:
        yield _loading(setting)


def compiled_front_end(setting: Setting) -> Iterator[Case]:
    front, inputs = _front_end(setting, "V3.2")
    call = partial(torch.compile(front, dynamic=False), *inputs)
    yield Case("front end, V3.2, compiled", call, "its matrix products", _products(front, setting))


def _loading(setting: Setting) -> Case:
    folder = Path(setting.stack.enter_context(tempfile.TemporaryDirectory()))
    device = setting.runtime.device
    tensors = _front_end(setting, "V3.2")[0].state_dict(prefix="model.layers.0.self_attn.indexer.")
    for name in [name for name, values in tensors.items() if values.dtype == torch.bfloat16]:
        tensors[f"{name}_scale_inv"] = torch.ones([size // 128 for size in tensors[name].shape])
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, file := folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIGS["V3.2"]))
    load = partial(IndexerFrontEnd.from_checkpoint, folder, 0, device)
    return Case(
        "`from_checkpoint`, FP8",
        load,
        "`load_file`",
        partial(safetensors.torch.load_file, file, str(device)),
    )


def in_transformers(setting: Setting) -> Iterator[Case]:
    """One whole sequence through two narrow layers of V3.2, which are mostly their indexers."""
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= _INDEXER | {"index_n_heads": 16}  # its scores for 64 heads would take gigabytes
    config = transformers.AutoConfig.for_model("deepseek_v32", **sizes)
    with setting.runtime.device:
        stock, model = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
        tokens = torch.randint(3, 256, (1, max(setting.batch.rows, 30)))
    ours = setting.stack.enter_context(attach(model.eval()))

    def forward(block: Callable[[], Any]) -> Any:
        with block() as result:
            model(tokens)
        return result

    beside = "the stock model", partial(stock.eval(), tokens)
    yield Case("transformers, attached", partial(model, tokens), *beside)
    yield Case("recording", partial(forward, ours.record), *beside)
    replay = partial(ours.replay, forward(ours.record))
    yield Case("replaying", partial(forward, replay), *beside)
