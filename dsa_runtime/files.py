"""Writing a file so that readers find its old contents or all of the new ones, never a part.

A writer works in a hidden folder beside the file, and holds a lock file of the same name. The
system drops that lock when the writer dies, which is how a killed writer's leftovers are told from
work in progress. The folder's name follows from the file's, so a write never lists the directory.
Writers never wait for each other; the last to finish wins.
"""

import contextlib
import fcntl
import itertools
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

_WORK_FOLDER = re.compile(r"\.partial-[0-9a-f]{8}-\w+")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. If the block succeeds, sync it and rename it to `path`.

    A link is followed, and a file that is replaced keeps its permissions.

    Raises:
        OSError: the folder is missing or cannot be written, or `path` is not a regular file.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError("it is there already, and is not a regular file")
    with temporary_beside(target) as partial:
        mode = (target if target.is_file() else partial).stat().st_mode
        yield partial
        sync(partial)
        partial.chmod(mode)
        os.replace(partial, target)


@contextlib.contextmanager
def temporary_beside(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a new empty file that can be renamed to `path`. Otherwise it is removed afterwards.

    What killed writers of the same path left behind is removed first.
    """
    # A checksum of the name, since the name itself may be too long to add to.
    prefix = f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"
    folders = (path.with_name(f"{prefix}{number}") for number in itertools.count())
    with contextlib.ExitStack() as stack:
        for folder in folders:
            try:
                stack.enter_context(_owning(folder))
                break
            except BlockingIOError:  # a live writer has this folder
                continue
            except PermissionError:
                if not _lock_of(folder).exists():  # if it does, it is another user's
                    raise
        for later in itertools.takewhile(lambda each: _lock_of(each).exists(), folders):
            _remove_if_abandoned(later)
        folder.mkdir(0o700)
        (folder / "contents").touch(mode)
        yield folder / "contents"


def sync(path: Path) -> None:
    with path.open("rb") as written:
        os.fsync(written.fileno())


def remove_leftovers(parent: Path) -> None:
    """Remove what killed writers left in the directory `parent`, whichever file they wrote."""
    for name in {name.removesuffix(".lock") for name in os.listdir(parent)}:
        if _WORK_FOLDER.fullmatch(name):
            _remove_if_abandoned(parent / name)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[int]:
    """Create `path` if it is missing, lock it, and yield its descriptor. The holder may unlink it.

    Raises:
        BlockingIOError: someone else holds the lock, and `wait` is False.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_still_at(path, descriptor):
                yield descriptor
                return
        finally:
            os.close(descriptor)


def _is_still_at(path: Path, descriptor: int) -> bool:
    """False if the lock's previous holder unlinked the file after we had opened it."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Hold a work folder's lock. The folder is removed before and after, and the lock file last."""
    with locked(_lock_of(folder), wait=False):
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            _lock_of(folder).unlink(missing_ok=True)


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError), _owning(folder):
        pass
