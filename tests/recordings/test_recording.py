import contextlib
import os

import pytest
import safetensors.torch
import torch

from dsa_runtime import (
    DSAError,
    LayerReuse,
    PagedKeyCache,
    Recorder,
    Recording,
    RecordingError,
    Replay,
)
from tests.indexer.cases import filled_cache, make_indexer, normal, queries_and_weights

INDICES = torch.arange(24, dtype=torch.int32).view(4, 2, 3)


def test_a_rollout_replays_in_one_pass_over_another_cache(device, tmp_path):
    indexer = make_indexer(device, k=16, reuse=LayerReuse(pattern="FSF"))
    cache, keys, seen = PagedKeyCache(4, device), normal(0, 90, 128, device=device), []
    cache.append("another", keys[:1])
    with indexer.recording(Recorder(100, 3, 16, device)) as recorder:
        for step in keys.split([87, 1, 2]):
            windows = cache.append("rollout", step)
            inputs = [queries_and_weights(2 * n, len(step), 16, device) for n in range(3)]
            slots = [
                indexer.select(*inputs[n], cache, windows, layer=n, slots=True) for n in range(3)
            ]
            seen.append(torch.stack(slots, 1).cpu())
    recorder.take().save(tmp_path / "rollout.safetensors")
    recording = Recording.load(tmp_path / "rollout.safetensors", tokens=90, layers=3, k=16)
    positions = torch.cat(seen).sub(64).clamp(min=-1)  # the rollout's pages start at 1
    assert torch.equal(recording.indices, positions)
    assert torch.equal(positions[:, 0], positions[:, 1])
    assert not torch.equal(positions[:, 0], positions[:, 2])
    assert recorder.take().indices.shape == (0, 3, 16)

    windows = PagedKeyCache(2, device).append("training", keys)
    with indexer.replaying(Replay(recording, device)) as replay:
        for layer in (0, 1, 2, 0):
            replay.seek(0)
            again = indexer.select(None, None, None, windows, layer=layer, slots=True)
            assert torch.equal(again.cpu(), positions[:, layer])


def test_a_recorder_reports_overflow_and_unfinished_steps(device):
    recorder, rows = Recorder(5, 2, 3, device), INDICES[:, 0].to(device)
    recorder.record(0, rows)
    with pytest.raises(RecordingError, match="layer 0 has recorded 4 tokens but layer 1 has 0"):
        recorder.take()

    def overflow():  # a GPU notices only when asked
        recorder.record(0, rows)
        recorder.take()

    with pytest.raises(RecordingError, match="room for 5 tokens, not 8"):
        overflow()


def test_the_whole_tokens_outlive_an_overflow_or_an_unfinished_step(device):
    recorder, indices = Recorder(3, 2, 3, device), INDICES.to(device)
    recorder.record(0, indices[:3, 0])
    recorder.record(1, indices[:2, 1])
    assert torch.equal(recorder.take(partial=True).indices, INDICES[:2])
    for layer in range(2):
        recorder.record(layer, indices[:3, layer])
        with contextlib.suppress(RecordingError):  # the CPU refuses at once
            recorder.record(layer, indices[3:, layer])
    assert torch.equal(recorder.take(partial=True).indices, INDICES[:3])


def test_a_recorder_of_other_sizes_is_named():
    with pytest.raises(RecordingError, match="the recorder has k=4, but this run has k=3"):
        Recorder(5, 2, 4).record(0, INDICES[:, 0])
    with pytest.raises(RecordingError, match="the recorder has 2 layers, so no layer 2"):
        Recorder(5, 2, 3).record(2, INDICES[:, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"layer": 2}, "has 2 layers, so no layer 2"),
        ({"k": 4}, "has k=3, but this run has k=4"),
        ({"rows": 5, "windows": None}, "has 4 tokens, but layer 0 asks for 5"),
        ({}, "token 3 of layer 0 has 3 positions up to 20, but its window has 20 tokens"),
    ],
)
def test_a_replay_that_does_not_match_the_run_is_refused(device, call, message):
    indexer, windows = make_indexer(device, k=3), filled_cache([20], device).windows({0: 4})
    with indexer.replaying(Replay(Recording(INDICES), device)):
        with pytest.raises(RecordingError, match=message):
            indexer.select(None, None, None, **{"windows": windows, "layer": 0, **call})
        with pytest.raises(DSAError, match="windows must be a Windows"):
            indexer.select(None, None, None, None, rows=2, layer=0, slots=True)
        first = indexer.select(None, None, None, None, rows=4, layer=0)  # nothing was used up
    assert torch.equal(first.cpu(), INDICES[:, 0])


def test_a_file_cut_anywhere_or_changed_is_refused(tmp_path):
    path = tmp_path / "r"
    Recording(INDICES).save(path)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(RecordingError, match="cut off"):
            Recording.load(path)
    for contents, message in [
        (whole[:-1] + b"\x01", "checksum"),
        (whole.replace(b'"version":"2"', b'"version":"4"'), "format version 4"),
        (whole.replace(b"I32", b"F32"), "must hold int32"),
        (safetensors.torch.save({"indices": INDICES}), "not a recording"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(RecordingError, match=message):
            Recording.load(path)
    path.write_bytes(whole)
    with pytest.raises(RecordingError, match="has layers=2, not 61"):
        Recording.load(path, layers=61)
    with pytest.raises(RecordingError, match="cannot read"):
        Recording.load(tmp_path / "absent")
    with pytest.raises(RecordingError, match="Is a directory"):
        Recording.load(tmp_path)


def test_saving_replaces_only_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RecordingError, match="not a regular file"):
        Recording(INDICES).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    Recording(INDICES).save(tmp_path / "r")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(RecordingError, match="No space left"):
        Recording(INDICES + 1).save(tmp_path / "r")
    assert torch.equal(Recording.load(tmp_path / "r").indices, INDICES)
    assert os.listdir(tmp_path) == ["r"]


def test_saving_again_keeps_a_link_and_the_mode(tmp_path):
    Recording(INDICES).save(tmp_path / "r")
    (tmp_path / "r").chmod(0o640)
    (tmp_path / "link").symlink_to("r")
    Recording(INDICES[:0]).save(tmp_path / "link")
    assert Recording.load(tmp_path / "r").indices.shape == (0, 2, 3)
    assert (tmp_path / "r").stat().st_mode & 0o777 == 0o640
