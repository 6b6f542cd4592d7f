"""Importing a library that may be missing, too old or broken."""

import importlib
from typing import Any

from packaging.version import InvalidVersion, Version

from dsa_runtime.errors import UnavailableError


def import_optional(module: str, distribution: str, oldest: str, needs: tuple[str, ...]) -> Any:
    """Return `module`, with the functions in `needs`, or say why not and how to get it."""
    try:
        library = importlib.import_module(module)
        version = str(getattr(library, "__version__", "of unknown version"))
        missing = [name for name in needs if not hasattr(library, name)]
    except Exception as error:  # a build for another torch or CUDA raises almost anything
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        detail = " ".join(str(error).split())
        cause = (
            "is not installed" if absent else f"fails to load ({type(error).__name__}: {detail})"
        )
        raise _unavailable(module, cause, distribution, oldest) from error
    if _is_older(version, oldest):
        raise _unavailable(module, f"{version} is too old", distribution, oldest)
    if missing:
        raise _unavailable(module, f"{version} lacks {', '.join(missing)}", distribution, oldest)
    return library


def _is_older(version: str, oldest: str) -> bool:
    try:
        return Version(version).release < Version(oldest).release
    except InvalidVersion:  # a build from source; its functions decide
        return False


def _unavailable(module: str, cause: str, distribution: str, oldest: str) -> UnavailableError:
    command = f"pip install -U '{distribution}>={oldest}'"
    return UnavailableError(f"{module} {cause}; install it with: {command}")
