"""The form of an engine's table of patches, and the code that checks and applies them."""

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable
from enum import Enum
from importlib import metadata
from typing import Any, NamedTuple

from dsa_runtime.adapters.finding import find
from dsa_runtime.errors import UnavailableError

Function = Callable[..., Any]


class Patch(NamedTuple):
    """One function of an engine that we replace."""

    target: str
    """As `module:function` or `module:Class.method`."""
    hook: Function
    """A function of ours with the target's parameters, or a method of the feature's owner.

    If its first parameter is named `theirs`, the engine's function is passed there.
    """
    why: str
    result: str | None = None
    """For a top-k, the parameter that receives the selection, or "return"."""
    parameters: Function | None = None
    """Has the target's parameters, if `hook` takes them as `*args` and `**kwargs`."""
    everywhere: bool = True
    """Whether to replace the function also in the modules that have imported it by name."""
    decorator: str | None = None
    """A decorator of the engine's that the replacement needs too."""

    def hook_of(self, owner: object) -> Function:
        is_method = next(iter(inspect.signature(self.hook).parameters)) == "self"
        return types.MethodType(self.hook, owner) if is_method else self.hook


class Untested(Enum):
    """What happens to a feature whose patches fit a release that it was not tested on."""

    USED = "it is used all the same"
    """For a feature that selects nothing itself."""
    TRIED = "a start-up trial decides"
    UNUSED = "it is not used"


class Feature(NamedTuple):
    """Patches that are applied all together or not at all."""

    name: str
    tested: tuple[str, ...]
    """The engine's releases on which the tests in tests/adapters/engines have passed."""
    untested: Untested
    without: str
    """What happens if the patches cannot be applied."""
    patches: tuple[Patch, ...]
    uses: tuple[str, ...] = ()
    """The engine's functions and classes that the hooks call or imitate, but do not replace."""
    sees_every_call: bool = False
    """Whether a hook must never be skipped, so that even a new optional parameter does not fit."""

    def check(self) -> None:
        """Raise `UnavailableError` unless the installed engine has all that this feature needs."""
        for patch in self.patches:
            new = new_parameters(patch.target, patch.parameters or patch.hook_of(self))
            if new and self.sees_every_call:
                raise UnavailableError(f"{patch.target} takes {', '.join(new)}, which is new to us")
        for target in self.uses:
            find(target)


def engine_attribute(target: str) -> Any:
    """A class attribute that is looked up in the engine on first use, once the patches fit."""
    return functools.cached_property(lambda _: find(target))


def release_of(distribution: str) -> str | None:
    """The installed version, without a suffix that only names its CUDA build."""
    try:
        return re.sub(r"\+cu\d+$", "", metadata.version(distribution))
    except metadata.PackageNotFoundError:  # the engine runs from a source tree
        return None


def _takes_theirs(hook: Function) -> bool:
    return next(iter(inspect.signature(hook).parameters), None) == "theirs"


def _parameters_of(hook: Function) -> list[inspect.Parameter]:
    """The hook's parameters that stand for those of the engine's function."""
    return list(inspect.signature(hook).parameters.values())[_takes_theirs(hook) :]


def new_parameters(target: str, hook: Function) -> dict[str, Any]:
    """The optional parameters that `target` has and `hook` lacks, with their defaults.

    Raises:
        UnavailableError: the two differ in any other way, so a call could be misread.
    """
    theirs = list(inspect.signature(find(target)).parameters.values())
    ours = _parameters_of(hook)
    if theirs and theirs[0].name == "self" and ours[0].kind is not ours[0].VAR_POSITIONAL:
        theirs, ours = theirs[1:], ours[1:]  # a hook gives the engine's object another name
    if rest := [n for n, each in enumerate(ours) if each.kind is each.VAR_POSITIONAL]:
        theirs, ours = theirs[: rest[0]], ours[: rest[0]]  # the hook passes the others on
    names = [each.name for each in ours]
    new = [each for each in theirs if each.name not in names]
    shared = [each.name for each in theirs if each.name in names]
    if shared != names[: len(shared)] or any(
        each.default is each.empty for each in (*new, *ours[len(shared) :])
    ):
        listed = ", ".join(each.name for each in theirs)
        raise UnavailableError(f"{target} takes ({listed}), but we know it as ({', '.join(names)})")
    return {each.name: each.default for each in new}


def adapted(
    target: str, hook: Function, parameters: Function | None, on_new_value: Callable[[str], None]
) -> Function:
    """`hook` as a function that takes the arguments of `target`, and only those.

    A newer engine may have added an optional parameter. A call that leaves it at its default goes
    to the hook. Any other call may mean something that the hook does not know, so the engine's
    function runs, and `on_new_value` is told the parameter's name.
    """
    theirs, wraps = find(target), _takes_theirs(hook)
    new = new_parameters(target, parameters or hook)
    signature = inspect.signature(theirs)
    known = [name for name in signature.parameters if name not in new]
    ours = _parameters_of(parameters or hook)
    # An older engine may lack an optional parameter that the hook would pass back to it.
    passes_more = len(ours) > len(known) and ours[-1].kind is not ours[-1].VAR_KEYWORD
    if not new and not (wraps and passes_more):
        return functools.partial(hook, theirs) if wraps else hook

    def by_name(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(known, args, strict=False))
        given |= {name: value for name, value in kwargs.items() if name in known}
        return theirs(*([given.pop("self")] if "self" in given else []), **given)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        for name, default in new.items():
            value = given.pop(name, default)
            if type(value) is not type(default) or value != default:
                on_new_value(name)
                return theirs(*args, **kwargs)
        first = [by_name] * wraps + ([given.pop("self")] if "self" in given else [])
        return hook(*first, **given)

    return call


def put_in_place(target: str, ours: Function, everywhere: bool = True) -> None:
    """Set `target` to `ours`, and with `everywhere` each import of it in the engine's modules."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    theirs, engine = find(target), module.partition(".")[0]
    setattr(find(f"{module}:{owner}"), name, ours)
    if everywhere and not owner:
        for key, each in list(sys.modules.items()):
            names = getattr(each, "__dict__", {}) if key.startswith(f"{engine}.") else {}
            names.update({alias: ours for alias, value in names.items() if value is theirs})
