"""A packed recording gives back every row exactly, is small, and stays packed until it is read."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

from dsa_runtime import DSAError, LayerReuse, Recorder, Recording, RecordingError, Replay
from dsa_runtime.recordings import packed_layer
from tests.models.ambient import STATES
from tests.recordings.rows import any_indices, causal

INDICES = torch.stack([causal(seed, 300, 32) for seed in (0, 0, 1)], 1)


def saved_bytes(indices, folder):
    Recording(indices).save(folder / "r")
    return (folder / "r").stat().st_size


@pytest.mark.parametrize("small_blocks", [False, True])
def test_any_rows_survive_packing(small_blocks, device, monkeypatch):
    if small_blocks:
        for name, size in {"_CPU_BLOCK": 100, "_GPU_BLOCK": 70, "_OFFSET_EVERY": 4}.items():
            monkeypatch.setattr(packed_layer, name, size)
    for seed in range(60):
        indices = any_indices(seed + 100 * small_blocks)
        packed = Recording(indices.to(device)).packed()
        for layer in range(indices.shape[1]):
            start, stop = np.sort(np.random.default_rng(layer).integers(len(indices) + 1, size=2))
            rows = packed.rows(layer, start, stop, device)
            assert rows.device.type == device
            assert torch.equal(rows.cpu(), indices[start:stop, layer])
        assert packed.indices.dtype == torch.int32
        assert torch.equal(packed.indices, indices)


def test_any_strides_are_packed():
    for indices in (INDICES.transpose(0, 2).contiguous().transpose(0, 2), INDICES[::2, :, ::3]):
        assert torch.equal(Recording(indices).packed().indices, indices)


@pytest.mark.parametrize("k", [16, 100, 2048])
@pytest.mark.parametrize("ratio", [1.01, 1.99, 2, 3, 64, 500])
def test_an_index_takes_at_most_three_bits_and_the_logarithm(k, ratio, tmp_path):
    random, length, tokens = np.random.default_rng(k), math.ceil(k * ratio), 2**15 // k
    scattered = [np.sort(random.choice(length, k, replace=False)) for _ in range(tokens)]
    even = np.linspace(0, length - 1, k).round()
    for rows in (scattered, [even] * tokens, [np.arange(length - k, length)] * tokens):
        indices = torch.from_numpy(np.array(rows, np.int32))[:, None]
        bits = 8 * saved_bytes(indices, tmp_path) / indices.numel()
        assert bits <= 3 + math.log2(length / k)


def test_repeated_layers_and_whole_windows_take_no_room(tmp_path):
    selecting = torch.stack([causal(seed, 300, 32) for seed in range(3)], 1)
    reuse = LayerReuse(frequency=4, offset=1)
    every = selecting[:, [reuse.source(layer) // 4 for layer in range(12)] + [0]]
    assert saved_bytes(every, tmp_path) <= saved_bytes(selecting, tmp_path) + 4 * 10 + 16
    for tokens_a_key in (1, 4):
        whole = causal(0, 1024, 1024, tokens_a_key)[:, None].expand(-1, 5, -1)
        assert saved_bytes(whole, tmp_path) < 600


def test_a_recording_stays_packed_until_its_indices_are_read(device, tmp_path):
    recorder = Recorder(300, 3, 32, device)
    for layer in range(3):
        recorder.record(layer, INDICES[:, layer].to(device))
    (taken := recorder.take()).save(tmp_path / "r")
    for recording in (taken, Recording.load(tmp_path / "r"), pickle.loads(pickle.dumps(taken))):
        replay = Replay(recording, device)
        for layer in (2, 1):
            parts = [replay.next(layer, rows, 32) for rows in (1, 0, 40, 259)]
            assert torch.equal(torch.cat(parts).cpu(), INDICES[:, layer])
        assert recording.compare(Recording(INDICES)) is None
        assert recording.shape == INDICES.shape
        assert recording.nbytes < INDICES.nbytes / 6
        assert recording.indices is recording.indices
        assert recording.nbytes == INDICES.nbytes


def test_once_read_the_tensor_is_the_recording(tmp_path):
    recording = Recording(INDICES).packed()
    earlier, before = Replay(recording), recording.packed()
    recording.indices[299, 1] = edit = torch.arange(5, 37, dtype=torch.int32)
    recording.rows(0).zero_()
    recording.save(tmp_path / "r")
    for edited in (recording, Recording.load(tmp_path / "r"), copy.deepcopy(recording)):
        assert torch.equal(edited.rows(1, 299)[0], edit)
        assert torch.equal(edited.rows(0), INDICES[:, 0])
    for replay in (earlier, Replay(recording)):
        assert torch.equal(replay.next(1, 300, 32)[-1], edit)
    assert torch.equal(before.indices, INDICES)
    assert Recording(INDICES).indices is INDICES


def test_a_packed_replay_refuses_an_impossible_row(device):
    indices = INDICES.clone()
    indices[100, :2] = indices[100, :2].flip(1)
    indices[200, :2, 1] = indices[200, :2, 0]
    replay = Replay(Recording(indices).packed(), device)
    with pytest.raises(RecordingError, match=r"token 200 of layer 1 holds position \d+ more than"):
        replay.next(1, 300, 32)
    assert torch.equal(replay.next(1, 200, 32).cpu(), indices[:200, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((3,), "layer must be from 0 to 2"), ((0, 301), "start must be"), ((0, 5, 4), "stop must be")],
)
def test_rows_outside_the_recording_are_refused(arguments, message):
    with pytest.raises(DSAError, match=message):
        Recording(INDICES).packed().rows(*arguments)


@pytest.mark.parametrize("state", STATES)
def test_ambient_state_changes_no_packed_row(state, device, tmp_path):
    indices, ids = INDICES.flip(2), torch.arange(300)
    given, other = INDICES.to(device), Recording(indices.flip(0))
    with STATES[state](device):
        Recording(given, token_ids=ids).save(tmp_path / "r")
        loaded = Recording.load(tmp_path / "r")
        rows, unpacked = Replay(loaded, device).next(2, 300, 32), loaded.indices
        difference = Recording(indices).packed().compare(other)
    assert torch.equal(rows.cpu(), INDICES[:, 2])
    assert torch.equal(unpacked.add_(0), INDICES)
    assert torch.equal(difference.overlap, Recording(indices).compare(other).overlap)


def test_a_compiled_function_may_unpack():
    recording = Recording(INDICES[-4:]).packed()
    compiled = torch.compile(lambda: recording.rows(2) + recording.indices[:, 0], backend="eager")
    assert torch.equal(compiled(), INDICES[-4:, 2] + INDICES[-4:, 0])
