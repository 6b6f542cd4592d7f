"""Descriptions, from configs as checkpoints spell them and as transformers saves them."""

import pytest
import torch

from dsa_runtime.cache.grouping import Expansion
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.models.families.registry import describe, describe_built

USUAL = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "num_hidden_layers": 6}
V4 = USUAL | {"model_type": "deepseek_v4", "compress_ratios": [0, 0, 4, 128, 4, 128]}
FLASH = USUAL | {
    **{"model_type": "glm5_next_text", "index_kpool": 4, "index_topk_pattern": "FFSSSF"},
    "layer_types": ["linear_attention", "full_attention", "full_attention"] * 2,
}
QWEN = {
    **{"model_type": "qwen4_exp", "num_hidden_layers": 6, "full_attention_interval": 3},
    **{"indexer_n_heads": 4, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}
MINIMAX = {
    "model_type": "minimax_m3_vl",
    "num_hidden_layers": 6,
    "sparse_attention_config": {
        **{"sparse_num_index_heads": 4, "sparse_index_dim": 128, "sparse_block_size": 128},
        **{"sparse_topk_blocks": 16, "sparse_local_block": 2, "sparse_init_block": 1},
        "sparse_attention_freq": [0, 0, 1, 1, 1, 1],
    },
}
DOTS = USUAL | {
    "model_type": "dots3_note",
    "layer_types": ["full_attention", "sliding_attention"] * 3,
}
V41 = USUAL | {
    **{"model_type": "deepseek_v41", "compress_ratios": [0, 2, 2, 1, 1, 1, 0]},
    **{"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 5]},
    **{"candidate_source_layer_id": 3, "candidate_topk_blocks": 2048, "candidate_block_size": 8},
}
HY_FLASH = {
    **{"model_type": "hy_v4_flash", "num_hidden_layers": 4, "compressed_indexer_group_topk": 512},
    **{"compressed_indexer_num_attention_heads": 16, "compressed_indexer_compress_ratio": 4},
    "layer_types": ["sliding_attention", "sparse_attention"] * 2,
}


@pytest.mark.parametrize(
    ("config", "k", "group", "expansion", "sources"),
    [
        (V4, 512, 4, "NONE", [None, None, 2, None, 4, None]),
        ({"text_config": FLASH}, 128, 4, "GROUPS_AND_TAIL", [None, 1, 1, None, 1, 5]),
        (FLASH | {"index_kpool_always_select_tail": False}, 128, 4, "GROUPS", [None, 1, 1]),
        (QWEN, 512, 4, "GROUPS_AND_TAIL", [None, None, 2, None, None, 5]),
        (MINIMAX, 16, 128, "GROUPS", [None, None, 2, 3, 4, 5]),
        (V41, 512, 2, "NONE", [None, 1, 1, 3, 3, 5, None]),
        (HY_FLASH, 511, 4, "GROUPS_AND_TAIL", [None, 1, None, 3]),
        (DOTS, 512, 1, "NONE", [0, None, 2]),
        (DOTS | {"use_dsa": False}, 512, 1, "NONE", [None, None, None]),
        (USUAL | {"model_type": "hy_v4"}, 512, 1, "NONE", [0, 1, 1, 1, 1, 5, 6]),
    ],
)
def test_a_checkpoints_config(config, k, group, expansion, sources):
    model = describe(config)
    assert (model.k, model.tokens_per_key, model.expansion) == (k, group, Expansion[expansion])
    assert list(map(model.source, range(len(sources)))) == sources


def test_what_a_row_sees_and_what_is_forced():
    assert describe(V4).keys_seen(torch.tensor([1, 3, 4, 9])).tolist() == [0, 0, 1, 2]
    blocks = describe(MINIMAX)
    assert [blocks.keys_seen(tokens) for tokens in (1, 128, 129)] == [1, 1, 2]
    assert (blocks.keep_first, blocks.keep_last, blocks.by_head) == (1, 2, True)
    forced = describe(USUAL | {"model_type": "axk2", "index_init_tokens": 16})
    assert (forced.keep_first, forced.keep_last, forced.by_head) == (16, 0, False)


def test_what_a_recorder_needs():
    model = describe({"text_config": FLASH})
    assert (model.model_type, model.layers, model.selects_tokens) == ("glm5_next", 6, False)
    assert model.sources == [None, 1, 1, None, 1, 5]
    assert model.facts() == {
        **{"heads": 64, "head_size": 128, "tokens_per_key": 4, "keep_first": 0, "keep_last": 0},
        "expansion": "groups and tail",
    }


def test_a_model_that_transformers_built_ignores_the_settings_of_engines():
    transformers = pytest.importorskip("transformers", minversion="5.17")
    settings = {"num_hidden_layers": 4, "index_topk_freq": 4, "index_init_tokens": 2}
    v32, glm = (
        transformers.AutoConfig.for_model(kind, **settings)
        for kind in ("deepseek_v32", "glm_moe_dsa")
    )
    assert (describe(v32).sources, describe(v32).keep_first) == ([0, 1, 1, 1], 2)
    built = describe_built(v32, "deepseek_v32", range(4))
    assert (built.sources, built.keep_first) == ([0, 1, 2, 3], 0)
    assert describe_built(glm, "glm_moe_dsa", [1]).sources == [0, 1, 1, 1]


def test_hy4_flash_fills_its_width_with_the_rows_own_group():
    model = describe(HY_FLASH)
    assert [model.keys_seen(tokens) for tokens in (1, 4, 5, 8, 9)] == [0, 0, 1, 1, 2]
    assert model.grouping().result_width(model.k) == 2048


def test_v41_has_a_grouping_and_a_source_of_keys_for_each_layer():
    model = describe({"text_config": V41 | {"model_type": "deepseek_v41_text"}})
    assert [model.grouping(layer).tokens_per_key for layer in (1, 2, 5)] == [2, 2, 1]
    assert list(map(model.key_source, range(6))) == [None, 1, 1, 3, 3, 3]
    assert model.block_rule == (3, 2048, 8)
    assert describe(V41 | {"candidate_source_layer_id": -1}).block_rule is None
    for layer in (None, 0, 7):
        with pytest.raises(ArgumentError, match=f"pass a layer that has keys, not {layer}"):
            model.grouping(layer)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("deepseek_v32", (64, 128, 2048, 1)),
        ("glm_moe_dsa", (32, 128, 2048, 1)),
        ("hy_v4", (16, 128, 2048, 1)),
        ("axk2", (16, 128, 2048, 1)),
        ("dots3_note", (64, 128, 2048, 1)),
        ("mistral_large4", (32, 128, 2048, 1)),
        ("deepseek_v4", (64, 128, 512, 4)),
        ("glm5_next", (32, 128, 128, 16)),
        ("qwen4", (16, 256, 512, 4)),
        ("qwen4_moe", (4, 256, 512, 4)),
        ("minimax_m3_vl", (4, 128, 16, 128)),
    ],
)
def test_the_defaults_of_transformers(kind, sizes):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    model = describe(transformers.AutoConfig.for_model(kind).to_dict())
    assert (model.heads, model.head_size, model.k, model.tokens_per_key) == sizes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (V4 | {"model_type": "kolibri1_1"}, "model_type 'kolibri1_1'"),
        (V41 | {"kv_source_layer_ids": [2]}, "kv_source_layer_ids must list the first"),
        (V41 | {"index_source_layer_ids": [1, 9]}, r"no layer outside them; got \[1, 9\]"),
        (V41 | {"index_source_layer_ids": [1, None]}, "index_source_layer_ids must be an integer"),
        (V41 | {"candidate_source_layer_id": 2}, r"candidate_source_layer_id \(2\) must be in"),
        (HY_FLASH | {"compressed_indexer_skip_fine_select": False}, "skip_fine_select=False"),
        (V4 | {"compress_ratios": None}, "list its layers in compress_ratios"),
        (V4 | {"compress_rates": 4}, "compress_rates must be a dict"),
        (V4 | {"index_local_tokens": -1}, "index_local_tokens must be an integer of at least 0"),
        (FLASH | {"index_kpool": 3}, r"index_topk \(512\) must be a multiple of index_kpool"),
        (QWEN | {"indexer_budget": None}, "positive integer indexer_budget"),
        (QWEN | {"layer_types": None, "num_hidden_layers": 10**9}, "at most 65536, got 1000000000"),
        ([], "must be a dict"),
    ],
)
def test_a_config_that_we_cannot_read_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message):
        describe(config)
