"""Reads names and URLs as people type them, and suggests a name for a misspelling."""

import difflib
import re
from collections.abc import Iterable
from enum import Enum


def canonical(name: str) -> str:
    """The spelling in which names are compared: `SGL_Kernel` becomes `sgl-kernel`."""
    return name.strip().lower().replace("_", "-")


def name_of(value: object) -> str | None:
    """The canonical form of a string, or of an enum member's value. None for anything else."""
    text = value.value if isinstance(value, Enum) else value
    return canonical(text) if isinstance(text, str) else None


def with_scheme(url: str) -> str:
    """`url` with `http://` in front, if it starts with a host.

    A bare port, or a mistyped scheme as in `http:/host`, is left for the caller to refuse. It would
    otherwise be taken for the host, and the API key would be sent there.
    """
    url = url.strip()
    return url if re.match(r".*://|(https?:?|\d+)/|\d+$", url, re.IGNORECASE) else f"http://{url}"


def not_among(what: str, value: object, choices: Iterable[str]) -> str:
    """The error message for a `value` that is not one of `choices`."""
    choices = list(choices)
    return f"{what} must be one of {', '.join(choices)}, got {value!r}{suggestion(value, choices)}"


def suggestion(value: object, choices: Iterable[str], cutoff: float = 0.5) -> str:
    """The ending "; did you mean ...?" for a message. Empty if no choice is close to `value`."""
    spellings = {canonical(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(canonical(str(value)[:64]), spellings, 1, cutoff)
    return f"; did you mean {spellings[nearest[0]]!r}?" if nearest else ""
