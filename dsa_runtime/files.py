"""Writing a file so that readers find its old contents or all of the new ones, never a part.

Each writer works in a hidden folder beside the file and holds a lock file of the same name. The
system drops that lock when the writer dies, which is how a later writer tells a killed one's
leftovers from work in progress. Writers never wait for each other; the last to finish wins.
"""

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. If the block succeeds, sync it and rename it to `path`.

    A link is followed, and a file that is replaced keeps its permissions. What killed writers of
    the same path left behind is removed first.

    Raises:
        OSError: the folder is missing or cannot be written, or `path` is not a regular file.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError("it is there already, and is not a regular file")
    # A checksum of the name, since the name itself may be too long to add to.
    prefix = f".partial-{zlib.crc32(os.fsencode(target.name)):08x}-"
    for lock in target.parent.glob(f"{prefix}*.lock"):
        # A live writer's lock times out, and another user's cannot be opened. Both stay.
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):
            _remove(lock)
    with _locked_folder(target.parent, prefix) as folder:
        partial = folder / "contents"
        partial.touch()
        mode = (target if target.is_file() else partial).stat().st_mode
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.chmod(mode)
        os.replace(partial, target)


@contextlib.contextmanager
def _locked_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A folder rather than a file, since safetensors writes temporary files of its own."""
    handle, name = tempfile.mkstemp(".lock", prefix, parent)
    os.close(handle)
    lock = Path(name)
    with FileLock(lock):
        try:
            lock.with_suffix("").mkdir()
            yield lock.with_suffix("")
        finally:
            _remove(lock)


def _remove(lock: Path) -> None:
    """The lock file goes last, so whatever a killed process leaves can still be found by it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(lock.with_suffix(""))
    lock.unlink(missing_ok=True)
