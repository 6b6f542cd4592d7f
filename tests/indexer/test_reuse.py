import copy

import pytest
import torch

from dsa_runtime import DSAError, LayerReuse, Recorder, Windows
from tests.indexer.cases import filled_cache, make_indexer, queries_and_weights


def selecting(reuse, layers):
    return [layer for layer in range(layers) if not reuse.reuses(layer)]


def test_the_layers_that_select():
    glm = LayerReuse.from_config({"index_topk_freq": 4, "index_skip_topk_offset": 3})
    assert selecting(glm, 78) == [0, 1, *range(2, 75, 4)]
    assert selecting(LayerReuse(frequency=3), 9) == [0, 1, 4, 7]
    assert selecting(LayerReuse.from_config({"index_topk_pattern": "FSSFS"}), 5) == [0, 3]
    assert LayerReuse.from_config({"indexer_types": ["full", "shared"]}).pattern == "FS"
    assert selecting(LayerReuse.from_config({}), 4) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pattern": "SFF"}, "layer 0 has no earlier selection"),
        ({"frequency": 2, "offset": 0}, "layer 0 has no earlier selection"),
        ({"pattern": "FXS"}, "string of F and S"),
        ({"pattern": ""}, "at least one layer"),
        ({"pattern": "FS", "frequency": 2}, "with frequency=2"),
        ({"frequency": 0}, "frequency must be an int of at least 1"),
    ],
)
def test_an_impossible_schedule_is_refused(settings, message):
    with pytest.raises(DSAError, match=message):
        LayerReuse(**settings)


def test_a_reusing_layer_only_maps_the_last_selection(device, monkeypatch):
    indexer = make_indexer(device, reuse=LayerReuse(pattern="FSSF"))
    cache = filled_cache([300, 200], device)
    windows = cache.windows({0: 2, 1: 1})
    batch = *queries_and_weights(0, 3, 16, device), cache, windows
    positions, slots = (make_indexer(device).select(*batch, slots=s) for s in (False, True))
    assert torch.equal(indexer.select(*batch, layer=0, slots=True), slots)
    with monkeypatch.context() as patch:
        patch.setattr(indexer.runtime, "run", None)
        reused = indexer.select(None, None, None, None, rows=3, layer=1)
        assert torch.equal(reused, positions)
        reused.zero_()
        moved = windows._replace(page_table=windows.page_table + 1)
        assert torch.equal(indexer.select(None, None, None, moved, layer=2, slots=True), slots + 64)
    fresh = *queries_and_weights(5, 3, 16, device), cache, windows
    assert torch.equal(indexer.select(*fresh, layer=3), make_indexer(device).select(*fresh))


def test_a_layer_never_reuses_the_wrong_selection():
    indexer, cache = (
        make_indexer("cpu", reuse=LayerReuse(pattern="FSFS")),
        filled_cache([99], "cpu"),
    )
    batch = *queries_and_weights(0, 3, 16, "cpu"), cache, cache.windows({0: 3})
    with pytest.raises(DSAError, match="pass layer"):
        indexer.select(*batch)
    indexer.select(*batch, layer=0)
    with pytest.raises(DSAError, match="layer 3 reuses the selection of layer 2"):
        indexer.select(*batch, layer=3)
    with pytest.raises(DSAError, match=r"asks for shape \[2, 64\]"):
        indexer.select(None, None, None, None, rows=2, layer=1)
    with pytest.raises(DSAError, match="the pattern has 4 layers"):
        indexer.select(*batch, layer=4)
    with pytest.raises(DSAError, match="queries must be a tensor"):
        indexer.select(None, *batch[1:], layer=0)
    with pytest.raises(DSAError, match="not the last that was made"):
        indexer.select(*batch, layer=1)


@pytest.mark.parametrize("slots", [False, True])
def test_a_pipeline_stage_is_handed_the_selection_of_the_stage_before(device, slots):
    first, second = (make_indexer(device, reuse=LayerReuse(pattern="FSSSF")) for _ in range(2))
    cache = filled_cache([300, 200], device)
    windows = cache.windows({0: 2, 1: 1})
    batch = *queries_and_weights(0, 3, 16, device), cache, windows
    expected = first.select(*batch, layer=0, slots=slots)
    sent = first.kept.clone()
    with pytest.raises(DSAError, match="pass reused="):
        second.select(*batch, layer=2)
    assert torch.equal(second.select(*batch, layer=2, slots=slots, reused=sent), expected)
    sent.zero_()  # the buffer receives the next micro-batch
    assert torch.equal(second.select(None, None, None, windows, layer=3, slots=slots), expected)
    second.select(*batch, layer=4)
    assert second.kept is None


def test_a_selection_that_is_handed_in_must_fit():
    indexer, cache = make_indexer("cpu", reuse=LayerReuse(pattern="FS")), filled_cache([99], "cpu")
    batch = *queries_and_weights(0, 3, 16, "cpu"), cache, cache.windows({0: 3})
    good = indexer.select(*batch, layer=0)
    for layer, reused, message in [
        (0, good, "layer 0 makes its own selection"),
        (1, good[:2], r"reused must have shape \[3, 64\]"),
        (1, good.long(), "reused must be int32"),
        (1, good + 64, "reused holds .* whose window has 97 positions"),
    ]:
        with pytest.raises(DSAError, match=message):
            indexer.select(*batch, layer=layer, reused=reused)


def micro_batches(device, lengths):
    """A batch of two rows for each length, all in one cache."""
    cache = filled_cache(lengths, device)
    return [
        (*queries_and_weights(seed, 2, 16, device), cache, cache.windows({seed: 2}))
        for seed in range(len(lengths))
    ]


@pytest.mark.parametrize("lengths", [[100, 900], [900, 100], [500, 500]])
@pytest.mark.parametrize("order", ["A0 B0 A1", "A0 A1 B0 A2", "A0 B0 B1 B2 A1", "A0 A1 B0 B1 A2"])
@pytest.mark.parametrize("with_windows", [True, False])
def test_interleaved_batches_never_get_each_others_selection(device, lengths, order, with_windows):
    indexer = make_indexer(device, reuse=LayerReuse(pattern="FSS"))
    batches = dict(zip("AB", micro_batches(device, lengths), strict=True))
    own = {name: make_indexer(device).select(*batch) for name, batch in batches.items()}

    def run():
        for name, layer in order.split():
            given = batches[name] if with_windows or layer == "0" else [None] * 4
            assert torch.equal(indexer.select(*given, rows=2, layer=int(layer)), own[name])

    with pytest.raises(DSAError, match="its own Indexer"):
        run()
    order = "A0 A1 A2"  # the refusal leaves the indexer usable
    with_windows = True
    run()


@pytest.mark.parametrize("order", ["A0 A0 A1 A2", "A0 B0 B1 B2", "A0 A1 B0 B1 A0 A1"])
@pytest.mark.parametrize("lengths", [[100, 900], [500, 500]])
def test_a_step_that_was_abandoned_or_ends_a_pipeline_stage_does_no_harm(device, order, lengths):
    indexer = make_indexer(device, reuse=LayerReuse(pattern="FSS"))
    batches = dict(zip("AB", micro_batches(device, lengths), strict=True))
    for name, layer in order.split():
        *rest, windows = batches[name]
        rebuilt = Windows(*(None if each is None else each.clone() for each in windows[:3]))
        found = indexer.select(*rest, rebuilt, layer=int(layer))
        assert torch.equal(found, make_indexer(device).select(*batches[name]))


def test_the_cpu_notices_another_batch_in_the_same_tensors():
    indexer = make_indexer("cpu", reuse=LayerReuse(pattern="FS"))
    (batch,) = micro_batches("cpu", [900])
    indexer.select(*batch, layer=0)
    batch[3].lengths.sub_(800)
    with pytest.raises(DSAError, match="other lengths"):
        indexer.select(*batch, layer=1)


@pytest.mark.parametrize("same_tensors", [False, True])
def test_batches_with_equal_windows_are_told_apart_by_their_selections(device, same_tensors):
    indexer = make_indexer(device, reuse=LayerReuse(pattern="FS"))
    (first,), (second,) = (micro_batches(device, [500]) for _ in range(2))
    indexer.select(*first, layer=0)
    indexer.select(
        *queries_and_weights(9, 2, 16, device), *(first if same_tensors else second)[2:], layer=0
    )
    with pytest.raises(DSAError, match="its own Indexer"):
        indexer.select(*first, layer=1)


def test_a_layer_that_is_recomputed_after_another_batch_is_refused(device):
    indexer, batches = (
        make_indexer(device, reuse=LayerReuse(pattern="FS")),
        micro_batches(device, [500, 500]),
    )
    for batch in batches:
        indexer.select(*batch, layer=0)
        indexer.select(*batch, layer=1)
    with pytest.raises(DSAError, match="windows of an earlier batch"):
        indexer.select(*batches[0], layer=1)


def test_a_copy_of_an_indexer_selects_alike_and_records_nothing(device):
    indexer, (batch,) = make_indexer(device), micro_batches(device, [500])
    expected, recorder = indexer.select(*batch), Recorder(4, 1, 64, device)
    with indexer.recording(recorder):
        assert torch.equal(copy.deepcopy(indexer).select(*batch, layer=0), expected)
        indexer.select(*batch, layer=0)
    assert recorder.take().shape == (2, 1, 64)
