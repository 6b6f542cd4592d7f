"""Declares a kernel's argument struct in Python, and checks it against the C++ when it compiles.

    Row = c_struct("Row", data=POINTER, length=INT32)

ctypes lays the fields out as C does. `checks_for` turns that layout into static assertions, so a
field that is missing, moved, renamed or of another type on either side fails the compilation.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

POINTER, INT32, INT64 = ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64

Struct = ctypes.Structure
_PADDING = "_padding"
_TRAITS = """
template <typename A, typename B> constexpr bool same = false;
template <typename A> constexpr bool same<A, A> = true;
template <typename T> constexpr bool is_pointer = false;
template <typename T> constexpr bool is_pointer<T*> = true;
"""
_SCALARS = {INT32: "int", INT64: "long long"}


def c_struct(name: str, alignment: int = 1, /, **fields: Any) -> type[Struct]:
    """Declare the Python side of the C++ struct `name`. Its fields default to 0.

    Args:
        alignment: the `alignas` of the struct, or of its most aligned member, if there is one.
        fields: in order, each `POINTER`, `INT32`, `INT64`, another struct or an array of bytes.
    """

    def declare(members: list[tuple[str, Any]]) -> type[Struct]:
        # With no `__dict__`, a misspelt field is an error.
        return type(name, (Struct,), {"_fields_": members, "__slots__": ()})

    spare = -ctypes.sizeof(declare(list(fields.items()))) % alignment
    return declare([*fields.items(), *([(_PADDING, ctypes.c_char * spare)] if spare else [])])


def offset_of(kind: type[Struct], path: str) -> int:
    """Return the byte offset of the field `path`, such as "to.table.data"."""
    return bytes_of(kind, path).start


def bytes_of(kind: type[Struct], path: str, start: int = 0) -> range:
    first, _, rest = path.partition(".")
    start += getattr(kind, first).offset
    if rest:
        return bytes_of(_fields(kind)[first], rest, start)
    return range(start, start + getattr(kind, first).size)


def checks_for(kernel: str, kind: type[Struct]) -> str:
    """Return C++ that compiles only if `kernel` takes one struct, laid out as `kind`."""
    takes = f"same<decltype(::{kernel}), void({kind.__name__})>"
    lines = [f'static_assert({takes}, "{kernel} must take a {kind.__name__}");']
    for each in dict.fromkeys(_with_members(kind)):
        lines += _checks(each)
    return "\n".join(["namespace argument_checks {", _TRAITS, *lines, "}", ""])


def _fields(kind: type[Struct]) -> dict[str, Any]:
    return {field[0]: field[1] for field in kind._fields_ if field[0] != _PADDING}


def _with_members(kind: type[Struct]) -> Iterator[type[Struct]]:
    yield kind
    for member in _fields(kind).values():
        if issubclass(member, Struct):
            yield from _with_members(member)


def _checks(kind: type[Struct]) -> Iterator[str]:
    struct, fields = kind.__name__, _fields(kind)
    yield f'static_assert(sizeof({struct}) == {ctypes.sizeof(kind)}, "{struct} has another size");'
    for name, member in fields.items():
        theirs = f"decltype({struct}::{name})"
        if member is POINTER:
            alike = f"is_pointer<{theirs}>"
        elif issubclass(member, ctypes.Array):
            alike = f"sizeof({theirs}) == {ctypes.sizeof(member)}"
        else:
            alike = f"same<{theirs}, {_SCALARS.get(member, member.__name__)}>"
        # NVRTC has no `offsetof`, and NVRTC 13.0 and earlier have no `__builtin_offsetof` either.
        placed = f"__INTADDR__(&(({struct}*)0)->{name}) == {offset_of(kind, name)}"
        yield f'static_assert({placed} && {alike}, "{struct}::{name} differs in Python");'
    # A C++ member that Python lacks could hide in the padding and pass the checks above.
    # A structured binding catches that case, because it must name every member.
    names = ", ".join(fields)
    yield f"inline void count({struct}& every) {{ [[maybe_unused]] auto& [{names}] = every; }}"
