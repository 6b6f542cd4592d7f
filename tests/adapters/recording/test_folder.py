"""The files that a request gets, and the keeper that writes them."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dsa_runtime import DSAError, Recording, RecordingError
from dsa_runtime.adapters.recording import keeper, wait_for_recording
from dsa_runtime.adapters.recording.assembly import RecordedModel
from dsa_runtime.adapters.recording.folder import save_error, save_recording
from dsa_runtime.adapters.recording.keeper import Keeper, KeeperSettings, RequestDone, RowsDone

IDS = [
    *("", ".", "..", "../up", "/etc/absolute", "a/b", "a%2Fb", "a\\b", "-rf", "~", ".hidden", "%"),
    *("a b", "a\nb", "a\0b", "$(id)", "*", "é", "e\u0301", "\ud800", "x.error", "x", "X", "x "),
    *("y" * 240, "y" * 241, "y" * 5000, "y" * 5000 + "z", "語" * 200),
]


def recording(number):
    return Recording(torch.full((1, 1, 1), number, dtype=torch.int32))


def test_every_id_has_its_own_file_inside_the_folder(tmp_path):
    folder = tmp_path / "recordings"
    for number, name in enumerate(IDS):
        save_recording(folder, name, recording(number))
    assert [wait_for_recording(folder, name, 0).indices.item() for name in IDS] == [
        *range(len(IDS))
    ]
    files = [path for path in tmp_path.rglob("*") if path != folder]
    assert len(files) == len(IDS)
    assert all(path.parent == folder and path.name[0] not in ".-~" for path in files)


@pytest.mark.parametrize("name", ["7", "chatcmpl-0a1b", "0_run.3-b"])
def test_a_plain_id_is_the_name(tmp_path, name):
    save_recording(tmp_path, name, recording(0))
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.safetensors"]


def test_the_last_request_with_an_id_has_the_only_file(tmp_path):
    save_recording(tmp_path, "id", recording(1))
    save_error(tmp_path, "id", "it was aborted")
    with pytest.raises(RecordingError, match="request 'id' has no recording: it was aborted"):
        wait_for_recording(tmp_path, "id")
    save_recording(tmp_path, "id", recording(2))
    assert [path.name for path in tmp_path.iterdir()] == ["id.safetensors"]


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
    monkeypatch.setattr(keeper, "save_recording", lambda *x: disk.wait(60) and save_recording(*x))
    whole_window = np.array([1, 0, 0, 1], np.int32).tobytes()
    settings = KeeperSettings(tmp_path, RecordedModel(4, [0], {}), None, backlog_bytes=32)
    ring = SimpleNamespace(take=lambda place, rows: (np.array([[5], [9], [0]]), [whole_window]))
    own = Keeper(settings, ring, [].append)
    for name in "abc":
        own.take(RowsDone(0, 1))
        own.take(RequestDone(np.array([5]), name, np.array([9])))
    disk.set()
    own.close()
    assert wait_for_recording(tmp_path, "b").indices.tolist() == [[[0, -1, -1, -1]]]
    with pytest.raises(RecordingError, match="the disk is too slow: 32 bytes"):
        wait_for_recording(tmp_path, "c")
