"""`RecordingError`, which every part of recording and replaying raises."""

from dsa_runtime.errors import DSAError


class RecordingError(DSAError, ValueError):
    """A recording cannot be written or read, or does not match the run that replays it."""
