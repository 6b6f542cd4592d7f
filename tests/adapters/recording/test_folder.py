"""The files that a request gets, and the writer that saves them."""

import os
import secrets
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.adapters.recording import wait_for_recording, writer
from dsa_runtime.adapters.recording.folder import (
    claim_id,
    prepare_folder,
    save_error,
    save_recording,
)
from dsa_runtime.adapters.recording.requests import RecordedRequest
from dsa_runtime.adapters.recording.writer import RequestDone, RowsDone, Writer, WriterSettings
from dsa_runtime.cache.grouping import Grouping
from dsa_runtime.recordings.recorded_model import RecordedModel
from tests.recordings.test_killed_save import save_and_die

IDS = [
    *("", ".", "..", "../up", "/etc/absolute", "a/b", "a%2Fb", "a\\b", "-rf", "~", ".hidden", "%"),
    *("a b", "a\nb", "a\0b", "$(id)", "*", "é", "e\u0301", "\ud800", "x.error", "x", "X", "x "),
    *("y" * 240, "y" * 241, "y" * 5000, "y" * 5000 + "z", "語" * 200),
]


def recording(number):
    return Recording(torch.full((1, 1, 1), number, dtype=torch.int32)).to_bytes()


def arrived(folder, name):
    claim_id(folder, request := RecordedRequest(name, secrets.token_hex(16), True, None))
    return request


def test_every_id_has_its_own_file_inside_the_folder(tmp_path):
    folder = tmp_path / "recordings"
    for number, name in enumerate(IDS):
        save_recording(folder, arrived(folder, name), recording(number))
    assert [wait_for_recording(folder, name, 0).indices.item() for name in IDS] == [
        *range(len(IDS))
    ]
    files = [path for path in tmp_path.rglob("*") if path != folder]
    assert len(files) == len(IDS)
    assert all(path.parent == folder and path.name[0] not in ".-~" for path in files)


@pytest.mark.parametrize("name", ["7", "chatcmpl-0a1b", "0_run.3-b"])
def test_a_plain_id_is_the_name(tmp_path, name):
    save_recording(tmp_path, arrived(tmp_path, name), recording(0))
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.safetensors"]


def test_the_last_request_with_an_id_has_the_only_file(tmp_path):
    save_recording(tmp_path, arrived(tmp_path, "id"), recording(1))
    save_error(tmp_path, arrived(tmp_path, "id"), "it was aborted")
    with pytest.raises(RecordingError, match="request 'id' has no recording: it was aborted"):
        wait_for_recording(tmp_path, "id")
    save_recording(tmp_path, arrived(tmp_path, "id"), recording(2))
    assert [path.name for path in tmp_path.iterdir()] == ["id.safetensors"]


@pytest.mark.parametrize("earlier_outcome", [save_recording, save_error])
@pytest.mark.parametrize("saved", ["before", "meanwhile", "after"])
@pytest.mark.parametrize("restart", [False, True])
def test_an_id_used_again_never_gives_the_earlier_outcome(
    tmp_path, earlier_outcome, saved, restart
):
    def save_earlier(when):
        if when == saved:
            earlier_outcome(
                tmp_path, earlier, "aborted" if earlier_outcome is save_error else recording(1)
            )

    earlier = arrived(tmp_path, "id")
    save_earlier("before")
    if restart:
        prepare_folder(tmp_path)
    later = arrived(tmp_path, "id")
    save_earlier("meanwhile")
    with pytest.raises(RecordingError, match="has not appeared"):
        wait_for_recording(tmp_path, "id", 0)
    save_recording(tmp_path, later, recording(2))
    save_earlier("after")
    assert wait_for_recording(tmp_path, "id", 0).indices.item() == 2
    assert os.listdir(tmp_path) == ["id.safetensors"]


@pytest.mark.parametrize(
    ("made", "folder_mode", "file_mode"),
    [(None, 0o700, 0o600), (0o700, 0o700, 0o600), (0o750, 0o750, 0o640), (0o755, 0o755, 0o644)],
)
def test_files_are_private_unless_the_folder_was_made_wider(tmp_path, made, folder_mode, file_mode):
    folder, umask = tmp_path / "recordings", os.umask(0o022)
    try:
        if made:
            folder.mkdir(made)
        prepare_folder(folder)
        if not made:
            folder.rmdir()  # as a user may, to clear it
        save_recording(folder, arrived(folder, "good"), recording(0))
        save_error(folder, arrived(folder, "bad"), "aborted")
    finally:
        os.umask(umask)
    assert folder.stat().st_mode & 0o777 == folder_mode
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [file_mode] * 2


def test_a_start_removes_what_killed_writers_left_and_spares_live_requests(tmp_path):
    save_and_die(tmp_path / "killed.safetensors", os, "fsync")
    (tmp_path / ".partial-0123abcd-x9_k2m1q").mkdir()  # as the first release named it
    (tmp_path / ".partial-0123abcd-x9_k2m1q.lock").touch()
    (tmp_path / ".notes").touch()
    arrived(tmp_path, "never finished")
    live = arrived(tmp_path, "live")
    prepare_folder(tmp_path)
    assert os.listdir(tmp_path) == [".notes"]
    save_recording(tmp_path, live, recording(3))
    assert wait_for_recording(tmp_path, "live", 0).indices.item() == 3


@pytest.mark.parametrize(
    ("name", "timeout", "message"),
    [
        ("absent", 0.01, "has not appeared after 0.01 seconds"),
        (7, 1, "request_id must be a string"),
        ("a", -1, "timeout must be seconds"),
        ("a", float("nan"), "timeout must be seconds"),
        ("a", "1", "timeout must be seconds"),
    ],
)
def test_waiting_in_vain(tmp_path, name, timeout, message):
    with pytest.raises(DSAError, match=message):
        wait_for_recording(tmp_path, name, timeout)


def test_a_slow_disk_holds_up_no_step_and_the_backlog_is_bounded(tmp_path, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(writer, "save_recording", lambda *x: disk.wait(60) and save_recording(*x))
    whole_window = np.array([1, 0, 0, 1], np.int32).tobytes()
    settings = WriterSettings(
        tmp_path, "127.0.0.1", RecordedModel(4, [0], {}), Grouping(), None, backlog_bytes=32
    )
    ring = SimpleNamespace(take=lambda place, rows: (np.array([[5], [9], [0]]), [whole_window]))
    own = Writer(settings, ring, [].append)
    for name in "abc":
        own.handle(RowsDone(0, 1))
        own.handle(RequestDone(arrived(tmp_path, name), np.array([9]), np.array([5])))
    disk.set()
    own.close()
    assert wait_for_recording(tmp_path, "b").indices.tolist() == [[[0, -1, -1, -1]]]
    with pytest.raises(RecordingError, match="the disk is too slow: 32 bytes"):
        wait_for_recording(tmp_path, "c")
