"""Which layers select, as read from a model's config."""

import numpy as np
import pytest

from dsa_runtime import DSAError, LayerReuse


def letters(reuse, layers):
    return "".join("S" if reuse.reuses(layer) else "F" for layer in range(layers))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"num_hidden_layers": 4, "index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFS"),
        ({"num_hidden_layers": 3, "index_topk_freq": 4}, "FFS"),
        ({"num_hidden_layers": 3, "index_topk_pattern": "FSS"}, "FSS"),
        ({"num_hidden_layers": 2, "index_topk_pattern": "FSSS"}, "FS"),
        ({"indexer_types": ["full", "shared"]}, "FS"),
        ({"num_hidden_layers": 5, "cli_factor": 3}, "FSSFS"),
        ({"num_layers": 2, "cli_factor": 2}, "FSFS"),
        ({"num_hidden_layers": 3, "cli_factor": 2, "index_topk_pattern": "FFS"}, "FSF"),
        ({"num_hidden_layers": 3, "cli_factor": 1, "index_topk_pattern": "FFS"}, "FFS"),
        ({"cli_factor": 2, "indexer_types": ["full", "full", "shared"]}, "FFS"),
        ({"text_config": {"num_hidden_layers": 3, "index_topk_freq": 4}}, "FFS"),
    ],
)
def test_prediction_layers_select_after_every_kind_of_schedule(config, expected):
    reuse, last = LayerReuse.from_config(config), len(expected) - 1
    assert letters(reuse, len(expected) + 3) == expected + "FFF"
    assert reuse.source(last + 1) == last + 1
    assert not reuse.is_reused(last)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cli_factor", 0),
        ("cli_factor", "2"),
        ("num_hidden_layers", 2.5),
        ("indexer_types", ["full", "sliding"]),
        ("index_source_layer_ids", [0, 4]),
        ("index_sharing", "full,shared"),
    ],
)
def test_a_schedule_that_cannot_be_read_is_refused_by_name(key, value):
    with pytest.raises(DSAError, match=key):
        LayerReuse.from_config({key: value})


def test_numpy_integers_are_integers():
    reuse = LayerReuse(np.int64(4), np.uint8(3))
    assert repr(reuse) == repr(LayerReuse(4, 3))
    assert (reuse.source(np.uint8(255)), reuse.is_reused(np.uint8(255))) == (254, True)
    assert LayerReuse.from_config({"index_topk_freq": np.int32(4)}) == LayerReuse(4)
    with pytest.raises(DSAError, match="frequency must be an int"):
        LayerReuse(np.True_)
