"""Checking that an engine has the functions that a plug-in replaces, and saying so if not."""

import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dsa_runtime.adapters.finding import engine_version, find
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError

_log = logging.getLogger(__name__)


def check_replaceable(target: str, ours: Callable[..., Any], *, wraps: bool = False) -> None:
    """Refuse unless `ours` takes every parameter of `target`, in order, and needs no other.

    A parameter that we do not know may change what the result has to mean.

    Args:
        wraps: `ours` takes the function that it wraps before that function's arguments.
    """
    theirs = list(inspect.signature(find(target)).parameters)
    known = list(inspect.signature(ours).parameters.values())[wraps:]
    if theirs[:1] == ["self"]:  # a hook may give the engine's object another name
        theirs, known = theirs[1:], known[1:]
    if rest := [n for n, each in enumerate(known) if each.kind is each.VAR_POSITIONAL]:
        theirs, known = theirs[: rest[0]], known[: rest[0]]  # the hook passes the others on
    names, added = [each.name for each in known], known[len(theirs) :]
    if names[: len(theirs)] != theirs or any(each.default is each.empty for each in added):
        raise UnavailableError(
            f"{target} takes ({', '.join(theirs)}), but we know it as ({', '.join(names)})"
        )


def replace(replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Put each function in its target's place, once all have passed `check_replaceable`."""
    for target, ours in replacements.items():
        check_replaceable(target, ours)
    for target, ours in replacements.items():
        put_in_place(target, _like(find(target), ours))


def wrap_methods(hooks: Mapping[str, Callable[..., Any]]) -> None:
    """As `replace`, for hooks that take the method which they wrap before its arguments."""
    for target, hook in hooks.items():
        check_replaceable(target, hook, wraps=True)
    for target, hook in hooks.items():
        put_in_place(target, _like(theirs := find(target), functools.partial(hook, theirs)))


def _like(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` as a plain function, which binds as a method, with the signature of `theirs`."""
    return functools.wraps(theirs)(lambda *args, **kwargs: ours(*args, **kwargs))


def put_in_place(target: str, ours: object) -> None:
    """Set `target` to `ours`, also in the engine's modules that have imported it by name."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    theirs, engine = find(target), module.partition(".")[0]
    setattr(find(f"{module}:{owner}"), name, ours)
    for each in [each for key, each in list(sys.modules.items()) if key.startswith(f"{engine}.")]:
        names = getattr(each, "__dict__", {})
        names.update({key: ours for key, value in names.items() if value is theirs})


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
def optional_part(config: PluginConfig, distribution: str, consequence: str) -> Iterator[None]:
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
