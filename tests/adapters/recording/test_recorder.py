"""`EngineRecorder`, driven as an engine's hooks drive it, with its real writer process."""

import json
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.adapters.recording import engine_recorder, read_recording, wait_for_recording
from dsa_runtime.adapters.recording.engine_recorder import EngineRecorder, describe_recordable
from dsa_runtime.adapters.recording.folder import claim_id
from dsa_runtime.config.plugin import PluginConfig
from tests.adapters.recording.exact_model import CONFIG, CONTEXT, K, expected, prompt
from tests.models.configs import config_of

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
    def __init__(self, folder, device, unsupported=(), model_config=CONFIG):
        self.folder, self.device, config = (
            folder,
            torch.device(device),
            PluginConfig(record_dir=folder, record=True),
        )
        model = describe_recordable(config, model_config, dict.fromkeys(unsupported, True))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine_recorder, "_FEWEST_RING_ROWS", RING_ROWS)
            self.recorder = EngineRecorder(
                config, model, 8, CONTEXT, self.device, arithmetic="vllm-v3.2"
            )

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

    def admit(self, name, start=None, prompt_tokens=20):
        parameters = {"dsa_recording_start": start}
        request, ticket = self.recorder.destinations.admit(name, parameters, prompt_tokens)
        if self.folder is not None:
            claim_id(self.folder, request)
        return request, ticket

    def finish(self, name, own, start=None):
        request, ticket = self.admit(name, start, len(own.ids))
        if request is not None:
            rows = slice(request.first_token, None)
            self.recorder.finish(request, own.ids[rows].tolist(), own.slots[rows].to(self.device))
        return ticket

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
    def writer(self):
        return psutil.Process(self.recorder.writer.process_id)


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
    assert recording.model["arithmetic"] == "vllm-v3.2"
    assert torch.equal(recording.indices, second.selected)


def test_the_ring_wraps(engine):
    for seed in range(8):
        own = sequence(seed, 150 + seed)
        engine.step(own[:100])
        engine.step(own[100:])
        engine.check("again", own)


def test_decode_steps_are_reported_together_also_where_the_ring_wraps(engine, monkeypatch):
    writer = engine.recorder.writer
    monkeypatch.setattr(writer, "post", post := mock.Mock(wraps=writer.post))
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


def test_a_stalled_writer_costs_recordings_but_no_time(engine):
    sequences = [sequence(seed, 100, 100 * seed) for seed in range(7)]
    engine.writer.suspend()
    try:
        for own in sequences:
            engine.step(own[:])
    finally:
        engine.writer.resume()
    engine.check("early", sequences[0])
    with pytest.raises(RecordingError, match="the recorder had fallen behind"):
        engine.result("late", sequences[-1])
    engine.step(sequences[-1][:])
    engine.check("late", sequences[-1])


def test_a_full_disk_costs_only_its_requests(engine):
    own = sequence(9, 100)
    engine.step(own[:])
    before = engine.writer.rlimit(resource.RLIMIT_FSIZE)
    try:
        for room, message in [(500, "cannot write the recording"), (0, "does not say why")]:
            engine.writer.rlimit(resource.RLIMIT_FSIZE, (room, before[1]))
            with pytest.raises(RecordingError, match=message):
                engine.result(f"room for {room}", own)
    finally:
        engine.writer.rlimit(resource.RLIMIT_FSIZE, before)
    engine.check("room again", own)


def test_an_id_used_again_gives_the_later_request_at_once(engine):
    sequences = [sequence(seed, 30 + seed) for seed in range(6)]
    for number, own in enumerate(sequences):
        engine.step(own[:])
        engine.finish("0", own)
        if number % 3:  # otherwise the file is still unwritten when the next request arrives
            assert torch.equal(wait_for_recording(engine.folder, "0").indices, own.selected)


def test_a_response_gets_its_part_and_the_folder_the_whole(engine):
    own = sequence(15, 50)
    engine.step(own[:])
    for start, stop, rows in [
        (0, 99, (0, 50)),
        (30, 45, (30, 45)),
        (-1, 50, (49, 50)),
        (50, 50, (50, 50)),
    ]:
        part = read_recording(engine.finish("both", own, start).redeem(stop).as_json())
        assert torch.equal(wait_for_recording(engine.folder, "both").indices, own.selected)
        assert (part.start, part.stop) == rows
        assert torch.equal(part.indices, own.selected[slice(*rows)])


def test_without_a_folder_only_requests_that_ask_are_recorded():
    engine, own = Engine(None, "cpu"), sequence(16, 60)
    assert engine.admit("silent") == (None, None)
    engine.step(own[:40])
    first = engine.finish("turn", Sequence(own.ids[:40].tolist(), own.slots[:40]), 0)
    engine.step(own[40:])
    request, second = engine.admit("turn", 40, 45)
    with ThreadPoolExecutor() as pool:  # the front end may ask before the request is reported
        early = pool.submit(second.redeem)
        turns = [first.redeem()]
        engine.recorder.finish(request, own.ids[40:].tolist(), own.slots[40:])
        turns.append(early.result())
    joined = Recording.join(Recording.from_bytes(turn.data) for turn in turns)
    assert torch.equal(joined.indices, own.selected)
    assert torch.equal(joined.token_ids, own.ids)
    for start in (61, -2, True, 1.0, "3"):
        with pytest.raises(RecordingError, match=f"prompt's length, 60, .* got {start!r}"):
            read_recording(engine.finish("odd", own, start).redeem().as_json())
    unseen = engine.finish("unseen", sequence(17, 60), 10).redeem()
    assert "keys of token 10 were not computed" in unseen.error
    engine.recorder.close()


def test_a_hooks_failure_for_one_request_is_its_own(engine):
    own = sequence(10, 20)
    engine.step(own[:])
    with engine.recorder.guarding(engine.admit("odd")[0]):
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
            recorder.finish(engine.admit(name)[0], own.ids.tolist(), slots)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(wait_for_recording(tmp_path, name).indices, own.selected)
    recorder.close()


def test_after_a_missed_step_or_the_writers_death_every_request_is_told(tmp_path):
    engine, own = Engine(tmp_path, "cpu"), sequence(12, 20)
    _, early_ticket = engine.admit("early", 0)
    engine.step(own[:], layers=(0, 1, 2))
    with pytest.raises(RecordingError, match=r"stopped, after layer 1 selected .* config says"):
        engine.result("unexpected layer", own)
    engine.writer.suspend()
    engine.finish("with the writer", own)
    engine.writer.kill()
    assert "did not answer" in early_ticket.redeem().error
    with pytest.raises(RecordingError, match="recording has stopped"):
        wait_for_recording(tmp_path, "with the writer")
    with pytest.raises(RecordingError, match="recording has stopped"):
        engine.result("no writer", own)
    engine.recorder.close()


KILLED_ENGINE = """
import os, pathlib, sys, psutil
from tests.adapters.recording.test_recorder import Engine, sequence
engine, own = Engine(pathlib.Path(sys.argv[1]), "cpu"), sequence(13, 40)
engine.writer.suspend()
engine.step(own[:])
engine.finish("due", own)
while not engine.recorder.writer._queue.empty():
    pass
engine.recorder.fail(engine.admit("marker")[0], "the message before this one has been sent")
while not engine.recorder.writer._queue.empty():
    pass
print(engine.writer.pid, flush=True)
for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
    process.kill()
"""


def test_files_are_written_though_the_engines_processes_are_killed(tmp_path):
    code = f"import sys; sys.path = {sys.path!r}{KILLED_ENGINE}"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE) as engine:
        writer = psutil.Process(int(engine.stdout.readline()))
    writer.resume()
    assert torch.equal(wait_for_recording(tmp_path, "due").indices, sequence(13, 40).selected)


def test_an_engine_that_cannot_be_recorded_says_so_for_each_request(tmp_path, caplog):
    engine, own = Engine(tmp_path, "cpu", ["pipeline parallelism"]), sequence(14, 20)
    assert "Every request will get this error" in caplog.text
    engine.step(own[:])
    assert "pipeline parallelism" in engine.finish("any", own, 0).redeem().error
    engine.recorder.close()
    said = json.loads((tmp_path / "any.error").read_text())
    assert (said["version"], said["id"]) == (1, "any")
    assert "does not work with pipeline parallelism" in said["error"]


@pytest.mark.parametrize(
    ("model_config", "message"),
    [
        ({"model_type": "llama"}, "how model_type 'llama' selects"),
        (config_of("qwen4"), "does not score qwen4's pooled keys or blocks"),
    ],
)
def test_under_strict_it_stops_the_engine_instead(model_config, message):
    assert re.search(message, describe_recordable(PluginConfig(), model_config, {}).reason)
    with pytest.raises(DSAError, match=message):
        describe_recordable(PluginConfig(strict=True), model_config, {})


def test_a_limit_on_file_sizes_stops_the_engine_with_its_cause(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        with pytest.raises(DSAError, match=r"cannot start recording: .*File too large.*ulimit -f"):
            Engine(tmp_path, "cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_folder_that_cannot_be_made_stops_the_engine(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DSAError, match="DSA_RUNTIME_RECORD_DIR cannot be made"):
        Engine(tmp_path / "file" / "folder", "cpu")
