"""Checking that an engine has the functions that a plug-in replaces, and saying so if not."""

import hashlib
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from dsa_runtime.errors import UnavailableError
from dsa_runtime.settings.config import PluginConfig

_log = logging.getLogger(__name__)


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


def check_replaceable(target: str, ours: Callable[..., Any], *, wraps: bool = False) -> None:
    """Refuse unless `ours` takes every parameter of `target`, in order, and needs no other.

    A parameter that we do not know may change what the result has to mean.

    Args:
        wraps: `target` is a method, and `ours` takes it and its object before the rest.
    """
    theirs = list(inspect.signature(find(target)).parameters)[1 if wraps else 0 :]
    known = list(inspect.signature(ours).parameters.values())[2 if wraps else 0 :]
    names, added = [each.name for each in known], known[len(theirs) :]
    if names[: len(theirs)] != theirs or any(each.default is each.empty for each in added):
        raise UnavailableError(
            f"{target} takes ({', '.join(theirs)}), but we know it as ({', '.join(names)})"
        )


def source_digest(target: str) -> str:
    try:
        return hashlib.sha256(inspect.getsource(find(target)).encode()).hexdigest()[:12]
    except (OSError, TypeError) as error:
        raise UnavailableError(f"the source of {target} cannot be read ({error})") from error


def check_unchanged(digests: Mapping[str, str]) -> None:
    """Refuse unless each function still has this `source_digest`.

    Where we score, we do a function's work in its place. If its text has changed, it may have
    gained a rule that we would leave out, though it takes the same parameters.
    """
    for target, digest in digests.items():
        if source_digest(target) != digest:
            raise UnavailableError(
                f"{target} is not the code that we know (DSA_RUNTIME_SCORER=native accepts it)"
            )


@contextmanager
def doing_without(config: PluginConfig, distribution: str, consequence: str) -> Iterator[None]:
    """Around a part that a plug-in can do without: its failure is a warning, unless `strict`."""
    try:
        yield
    except UnavailableError as error:
        if config.strict:
            raise
        _log.warning("dsa-runtime: %s in %s: %s", consequence, engine_version(distribution), error)


def cannot_attach(distribution: str, tested: str, cause: Exception) -> str:
    return (
        f"dsa-runtime cannot attach to {engine_version(distribution)}: {cause}. "
        f"It is tested with {distribution} {tested}; unset DSA_RUNTIME_PLUGIN to run without it"
    )
