"""How names that people type are compared."""

import difflib
from collections.abc import Iterable


def canonical(name: str) -> str:
    """`SGL_Kernel` and `sgl-kernel` are one name."""
    return name.strip().lower().replace("_", "-")


def not_among(what: str, value: object, choices: Iterable[str]) -> str:
    """The message for a `value` that is none of `choices`, with the nearest one."""
    choices = list(choices)
    nearest = difflib.get_close_matches(canonical(str(value)), choices, n=1, cutoff=0.5)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return f"{what} must be one of {', '.join(choices)}, got {value!r}{hint}"
