"""`EngineRecorder`, driven as an engine's hooks drive it, with its real keeper."""

import json
import resource
import subprocess
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from dsa_runtime import DSAError, RecordingError
from dsa_runtime.adapters.recording import engine_recorder, wait_for_recording
from dsa_runtime.adapters.recording.engine_recorder import EngineRecorder, recorded_model
from dsa_runtime.config.plugin import PluginConfig
from tests.adapters.recording.exact_model import CONFIG, CONTEXT, K, expected, prompt

pytestmark = pytest.mark.xdist_group("recorder")
RING_ROWS = 512


class Sequence:
    def __init__(self, token_ids, slots):
        self.ids, self.slots = torch.tensor(token_ids), torch.as_tensor(slots)
        self.selected = expected(token_ids)[0]

    def __getitem__(self, rows):
        return (
            self.slots[rows],
            self.ids[rows],
            torch.arange(len(self.ids))[rows],
            self.selected[rows],
        )


def sequence(seed, tokens, first_slot=0):
    return Sequence(prompt(seed, tokens), first_slot + torch.arange(tokens).flip(0))


class Engine:
    def __init__(self, folder, device, obstacles=()):
        self.folder, self.device, config = (
            folder,
            torch.device(device),
            PluginConfig(record_dir=folder),
        )
        model = recorded_model(config, CONFIG, dict.fromkeys(obstacles, True))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine_recorder, "_FEWEST_RING_ROWS", RING_ROWS)
            self.recorder = EngineRecorder(config, model, 8, CONTEXT, self.device)

    def step(self, *parts, layers=(0, 2)):
        """Layers see padding, as in a graph. A draft model follows, and numbers its layer 0."""
        *facts, selected = (torch.cat(each).to(self.device) for each in zip(*parts, strict=True))
        padded = torch.cat([selected, selected.flip(0)])
        self.recorder.begin_step(*facts)
        for layer in layers:
            self.recorder.observe(layer, padded[:, layer])
        self.recorder.end_step()
        self.recorder.observe(0, padded[:, 2])
        self.recorder.observe(1, padded[:, 2])

    def finish(self, name, own):
        self.recorder.finish(name, own.ids.tolist(), own.slots.to(self.device))

    def result(self, name, own):
        self.finish(name, own)
        try:
            return wait_for_recording(self.folder, name)
        finally:
            for path in self.folder.glob("[!.]*"):
                path.unlink()

    def check(self, name, own):
        recording = self.result(name, own)
        assert torch.equal(recording.indices, own.selected)
        assert torch.equal(recording.token_ids, own.ids)

    @property
    def keeper(self):
        return psutil.Process(self.recorder.outbox.keeper_id)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def engine(request, tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("engine") / "not yet made", request.param)
    yield engine
    engine.recorder.close()


def test_chunks_and_decode_steps_of_several_requests(engine):
    first, second = sequence(0, 90), sequence(1, 60, 100)
    engine.step(first[:50])
    engine.step(second[:55], first[50:85])
    for n in range(5):
        engine.step(first[85 + n : 86 + n], second[55 + n : 56 + n])
    engine.check("first", first)
    recording = engine.result("second", second)
    assert recording.nbytes < second.selected.nbytes / 4
    assert recording.model["heads"] == CONFIG["index_n_heads"]
    assert torch.equal(recording.indices, second.selected)


def test_the_ring_wraps(engine):
    for seed in range(8):
        own = sequence(seed, 150 + seed)
        engine.step(own[:100])
        engine.step(own[100:])
        engine.check("again", own)


def test_decode_steps_are_reported_together_also_where_the_ring_wraps(engine, monkeypatch):
    outbox = engine.recorder.outbox
    monkeypatch.setattr(outbox, "post", post := mock.Mock(wraps=outbox.post))
    for rows in (1, 1, 3, 2, 7, 1):
        own = sequence(rows, 200)
        for first in range(0, 200, rows):
            engine.step(own[first : first + rows])
        engine.check("small steps", own)
    assert post.call_count < 60


def test_rejected_drafts_leave_nothing(engine):
    own = sequence(2, 44)
    guessed = Sequence([*own.ids[:41].tolist(), 0, 0, 0], own.slots)
    engine.step(own[:40])
    engine.step(guessed[40:])
    with pytest.raises(RecordingError, match="keys of token 41 were not computed from that token"):
        engine.result("too early", own)
    engine.step(own[41:])
    engine.check("verified", own)


def test_a_prefix_outlives_its_request_and_follows_a_copy(engine):
    first = sequence(3, 70)
    ids = first.ids[:50].tolist() + prompt(4, 20)
    second = Sequence(ids, [*first.slots[:40].tolist(), *range(200, 230)])
    engine.step(first[:])
    engine.check("first", first)
    engine.recorder.copy_slots(first.slots[40:50].numpy(), np.arange(200, 210))
    engine.step(second[50:])
    engine.check("second", second)


def test_slots_may_be_used_again_at_once(engine):
    first, second = sequence(5, 60), sequence(6, 60)
    engine.step(first[:])
    engine.finish("first", first)
    engine.step(second[:])
    assert torch.equal(wait_for_recording(engine.folder, "first").indices, first.selected)
    engine.check("second", second)


def test_dense_attention_selects_whole_windows_only(engine):
    own = sequence(7, 30)
    engine.step(own[:K], layers=())
    engine.step(own[K:])
    engine.check("dense at first", own)
    engine.step(own[: K + 1], layers=(0,))
    with pytest.raises(RecordingError, match=f"token {K} in layer 2 did not reach us"):
        engine.result("dense for too long", own)


@pytest.mark.parametrize("spoil", [torch.flipud, lambda row: row + 64, lambda row: row * 2**18])
def test_rows_that_are_not_our_positions_are_refused(engine, spoil):
    own = sequence(8, 30)
    own.selected[25, 2] = spoil(own.selected[25, 2])
    engine.step(own[:])
    with pytest.raises(RecordingError, match="token 25 in layer 2 is not k ascending positions"):
        engine.result("spoilt", own)


def test_a_stalled_keeper_costs_recordings_but_no_time(engine):
    sequences = [sequence(seed, 100, 100 * seed) for seed in range(7)]
    engine.keeper.suspend()
    try:
        for own in sequences:
            engine.step(own[:])
    finally:
        engine.keeper.resume()
    engine.check("early", sequences[0])
    with pytest.raises(RecordingError, match="the recorder had fallen behind"):
        engine.result("late", sequences[-1])
    engine.step(sequences[-1][:])
    engine.check("late", sequences[-1])


def test_a_full_disk_costs_only_its_requests(engine):
    own = sequence(9, 100)
    engine.step(own[:])
    before = engine.keeper.rlimit(resource.RLIMIT_FSIZE)
    try:
        for room, message in [(500, "cannot write the recording"), (0, "does not say why")]:
            engine.keeper.rlimit(resource.RLIMIT_FSIZE, (room, before[1]))
            with pytest.raises(RecordingError, match=message):
                engine.result(f"room for {room}", own)
    finally:
        engine.keeper.rlimit(resource.RLIMIT_FSIZE, before)
    engine.check("room again", own)


def test_a_hooks_failure_for_one_request_is_its_own(engine):
    own = sequence(10, 20)
    engine.step(own[:])
    with engine.recorder.guarded("odd"):
        raise AttributeError("no such field")
    with pytest.raises(RecordingError, match="AttributeError: no such field"):
        wait_for_recording(engine.folder, "odd")
    engine.check("usual", own)


@pytest.mark.gpu
def test_a_captured_step_follows_the_ring_and_nothing_waits(tmp_path):
    engine, own = Engine(tmp_path, "cuda:0"), sequence(11, 200)
    slots, ids, positions, selected = (each.cuda() for each in own[:])
    recorder, graph, static = engine.recorder, torch.cuda.CUDAGraph(), selected[:8].clone()
    with torch.cuda.graph(graph):
        for layer in (0, 2):
            recorder.observe(layer, static[:, layer])
    for name in "abcd":  # 800 rows
        torch.cuda.set_sync_debug_mode("error")
        try:
            for rows in (slice(first, first + 5) for first in range(0, 200, 5)):
                static[:5] = selected[rows]
                recorder.begin_step(slots[rows], ids[rows].int(), positions[rows])
                graph.replay()
                recorder.end_step()
                static.zero_()
                graph.replay()  # an idle rank's
            recorder.finish(name, own.ids.tolist(), slots)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(wait_for_recording(tmp_path, name).indices, own.selected)
    recorder.close()


def test_after_a_missed_step_or_the_keepers_death_every_request_is_told(tmp_path):
    engine, own = Engine(tmp_path, "cpu"), sequence(12, 20)
    engine.step(own[:], layers=(0, 1, 2))
    with pytest.raises(RecordingError, match=r"stopped, after layer 1 selected .* config says"):
        engine.result("unexpected layer", own)
    engine.keeper.suspend()
    engine.finish("with the keeper", own)
    engine.keeper.kill()
    with pytest.raises(RecordingError, match="recording has stopped"):
        wait_for_recording(tmp_path, "with the keeper")
    with pytest.raises(RecordingError, match="recording has stopped"):
        engine.result("no keeper", own)
    engine.recorder.close()


KILLED_ENGINE = """
import os, pathlib, sys, psutil
from tests.adapters.recording.test_recorder import Engine, sequence
engine, own = Engine(pathlib.Path(sys.argv[1]), "cpu"), sequence(13, 40)
engine.keeper.suspend()
engine.step(own[:])
engine.finish("due", own)
while not engine.recorder.outbox._queue.empty():
    pass
engine.recorder.fail("marker", "the sender has finished with the message before this one")
while not engine.recorder.outbox._queue.empty():
    pass
print(engine.keeper.pid, flush=True)
for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
    process.kill()
"""


def test_files_are_written_though_the_engines_processes_are_killed(tmp_path):
    code = f"import sys; sys.path = {sys.path!r}{KILLED_ENGINE}"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as engine:
        keeper = psutil.Process(int(engine.stdout.readline()))
    keeper.resume()
    assert torch.equal(wait_for_recording(tmp_path, "due").indices, sequence(13, 40).selected)


def test_an_engine_that_cannot_be_recorded_says_so_for_each_request(tmp_path, caplog):
    engine, own = Engine(tmp_path, "cpu", ["pipeline parallelism"]), sequence(14, 20)
    assert "Every request will get an error file" in caplog.text
    engine.step(own[:])
    engine.finish("any", own)
    engine.recorder.close()
    said = json.loads((tmp_path / "any.error").read_text())
    assert (said["version"], said["id"]) == (1, "any")
    assert "does not work with pipeline parallelism" in said["error"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "how model_type 'llama' selects"),
        ({"model_type": "deepseek_v4", "compress_ratios": [4, 0, 4]}, "pools or blocks"),
    ],
)
def test_under_strict_it_stops_the_engine_instead(changes, message):
    assert message in recorded_model(PluginConfig(), CONFIG | changes, {}).reason
    with pytest.raises(DSAError, match=message):
        recorded_model(PluginConfig(strict=True), CONFIG | changes, {})


def test_a_folder_that_cannot_be_made_stops_the_engine(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DSAError, match="DSA_RUNTIME_RECORD_DIR cannot be made"):
        Engine(tmp_path / "file" / "folder", "cpu")
