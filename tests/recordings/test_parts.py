"""A recording as bytes, in a pickle, in slices and joined again, all without being unpacked."""

import io
import itertools
import pickle

import numpy as np
import psutil
import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.recordings import packed_layer
from dsa_runtime.recordings.packed_layer import PackedLayer
from tests.recordings.rows import any_indices, causal

INDICES = torch.stack([causal(seed, 60, 8) for seed in (0, 0, 1)], 1)
WHOLE = Recording(INDICES, token_ids=torch.arange(100, 160), model={"heads": 4}).packed()


def changed(part, **attributes):
    vars(part).update(attributes)
    return part


def test_any_slices_join_to_the_original_and_nothing_is_unpacked(monkeypatch):
    monkeypatch.setattr(packed_layer, "_OFFSET_EVERY", 4)
    for seed in range(80):
        indices, random = any_indices(seed), np.random.default_rng(seed)
        tokens, ids = len(indices), torch.from_numpy(random.integers(-1, 99, len(indices)))
        dense = Recording(indices, token_ids=ids, model={"seed": seed})
        whole = dense.packed()
        cuts = [0, *sorted(random.integers(tokens + 1, size=random.integers(5))), tokens]
        spans = [(a and random.integers(a + 1), b) for a, b in itertools.pairwise(cuts)]
        with monkeypatch.context() as patch:
            patch.delattr(PackedLayer, "unpack")
            parts = [Recording.from_bytes(whole[a:b].to_bytes()) for a, b in spans]
            assert Recording.join(parts).to_bytes() == whole.to_bytes()
        # Parts that were packed apart may repeat other layers than the whole does.
        joined = Recording.join(dense[a:b] for a, b in spans)
        assert torch.equal(joined.indices, indices)
        for part, (a, b) in zip(parts, spans, strict=True):
            assert (part.start, part.stop, part.model) == (a, b, {"seed": seed})
            assert torch.equal(part.token_ids, ids[a:b])
            assert torch.equal(part.indices, indices[a:b])


@pytest.mark.parametrize("rows", [slice(-5, None), slice(None, -1), slice(9, 999), slice(9, 3)])
def test_a_slice_counts_the_parts_own_rows_as_a_list_does(rows):
    part = WHOLE[10:][rows]
    assert part.start == range(10, 60)[rows].start
    assert torch.equal(part.indices, INDICES[10:][rows])


def test_a_slice_holds_only_its_own_rows():
    for layer in WHOLE[50:52].contents.stored.values():
        assert layer.high.untyped_storage().nbytes() == layer.high.nbytes < 10


def test_in_an_overlap_the_earlier_rows_stay():
    later = Recording(INDICES.flip(1)[20:], token_ids=WHOLE.token_ids[20:], start=20)
    joined = Recording.join([WHOLE[5:40], later, WHOLE[10:30]])
    assert (joined.start, joined.model) == (5, {"heads": 4})
    assert torch.equal(joined.indices, torch.cat([INDICES[5:40], INDICES.flip(1)[40:]]))
    joined = Recording.join([changed(WHOLE[:30], token_ids=None), WHOLE[28:]])
    assert joined.token_ids.tolist() == [-1] * 28 + list(range(128, 160))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (WHOLE[31:], "gap: part 1 starts at token 31, but the parts before it stop at 30"),
        (WHOLE[:20], "part 1 starts at token 0, before part 0"),
        (changed(WHOLE[29:], token_ids=torch.arange(31)), "token 29 is 0, but an earlier .* 129"),
        (changed(WHOLE[30:], model={"heads": 32}), "another model .* heads is 32 against 4"),
        (Recording(INDICES[30:, :2], start=30), "2 layers and k=8, but part 0 has 3 layers"),
        (Recording(INDICES[30:, :, :4], start=30), "3 layers and k=4, but part 0 has"),
        (None, r"one or more Recordings, got \['Recording', 'NoneType'\]"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(second, message):
    with pytest.raises(DSAError, match=message):
        Recording.join([WHOLE[10:30], second])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WHOLE[3], "sliced by consecutive tokens"),
        (lambda: WHOLE[::2], "sliced by consecutive tokens"),
        (lambda: WHOLE[:2.5], "bounds must be integers"),
        (lambda: Recording.join([]), "one or more Recordings"),
        (lambda: Recording.join(WHOLE), "one or more Recordings"),
        (lambda: Recording.from_bytes("AAAA"), "got str; decode base64 text first"),
        (lambda: Recording.from_bytes(WHOLE.to_bytes()[:-1]), "cut off"),
        (lambda: Recording.from_bytes(b""), "cut off"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(DSAError, match=message):
        call()


def test_a_later_part_checks_tokens_at_their_positions():
    WHOLE[20:].check_tokens(WHOLE.token_ids)
    WHOLE[20:].check_tokens(WHOLE.token_ids[30:], 30)
    with pytest.raises(RecordingError, match="token 20 was 120 and is now 140"):
        WHOLE[20:].check_tokens(WHOLE.token_ids[20:])


def test_the_bytes_are_the_files_and_only_a_later_part_needs_version_3(tmp_path):
    for part, version in [(WHOLE[:9], b'"version":"2"'), (WHOLE[9:], b'"version":"3"')]:
        part.save(tmp_path / "r")
        assert (tmp_path / "r").read_bytes() == part.to_bytes()
        assert version in part.to_bytes()
        assert Recording.load(tmp_path / "r").start == part.start


@pytest.mark.parametrize("part", [WHOLE[9:], Recording(INDICES)])
def test_pickle_and_torch_save_hold_those_bytes_and_torch_load_takes_them(part):
    torch.save({"sample": [changed(part, reward=0.5)]}, saved := io.BytesIO())
    assert part.to_bytes() in saved.getvalue()
    assert part.to_bytes() in pickle.dumps(part)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)["sample"][0]
    torch.save(part, older := io.BytesIO(), _use_new_zipfile_serialization=False)
    older = torch.load(io.BytesIO(older.getvalue()), weights_only=True)
    for each in [
        loaded,
        older,
        *(pickle.loads(pickle.dumps(part, protocol)) for protocol in (2, 5)),
    ]:
        assert (each.to_bytes(), each.reward) == (part.to_bytes(), 0.5)


def test_recordings_from_a_data_loaders_worker_hold_no_descriptors():
    layers = torch.stack([causal(seed, 60, 8) for seed in range(30)], 1)
    samples = [Recording(layers).packed()]
    before = psutil.Process().num_fds()
    received = list(torch.utils.data.DataLoader(samples, batch_size=None, num_workers=1))
    assert psutil.Process().num_fds() < before + 10
    assert torch.equal(received[0].indices, layers)


def test_numpy_keeps_recordings_as_objects():
    assert np.array([WHOLE, WHOLE[:3]], dtype=object).shape == (2,)
