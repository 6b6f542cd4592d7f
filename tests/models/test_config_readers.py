"""Missing, short, misspelt and mistyped entries: read as transformers does, or refused by name."""

import copy
import json
import random

import pytest

from dsa_runtime import DSAError, LayerReuse
from dsa_runtime.models.families.registry import describe
from tests.models.test_families import DOTS, FLASH, HY_FLASH, MINIMAX, QWEN, USUAL, V4, V41

pytestmark = pytest.mark.xdist_group("transformers")

INDEXED, FULL, LINEAR = "indexed_attention", "full_attention", "linear_attention"
SPARSE, SLIDING = "compressed_sparse_attention", "sliding_attention"
GLM = USUAL | {"model_type": "glm_moe_dsa"}
SAVED_V4 = V4 | {"compress_ratios": None, "layer_types": [SLIDING, SPARSE] * 3}
QWEN_SIZES = ("indexer_n_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio")


@pytest.mark.parametrize(
    ("config", "sources"),
    [
        (QWEN | {"layer_types": [LINEAR, "qwen_sparse_attention"] * 3}, [None, 1, None, 3]),
        (FLASH | {"layer_types": ["mamba", "deepseek_sparse_attention"] * 3}, [None, 1, None, 1]),
        (FLASH | {"indexer_types": ["shared", "full", *["shared"] * 4]}, [None, 1, 1, None, 1]),
        (FLASH | {"layer_types": None, "index_topk_pattern": None}, [None, None, None, 3, None]),
        (
            MINIMAX | USUAL | {"layer_types": [FULL] * 2 + ["minimax_m3_sparse"] * 4},
            [None, None, 2],
        ),
        (HY_FLASH | {"layer_types": ["sparse", SLIDING] * 2}, [0, None, 2, None]),
        (GLM | {"index_topk_pattern": "FSS"}, [0, 0, 0, 3, 4, 5, 6]),
        (USUAL | {"model_type": "hy_v4", "index_topk_freq": 2}, [0, 1, 1, 1, 1, 5]),
        (SAVED_V4, [None, 1, None, 3, None, 5, None]),
        (SAVED_V4 | {"num_nextn_predict_layers": 2}, [None, 1, None, 3, None, 5, None, None]),
        (V4 | {"use_index_cache": True, "index_topk_freq": 1}, [None, None, 2, None, 4]),
        (V41 | {"compress_ratios": [0, 2, 2, 1, 1, 1]}, [None, 1, 1, 3, 3, 5, None]),
        (DOTS, [0, None, 2, None, 4, None, None]),
    ],
)
def test_other_spellings_and_mtp_layers(config, sources):
    model = describe(config)
    assert [model.source(layer) for layer in range(len(sources))] == sources
    assert model.sources == [model.source(layer) for layer in range(model.layers)]


@pytest.mark.parametrize("key", ["num_layers", "num_hidden_layers"])
def test_each_of_longcats_layers_has_two_attentions(key):
    config = USUAL | {"model_type": "longcat_flash", "cli_factor": 2, key: 2}
    assert describe(config).sources == [0, 0, 2, 2]


def test_a_schedule_is_the_same_with_or_without_a_description():
    hy4 = USUAL | {"model_type": "hy_v4"}
    assert LayerReuse.from_config(hy4) == describe(hy4).reuse == LayerReuse(4, layers=6)
    with pytest.raises(DSAError, match="index_topk_freq"):
        LayerReuse.from_config(V4 | {"index_topk_freq": 2})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN | {"layer_types": [LINEAR, "qwen_sparse"] * 3}, r"layer_types\[1\] .* 'qwen_sparse'"),
        (DOTS | {"layer_types": ["full_atention"] * 6}, r"layer_types\[0\] must be one of"),
        (GLM | {"layer_types": [INDEXED, [SLIDING]] * 3}, r"layer_types\[1\]"),
        (SAVED_V4 | {"layer_types": [INDEXED] * 6}, f"must be one of '{SPARSE}'"),
        (V4 | {"use_index_cache": True, "index_topk_freq": 2}, "index_topk_freq .* asks for reuse"),
        (V4 | {"use_index_cache": True, "index_topk_pattern": "FS"}, "index_topk_pattern asks"),
        (MINIMAX | {"use_index_cache": True, "index_topk_freq": 4}, "index_topk_freq .* asks"),
        (QWEN | {"index_topk_freq": 2}, "index_topk_freq .* asks for reuse"),
        (FLASH | {"index_topk_pattern": "FSFFFF"}, "index_topk_pattern: layer 1 is the first"),
        (V4 | {"compress_ratios": [0, 4]}, "compress_ratios has 2 entries, but the model has 6"),
        (V41 | {"compress_ratios": [0, 2, 2]}, "compress_ratios has 3 entries"),
        (GLM | {"indexer_types": ["full", "shared"]}, "indexer_types has 2 entries"),
        (QWEN | {"layer_types": [LINEAR]}, "layer_types has 1 entries"),
        (MINIMAX | {"num_hidden_layers": 7}, "sparse_attention_freq has 6 entries"),
        (V4 | {"compress_ratios": ["4"] * 6}, "compress_ratios must be an integer .* got '4'"),
        (V4 | {"compress_ratios": [0, 8] * 3}, r"compress_ratios\[1\] must be one of 0, 1, 4, 128"),
        (V4 | {"layer_types": [SPARSE] * 6}, "layer_types and compress_ratios disagree .* layer 0"),
        (FLASH | {"linear_attn_config": {"kda_layers": [0, 4]}}, "kda_layers disagree .* layer 3"),
        (DOTS | {"use_dsa": None}, "use_dsa must be true or false, got None"),
        (DOTS | {"use_dsa": False, "layer_types": [INDEXED] * 6}, "use_dsa is false, but"),
        (V4 | {"num_hidden_layers": None}, "positive integer num_hidden_layers, got None"),
        (QWEN | {"layer_types": [LINEAR], "num_hidden_layers": None}, "num_hidden_layers"),
        (MINIMAX | {"num_hidden_layers": None}, "num_hidden_layers"),
        (GLM | {"quantization_config": {"scale_fmt": "UE8M0"}}, "scale_fmt must be .* 'UE8M0'"),
        (GLM | {"index_topk": 10**12}, "index_topk must be at most"),
    ],
)
def test_an_entry_that_has_no_one_meaning_is_refused_by_name(config, message):
    with pytest.raises(DSAError, match=message):
        describe(config)


def random_config(kind, chance):
    """A valid text config, in one of the forms in which checkpoints have it."""
    layers = chance.randint(5, 9)

    def each_layer(*choices, extra=0):
        return chance.choices(choices, k=layers + extra)

    def size():
        return chance.choice([4, 8, 16])

    config = {"num_hidden_layers": layers}
    if kind.startswith("qwen"):
        config |= dict(zip(QWEN_SIZES, (size(), 256, 16 * size(), size()), strict=True))
        config["indexer_kv_heads"] = 1
        types = each_layer(LINEAR, "mamba", FULL, INDEXED, "qwen_sparse_attention")
        return config | chance.choice([{"layer_types": types}, {"full_attention_interval": 3}, {}])
    config |= {"index_n_heads": size(), "index_head_dim": 128, "index_topk": 16 * size()}
    if kind == "minimax_m3_vl":
        config = {key: value for key, value in config.items() if key != "index_topk"}
        config["index_block_size"] = size()
        sparse = {"sparse_attention_freq": each_layer(0, 1), "sparse_topk_blocks": size()}
        types = each_layer(FULL, INDEXED, "minimax_m3_sparse")
        saved = {"layer_types": types, "index_topk_blocks": size()}
        return config | chance.choice([{"sparse_attention_config": sparse}, saved])
    if kind == "deepseek_v4":
        ratios = {"compress_ratios": each_layer(0, 4, 128, extra=chance.randrange(2))}
        types = {"layer_types": each_layer(SLIDING, SPARSE), "compress_rate_csa": size()}
        return config | chance.choice([ratios, types])
    if kind == "dots3_note":
        config["layer_types"] = each_layer(FULL, SLIDING)
        return config | chance.choice([{}, {"use_dsa": True}, {"use_dsa": False}])
    if kind == "glm5_next":
        config |= {"index_kpool": size(), "index_kpool_always_select_tail": chance.random() < 0.5}
        config["layer_types"] = [FULL, *each_layer(LINEAR, FULL, INDEXED, extra=-1)]
    elif chance.random() < 0.5:
        config["layer_types"] = each_layer(INDEXED, "deepseek_sparse_attention")
    if kind in ("deepseek_v32", "axk2"):  # transformers has no reuse for these, unlike the engines
        return config
    schedules = [
        {"indexer_types": ["full", *each_layer("full", "shared", extra=-1)]},
        {"index_topk_pattern": "F" + "".join(each_layer("F", "S", extra=-1))},
        {"index_topk_freq": chance.randint(1, 4), "index_skip_topk_offset": chance.randint(1, 3)},
        {},
    ]
    return config | chance.choice(schedules)


def spoil(config, chance):
    """Damage one entry as people do, and return its key."""
    key = chance.choice(list(config))
    if isinstance(config[key], dict):
        return spoil(config[key], chance)
    value, way = config.pop(key), chance.randrange(6)
    is_list = isinstance(value, list | str)
    if way == 0:
        config[key[:-1]] = value
    elif way == 1:
        config[key] = None
    elif way == 2:
        config[key] = value[: chance.randrange(len(value))] if is_list else float(value)
    elif way == 3 and isinstance(value, list):
        place = chance.randrange(len(value))
        wrong = chance.choice([str(value[place]) + "s", str(value[place]).upper(), None, 2])
        config[key] = [*value[:place], wrong, *value[place + 1 :]]
    elif way == 4:
        config[key] = value + value[:1] if is_list else chance.choice([0, -1, True])
    else:
        config[key] = json.dumps(value)
    return key


def as_transformers_reads(theirs):
    """The sizes and each layer's source, from the attributes that transformers' modules use."""
    kinds = getattr(theirs, "indexer_types", None) or ["full"] * theirs.num_hidden_layers
    sources, latest = [], None
    for layer in range(theirs.num_hidden_layers):
        indexed = theirs.layer_types[layer] in (INDEXED, SPARSE)
        latest = layer if indexed and kinds[layer] == "full" else latest
        sources.append(latest if indexed else None)
    if theirs.model_type.startswith("qwen"):
        heads, size, budget, group = (getattr(theirs, name) for name in QWEN_SIZES)
        return heads, size, budget // group, group, sources
    if theirs.model_type.startswith("minimax"):
        k, group = theirs.index_topk_blocks, theirs.index_block_size
    elif theirs.model_type == "deepseek_v4":
        k, group = theirs.index_topk, theirs.compress_rates[SPARSE]
    else:
        k, group = theirs.index_topk // theirs.index_group_size, theirs.index_group_size
    return theirs.index_n_heads, theirs.index_head_dim, k, group, sources


def as_we_read(config):
    model = describe(config)
    return model.heads, model.head_size, model.k, model.tokens_per_key, model.sources


@pytest.mark.parametrize(
    "kind",
    [
        *("deepseek_v32", "axk2", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "mistral_large4"),
        *("dots3_note", "deepseek_v4", "glm5_next", "minimax_m3_vl"),
        *("qwen4", "qwen4_moe", "qwen4_exp"),
    ],
)
def test_a_reader_agrees_with_transformers_or_names_the_key(kind):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    config_class = type(transformers.AutoConfig.for_model(kind).get_text_config())
    chance, compared, refused = random.Random(kind), 0, 0
    for _ in range(30):
        config = random_config(kind, chance)
        theirs = config_class(**copy.deepcopy(config))
        expected, named = as_transformers_reads(theirs), {"model_type": theirs.model_type}
        assert as_we_read(config | named) == expected, config
        assert as_we_read(json.loads(theirs.to_json_string())) == expected, config
        for _ in range(4):
            key = spoil(spoiled := copy.deepcopy(config), chance)
            try:
                ours = as_we_read(spoiled | named)
            except DSAError as error:
                ours, refused = str(error), refused + 1
            if isinstance(ours, str):
                # An entry that is gone may be asked for under its other name.
                assert key in ours or ours.endswith("got None"), spoiled
                continue
            try:
                expected = as_transformers_reads(config_class(**copy.deepcopy(spoiled)))
            except Exception:
                # We may read an absent entry, or a list of another length, as an engine does.
                assert spoiled.get(key) is None or differs_in_length(spoiled, config), spoiled
                continue
            assert ours == expected, spoiled
            compared += 1
    assert refused > 30
    assert compared or kind in ("deepseek_v32", "axk2", "minimax_m3_vl")  # they need every entry


def differs_in_length(spoiled, config):
    """Whether a list or a pattern has changed its length."""
    if isinstance(config, dict):
        return any(differs_in_length(spoiled.get(key), value) for key, value in config.items())
    if isinstance(config, list | str) and isinstance(spoiled, type(config)):
        return len(spoiled) != len(config)
    return False
