"""The folder of recordings: for each request `<id>.safetensors` or `<id>.error`, never both.

An id may be used again, even while an earlier request's file is still being written, and by another
process. Each request therefore claims its id on arrival: it removes the id's files, and puts its
own key into a hidden claim file. A writer publishes a file only if no other key has the claim.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from dsa_comm.numbers import as_float
from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.recording.requests import RecordedRequest
from dsa_runtime.arguments import PathLike, check_path
from dsa_runtime.errors import ArgumentError, ConfigError
from dsa_runtime.files import locked, remove_leftovers, sync, temporary_beside
from dsa_runtime.recordings.errors import RecordingError
from dsa_runtime.recordings.recording import Recording

_LONGEST_NAME = 240  # with its suffix, this fits the 255 bytes that file systems allow
_POLL_SECONDS = 0.02
_CLAIM = re.compile(r"\.claim-[0-9a-f]{64}")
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
    try:
        while not saved.exists():
            with contextlib.suppress(FileNotFoundError):
                raise RecordingError(f"request {request_id!r} has no recording: {_reason(failed)}")
            if time.monotonic() >= deadline:
                raise RecordingError(f"{saved} has not appeared after {seconds:g} seconds")
            time.sleep(_POLL_SECONDS)
    except OSError as error:
        raise RecordingError(
            f"cannot read the folder of recordings: {error}. If the engine runs as another user, "
            "make the folder beforehand, with access for both"
        ) from error
    return Recording.load(saved)


def prepare_folder(folder: Path) -> None:
    """Make the folder, and remove what killed engines and writers left in it."""
    try:
        _make_private(folder)
    except OSError as error:
        raise ConfigError(f"DSA_RUNTIME_RECORD_DIR cannot be made: {error}") from None
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise ConfigError(f"DSA_RUNTIME_RECORD_DIR cannot be read and written: {folder}")
    remove_leftovers(folder)
    # A live engine's request still gets its file without its claim; see `_publishing`.
    for claim in filter(_CLAIM.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError), locked(folder / claim, wait=False):
            (folder / claim).unlink()


def claim_id(folder: Path, request: RecordedRequest) -> None:
    """From now on the id gives no earlier request's outcome. A failure is only logged."""
    try:
        with contextlib.ExitStack() as stack:
            try:
                claim = stack.enter_context(_locked_claim(folder, request))
                claim.write_text(request.key)
            finally:  # even on a full disk
                for path in _paths(folder, request.request_id):
                    path.unlink(missing_ok=True)
    except OSError as error:
        _log.warning("dsa-runtime: cannot claim the id %r: %s", request.request_id, error)


def save_recording(folder: Path, request: RecordedRequest, data: bytes) -> None:
    saved, _ = _paths(folder, request.request_id)
    try:
        _save(folder, request, saved, data)
    except OSError as error:
        cause = error.strerror or error
        raise RecordingError(f"cannot write the recording {saved}: {cause}") from error
    metric("recordings", outcome="made").add()


def save_error(folder: Path, request: RecordedRequest, reason: str) -> None:
    """A failure is only logged. On a full disk the file is empty, and the log has the reason."""
    _log.warning("dsa-runtime: request %r has no recording: %s", request.request_id, reason)
    metric("recordings", outcome="failed").add()
    _, failed = _paths(folder, request.request_id)
    text = json.dumps({"version": 1, "id": request.request_id, "error": reason}) + "\n"
    try:
        _save(folder, request, failed, text.encode())
    except OSError as error:
        _log.warning("dsa-runtime: cannot write %s: %s", failed, error)
        with contextlib.suppress(OSError), _publishing(folder, request) as is_latest:
            if is_latest:
                failed.touch(_file_mode(folder))


def _save(folder: Path, request: RecordedRequest, path: Path, data: bytes) -> None:
    _make_private(folder)
    with temporary_beside(path, _file_mode(folder)) as partial:
        partial.write_bytes(data)
        sync(partial)
        with _publishing(folder, request) as is_latest:
            if is_latest:
                os.replace(partial, path)


@contextlib.contextmanager
def _publishing(folder: Path, request: RecordedRequest) -> Iterator[bool]:
    """Yields whether `request` is its id's latest. Meanwhile no other request can claim the id."""
    with _locked_claim(folder, request) as claim:
        owner = claim.read_text()
        # The request removed the id's files on arrival, so one that exists now is a later one's.
        has_file = any(path.exists() for path in _paths(folder, request.request_id))
        yield owner == request.key or not (owner or has_file)
        if owner in (request.key, ""):
            claim.unlink()


@contextlib.contextmanager
def _locked_claim(folder: Path, request: RecordedRequest) -> Iterator[Path]:
    digest = hashlib.sha256(request.request_id.encode(errors="surrogatepass")).hexdigest()
    _make_private(folder)
    with locked(folder / f".claim-{digest}", wait=True):
        yield folder / f".claim-{digest}"


def _make_private(folder: Path) -> None:
    """A recording reveals its prompt. A folder that exists already keeps its permissions."""
    folder.mkdir(0o700, parents=True, exist_ok=True)


def _file_mode(folder: Path) -> int:
    """Only those who may read the folder may read its files. The umask still applies."""
    return folder.stat().st_mode & 0o666


def _reason(path: Path) -> str:
    try:
        return str(json.loads(path.read_bytes())["error"])
    except (ValueError, KeyError, TypeError):
        return f"{path} does not say why; see the engine's log"


def _paths(folder: Path, request_id: str) -> tuple[Path, Path]:
    """Different ids get different names. No name is hidden, or leaves the folder."""
    name = urllib.parse.quote(request_id, safe="", errors="surrogatepass") or "%"
    if name[0] in ".-~":
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME - 65]}+{hashlib.sha256(name.encode()).hexdigest()}"
    return folder / f"{name}.safetensors", folder / f"{name}.error"
