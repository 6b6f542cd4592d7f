"""The folder of recordings: for each request `<id>.safetensors` or `<id>.error`, never both."""

import contextlib
import hashlib
import json
import logging
import time
import urllib.parse
from pathlib import Path

from dsa_comm.numbers import as_float
from dsa_runtime.arguments import PathLike, check_path
from dsa_runtime.errors import ArgumentError
from dsa_runtime.files import replacing
from dsa_runtime.recordings.recording import Recording, RecordingError

_LONGEST_NAME = 240  # with its suffix, this fits the 255 bytes that file systems allow
_POLL_SECONDS = 0.02
_log = logging.getLogger(__name__)


def wait_for_recording(folder: PathLike, request_id: str, timeout: float = 60.0) -> Recording:
    """Load a request's recording, which appears a little after the response.

    Raises:
        RecordingError: with the engine's reason if none could be made, or after `timeout` seconds.
    """
    if not isinstance(request_id, str):
        raise ArgumentError(f"request_id must be a string, got {request_id!r}")
    if (seconds := as_float(timeout)) is None or not seconds >= 0:
        raise ArgumentError(f"timeout must be seconds, at least 0, got {timeout!r}")
    saved, failed = _paths(check_path("folder", folder), request_id)
    deadline = time.monotonic() + seconds
    while not saved.exists():
        with contextlib.suppress(FileNotFoundError):
            raise RecordingError(f"request {request_id!r} has no recording: {_reason(failed)}")
        if time.monotonic() >= deadline:
            raise RecordingError(f"{saved} has not appeared after {seconds:g} seconds")
        time.sleep(_POLL_SECONDS)
    return Recording.load(saved)


def save_recording(folder: Path, request_id: str, recording: Recording) -> None:
    saved, failed = _paths(folder, request_id)
    folder.mkdir(parents=True, exist_ok=True)
    failed.unlink(missing_ok=True)
    recording.save(saved)


def save_error(folder: Path, request_id: str, reason: str) -> None:
    """It raises nothing. On a full disk the file is empty, and only the log has the reason."""
    _log.warning("dsa-runtime: request %r has no recording: %s", request_id, reason)
    saved, failed = _paths(folder, request_id)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        saved.unlink(missing_ok=True)  # an earlier request's with the same id
        with replacing(failed) as partial:
            partial.write_text(json.dumps({"version": 1, "id": request_id, "error": reason}) + "\n")
    except OSError as error:
        _log.warning("dsa-runtime: cannot write %s: %s", failed, error)
        with contextlib.suppress(OSError):
            failed.write_bytes(b"")


def _reason(path: Path) -> str:
    try:
        return str(json.loads(path.read_bytes())["error"])
    except (ValueError, KeyError, TypeError):
        return f"{path} does not say why; see the engine's log"


def _paths(folder: Path, request_id: str) -> tuple[Path, Path]:
    """Different ids get different names. None is hidden, or leaves the folder."""
    name = urllib.parse.quote(request_id, safe="", errors="surrogatepass") or "%"
    if name[0] in ".-~":
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME - 65]}+{hashlib.sha256(name.encode()).hexdigest()}"
    return folder / f"{name}.safetensors", folder / f"{name}.error"
