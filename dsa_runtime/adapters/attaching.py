"""Checking that an engine has the functions that a plug-in replaces."""

import inspect
import pkgutil
from collections.abc import Callable
from importlib import metadata
from typing import Any

from dsa_runtime.errors import UnavailableError


def engine_version(distribution: str) -> str:
    try:
        return f"{distribution} {metadata.version(distribution)}"
    except metadata.PackageNotFoundError:  # run from a source tree
        return distribution


def find(target: str) -> Any:
    """What `module:attribute` names."""
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:  # importing an engine raises almost anything
        raise UnavailableError(
            f"{target} is not there ({type(error).__name__}: {error})"
        ) from error


def check_replaceable(target: str, ours: Callable[..., Any]) -> None:
    """Refuse unless `ours` takes every parameter of `target`, in order, and needs no other.

    A parameter that we do not know may change what the result has to mean.
    """
    theirs = list(inspect.signature(find(target)).parameters)
    known = inspect.signature(ours).parameters
    added = list(known.values())[len(theirs) :]
    if list(known)[: len(theirs)] != theirs or any(each.default is each.empty for each in added):
        raise UnavailableError(
            f"{target} takes ({', '.join(theirs)}), but we know it as ({', '.join(known)})"
        )


def cannot_attach(distribution: str, tested: str, cause: Exception) -> str:
    return (
        f"dsa-runtime cannot attach to {engine_version(distribution)}: {cause}. "
        f"It is tested with {distribution} {tested}; unset DSA_RUNTIME_PLUGIN to run without it"
    )
