"""Matches the names of settings in any letter case, and suggests one for a misspelling."""

import difflib
from collections.abc import Iterable
from enum import Enum


def canonical(name: str) -> str:
    """`SGL_Kernel` and `sgl-kernel` are one name."""
    return name.strip().lower().replace("_", "-")


def name_of(value: object) -> str | None:
    """The canonical name in a string or in an enum's member. None: `value` is no name."""
    text = value.value if isinstance(value, Enum) else value
    return canonical(text) if isinstance(text, str) else None


def not_among(what: str, value: object, choices: Iterable[str]) -> str:
    """The message for a `value` that is none of `choices`, with the nearest one."""
    choices = list(choices)
    nearest = difflib.get_close_matches(canonical(str(value)), choices, n=1, cutoff=0.5)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return f"{what} must be one of {', '.join(choices)}, got {value!r}{hint}"
