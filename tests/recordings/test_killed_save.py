"""What a save leaves beside the file while it runs, and after its process is killed."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from dsa_runtime import Recording, RecordingError
from dsa_runtime.files import remove_leftovers

OLD, NEW = (torch.full((1, 1, 1), value, dtype=torch.int32) for value in (-1, 0))


def save_and_die(path, module, function):
    """Save in a child process that is killed as soon as `function` returns."""
    if (child := os.fork()) == 0:
        try:
            real = getattr(module, function)

            def fatal(*args, **kwargs):
                real(*args, **kwargs)
                os.kill(os.getpid(), signal.SIGKILL)

            setattr(module, function, fatal)
            Recording(NEW).save(path)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize(("module", "function"), [(Path, "mkdir"), (os, "fsync"), (os, "replace")])
@pytest.mark.parametrize("name", ["r", "[a]*" + "n" * 251], ids=["short", "long"])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, module, function, name):
    Recording(OLD).save(tmp_path / name)
    save_and_die(tmp_path / name, module, function)
    assert len(os.listdir(tmp_path)) > 1
    expected = NEW if function == "replace" else OLD
    assert torch.equal(Recording.load(tmp_path / name).indices, expected)
    (tmp_path / ".partial-notes.lock").touch()
    Recording(OLD).save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == [".partial-notes.lock", name]


def test_a_save_neither_waits_for_a_live_writer_nor_disturbs_it(tmp_path, monkeypatch):
    written, resume, sync = threading.Event(), threading.Event(), os.fsync

    def stall_once(descriptor):
        if not written.is_set():
            written.set()
            resume.wait()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", stall_once)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(Recording(NEW).save, tmp_path / "r")
        try:
            written.wait()
            Recording(OLD).save(tmp_path / "r")
            remove_leftovers(tmp_path)
        finally:
            resume.set()
        slow.result()
    assert torch.equal(Recording.load(tmp_path / "r").indices, NEW)
    assert os.listdir(tmp_path) == ["r"]


def test_a_save_never_lists_the_folder_so_its_cost_does_not_grow_with_it(tmp_path, monkeypatch):
    listed = []
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda at, real=real: listed.append(os.stat(at)) or real(at))
    Recording(OLD).save(tmp_path / "r")
    assert not any(os.path.samestat(each, tmp_path.stat()) for each in listed)


def test_a_save_makes_no_folder(tmp_path):
    with pytest.raises(RecordingError, match="No such file or directory"):
        Recording(OLD).save(tmp_path / "absent" / "r")
    assert not os.listdir(tmp_path)
