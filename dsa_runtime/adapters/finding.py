"""Looking up the functions and the version of an engine or trainer that may not be installed."""

import pkgutil
from importlib import metadata
from typing import Any

from dsa_runtime.errors import UnavailableError


def engine_version(distribution: str) -> str:
    try:
        return f"{distribution} {metadata.version(distribution)}"
    except metadata.PackageNotFoundError:  # run from a source tree
        return distribution


def find(target: str) -> Any:
    """Import and return the object that `target`, written `module:attribute`, names."""
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:  # importing an engine raises almost anything
        raise UnavailableError(
            f"{target} is not there ({type(error).__name__}: {error})"
        ) from error
