"""What a recording may be made from, and which recordings a replay refuses."""

import os

import numpy as np
import pytest
import torch

from dsa_runtime import (
    DSAError,
    Grouping,
    Indexer,
    LayerReuse,
    PagedKeyCache,
    Recorder,
    Recording,
    RecordingError,
    Replay,
    RuntimeConfig,
    TopKRuntime,
)
from tests.models.ambient import STATES

POSSIBLE = [[7, 0, 5, 2], [1, 0, -1, -1], [-1, -1, -1, -1], [0, 1, 2, 3]]


def recording_of(rows):
    return Recording(torch.tensor(rows, dtype=torch.int32)[:, None])


@pytest.mark.parametrize("windows", [True, False])
@pytest.mark.parametrize(
    ("row", "length", "fault"),
    [
        ([2, 2, 5, 7], 8, "holds position 2 more than once"),
        ([7, 2, 5, 7], 8, "holds position 7 more than once"),
        ([1, 1, -1, -1], 2, "holds position 1 more than once"),
        ([0, -1, 1, 2], 3, "has a position after a -1"),
        ([0, 1, 2, -2], 3, "holds -2"),
    ],
)
def test_an_impossible_row_is_refused_and_an_unordered_one_is_not(
    row, length, fault, windows, device
):
    replay = Replay(recording_of([*POSSIBLE, row]), device)
    lengths = torch.tensor([8, 2, 0, 4, length], device=device)
    with pytest.raises(RecordingError, match=f"token 4 of layer 0 {fault}"):
        replay.next(0, 5, 4, lengths if windows else None)
    assert replay.next(0, 4, 4, lengths[:4] if windows else None).tolist() == POSSIBLE


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_replay_moves_on_when_compiled_and_is_not_traced():
    replay = Replay(recording_of(POSSIBLE))

    def step(offset):
        return replay.next(0, 1, 4) + offset

    with pytest.raises(DSAError, match=r"Replay\.next cannot run under torch\.jit\.trace"):
        torch.jit.trace(step, torch.tensor(0))
    compiled = torch.compile(step, backend="eager")
    assert [compiled(torch.tensor(0))[0].tolist() for _ in POSSIBLE] == POSSIBLE


def test_a_recording_knows_its_own_tokens():
    ids = torch.tensor([11, 12, -1, 14])
    recording = Recording(recording_of(POSSIBLE).indices, token_ids=ids)
    ids.zero_()
    recording.check_tokens(torch.tensor([11, 12, 99, 14, 15]))
    recording.check_tokens(np.array([14]), first=3)
    recording_of(POSSIBLE).check_tokens(ids)
    with pytest.raises(RecordingError, match="token 3 was 14 and is now 15"):
        recording.check_tokens(torch.tensor([12, 13, 15]), first=1)
    with pytest.raises(DSAError, match=r"token_ids must have shape \[4\]"):
        Recording(recording.indices, token_ids=ids[:3])


def test_numpy_and_bytes_stand_for_python_and_torch(tmp_path):
    rows, path = np.array(POSSIBLE, np.int32), os.fsencode(tmp_path / "r")
    recorder = Recorder(np.uint8(255), np.int64(1), np.int32(4))
    recorder.record(np.int64(0), rows)
    assert torch.equal(recorder.take().indices, Recording(rows[:, None]).indices)
    Recording(rows[::-1, None]).save(path)
    replay = Replay(Recording.load(path, tokens=np.int64(4), k=np.int8(4)))
    replay.seek(np.int64(2))
    assert replay.next(np.int64(0), np.int64(2), np.int64(4), np.array([2, 8])).tolist() == [
        POSSIBLE[1],
        POSSIBLE[0],
    ]
    with pytest.raises(DSAError, match="tokens must be an int"):
        Recording.load(path, tokens="4")
    with pytest.raises(DSAError, match="path must be a path"):
        recording_of(POSSIBLE).save(None)


@pytest.mark.parametrize("state", STATES)
def test_ambient_state_changes_no_recording(state, device, tmp_path):
    rows = torch.tensor(POSSIBLE, dtype=torch.int32, device=device)
    with STATES[state](device):
        recorder = Recorder(4, 1, 4, device)
        recorder.record(0, rows)
        (taken := recorder.take()).save(tmp_path / "r")
        loaded = Recording.load(tmp_path / "r")
        assert Replay(loaded, device).next(0, 4, 4).tolist() == POSSIBLE
    assert not any(each.indices.is_inference() for each in (taken, loaded))


def test_an_indexer_refuses_another_models_recording_and_an_idle_block(device):
    with TopKRuntime(RuntimeConfig(device=str(device))) as runtime:
        indexer, cache = Indexer(runtime, k=4), PagedKeyCache(1, device)
        windows = cache.append("a", torch.randn(20, 128, device=device))
        queries, weights = (
            torch.randn(20, 32, 128, device=device),
            torch.ones(20, 32, device=device),
        )
        with indexer.recording(Recorder(20, 1, 4, device)) as recorder:
            selected = indexer.select(queries, weights, cache, windows, layer=0)
        replay = Replay(recorder.take(), device)
        pooled = Indexer(runtime, k=4, grouping=Grouping(4, "groups"))
        with (
            pytest.raises(RecordingError, match="tokens_per_key is 1 against 4"),
            pooled.replaying(replay),
        ):
            pooled.select(None, None, None, None, layer=0, rows=20)
        with (
            pytest.raises(RecordingError, match="heads is 32 against 16"),
            indexer.replaying(replay),
        ):
            indexer.select(queries[:, :16], weights[:, :16], cache, windows, layer=0)
        with pytest.raises(RecordingError, match="nothing was replayed"), indexer.replaying(replay):
            Indexer(runtime, k=4).select(queries, weights, cache, windows, layer=0)
        with indexer.replaying(replay):
            assert torch.equal(indexer.select(None, None, None, windows, layer=0), selected)
    assert (replay.report.replayed_rows, replay.report.overlap) == (20, None)


def test_the_report_counts_a_row_once_and_compares_it_with_the_indexers_own(device):
    # These keys score in the order of their positions, so a row's own selection is its last four.
    keys = torch.arange(1.0, 11, device=device)[:, None].expand(10, 128)
    queries, cache = torch.ones(4, 16, 128, device=device), PagedKeyCache(1, device)
    cache.append("a", keys[:6])
    windows = cache.append("a", keys[6:])
    rows = torch.tensor([[3, 4, 5, 6], [0, 1, 6, 7], [0, 1, 2, 3], [9, 0, 1, 2]], dtype=torch.int32)
    recording = Recording(torch.stack([rows, rows, rows[2].expand(4, 4)], 1))
    replay = Replay(recording, device, overlap=True)
    with TopKRuntime(RuntimeConfig(device=device)) as runtime:
        indexer = Indexer(runtime, k=4, reuse=LayerReuse(pattern="FSF"))
        with indexer.replaying(replay):
            with pytest.raises(DSAError, match="overlap=True, so it scores"):
                indexer.select(None, None, None, windows, layer=0)
            start = windows._replace(lengths=windows.lengths[:2], table_rows=windows.table_rows[:2])
            indexer.select(queries[:2], None, cache, start, layer=0)
            assert (replay.report.replayed_rows, replay.report.overlap) == (2, 6 / 8)
            replay.seek(0)
            for layer, given in enumerate([queries, None, queries]):
                found = indexer.select(given, None, cache, windows, layer=layer)
                assert torch.equal(found.cpu(), recording.indices[:, layer])
    report = replay.report
    assert (report.replayed_rows, report.selected_rows, report.overlap) == (8, 0, 8 / 32)
    assert report.overlap_by_layer == {0: 7 / 16, 2: 1 / 16}


def test_a_recorder_that_is_too_large_is_refused_with_its_size():
    with pytest.raises(RecordingError, match="no memory to record 2000000000 x 1000 rows"):
        Recorder(2_000_000_000, 1000, 8192)


def test_rows_of_a_reusing_layer_that_is_never_asked_for_are_refused(device):
    rows = torch.tensor(POSSIBLE, dtype=torch.int32)

    def replay(second_layer, asking):
        recording = Recording(torch.stack([rows, second_layer], 1)).packed()
        with indexer.replaying(Replay(recording, device)):
            found = [indexer.select(None, None, None, None, rows=4, layer=n) for n in asking]
        return found[-1].cpu()

    with TopKRuntime(RuntimeConfig(device=device)) as runtime:
        indexer = Indexer(runtime, k=4, reuse=LayerReuse(pattern="FS"))
        assert torch.equal(replay(rows, [0]), rows)
        assert torch.equal(replay(rows.flip(0), [0, 1]), rows.flip(0))
        with pytest.raises(RecordingError, match="its own for layer 1"):
            replay(rows.flip(0), [0])
