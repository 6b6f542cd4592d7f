"""`ServiceError`: why a request was refused or failed, with the HTTP status that reports it."""

import reprlib
from collections.abc import Collection

from dsa_runtime.config.spelling import suggestion
from dsa_runtime.errors import DSAError


class ServiceError(DSAError):
    """The service refused or failed a request.

    Attributes:
        status: the HTTP status, or None if no answer came.
        retry_after: seconds after which the same request may succeed, or None.
    """

    def __init__(
        self, message: str, status: int | None = 400, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


def too_large(message: str) -> ServiceError:
    return ServiceError(message, 413)


def unavailable(message: str) -> ServiceError:
    return ServiceError(message, 503, retry_after=1)


def quoted(value: object) -> str:
    """A client's value, cut short enough to repeat in a message."""
    return reprlib.repr(value)


def unknown(kind: str, name: object, known: Collection[str], status: int = 400) -> ServiceError:
    """The error for an unknown name. It suggests the nearest known name, or else lists them all."""
    hint = suggestion(name, known, cutoff=0.6) or "; use " + ", ".join(known)
    return ServiceError(f"unknown {kind} {quoted(name)}{hint}", status)
