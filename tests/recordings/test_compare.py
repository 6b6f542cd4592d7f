"""`Recording.compare` finds the first difference, and the overlap that Python's sets give."""

import numpy as np
import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.recordings import packed_layer
from dsa_runtime.training.__main__ import main
from tests.recordings.rows import any_indices, any_row, causal

INDICES = torch.stack([causal(seed, 40, 8) for seed in (0, 0, 1)], 1)


def overlap(ours, theirs):
    sets = [
        [{each for each in row if each >= 0} for row in rows.tolist()] for rows in (ours, theirs)
    ]
    pairs = list(zip(*sets, strict=True))
    selected = sum(max(len(a), len(b)) for a, b in pairs)
    return sum(len(a & b) for a, b in pairs) / selected if selected else 1.0


def test_any_recordings_compare_as_their_tensors_do(device, monkeypatch):
    monkeypatch.setattr(packed_layer, "_CPU_BLOCK", 200)
    for seed in range(40):
        ours, random = any_indices(seed), np.random.default_rng(seed)
        theirs, (tokens, layers, k) = ours.clone(), ours.shape
        for _ in range(random.integers(4) if ours.numel() else 0):
            place = random.integers(tokens), random.integers(layers)
            theirs[place] = torch.from_numpy(any_row(random, k))
        differing, other = (ours != theirs).any(2).nonzero(), Recording(theirs).packed()
        for recording in (Recording(ours.to(device)), Recording(ours).packed()):
            difference = recording.compare(other)
            if not len(differing):
                assert difference is None
                continue
            assert [difference.token, difference.layer] == differing[0].tolist()
            expected = [overlap(ours[:, layer], theirs[:, layer]) for layer in range(layers)]
            assert difference.overlap.tolist() == pytest.approx(expected)


def test_another_order_or_length_differs_with_a_whole_overlap():
    reordered = INDICES.clone()
    reordered[20, 2] = reordered[20, 2].flip(0)
    for other, place in [(reordered, (20, 2)), (INDICES[:38], (38, 0)), (reordered[:30], (20, 2))]:
        for a, b in [(INDICES, other), (other, INDICES)]:
            difference = Recording(a).compare(Recording(b))
            assert (difference.token, difference.layer) == place
            assert difference.overlap.tolist() == [1, 1, 1]


def test_a_rollout_equals_a_trainer_that_also_has_the_last_token(tmp_path, capsys):
    rollout, trainer = Recording(INDICES[:-1]).packed(), Recording(INDICES)
    for a, b in [(rollout, trainer), (trainer.packed(), rollout), (rollout[9:], trainer[9:])]:
        assert a.compare(b) is None
        a.save(tmp_path / "a")
        b.save(tmp_path / "b")
        assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert "equal: 39 tokens" in capsys.readouterr().out
    other = INDICES.clone()
    other[38, 1] = other[37, 1]
    assert rollout.compare(Recording(other)).token == 38


def test_parts_are_compared_at_the_same_positions():
    other = INDICES.clone()
    other[30, 2] = other[29, 2]
    theirs = Recording(other).packed()
    for ours in (Recording(INDICES), Recording(INDICES).packed()):
        assert ours[20:].compare(theirs[20:]).token == 30
        difference = ours[5:25].compare(theirs[6:26])
        assert (difference.token, difference.overlap.tolist()) == (5, [1, 1, 1])


def test_what_cannot_be_compared_is_named():
    with pytest.raises(RecordingError, match="of 3 layers and k=8 with one of 2 layers and k=4"):
        Recording(INDICES).compare(Recording(INDICES[:, :2, :4]))
    with pytest.raises(DSAError, match="other must be a Recording, got Tensor"):
        Recording(INDICES).compare(INDICES)


def test_the_command_prints_the_comparison(tmp_path, capsys):
    def run(other):
        return main(["compare", str(tmp_path / "a"), str(tmp_path / other)]), *capsys.readouterr()

    rows = torch.tensor([[[0, -1], [0, -1]], [[0, 1], [0, 1]], [[0, 2], [1, 2]]], dtype=torch.int32)
    Recording(rows, token_ids=torch.tensor([5, 6, 7])).save(tmp_path / "a")
    rows[1, 1, 1] = 2
    Recording(rows[:2], token_ids=torch.tensor([-1, 9])).save(tmp_path / "b")
    assert run("a") == (0, "the selections are equal: 3 tokens, 2 layers, k=2\n", "")
    status, printed, _ = run("b")
    assert status == 1
    assert printed.splitlines() == [
        "the recordings have 3 and 2 tokens",
        "the sequences differ from token 1 on: ids 6 and 9",
        "first difference: token 1, layer 1",
        "layer  overlap",
        "    0  1.000000",
        "    1  0.666666",
    ]
    status, printed, error = run("absent")
    assert (status, printed) == (2, "")
    assert error.startswith("cannot read the recording")
