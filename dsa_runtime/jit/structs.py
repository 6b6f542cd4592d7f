"""Reads a kernel's argument struct from its C++ source, as a ctypes structure.

The reader knows little C++. A struct must list its data members before anything else, and each must
be a pointer, an `int`, a `long long`, an array of `char`, or another such struct. `checks_for`
turns the layout that was read into static assertions, so a misread struct fails the compilation.
"""

import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsa_runtime.errors import KernelError
from dsa_runtime.jit.compiler import with_includes

Struct = ctypes.Structure

_PADDING = "_padding"
_SCALARS = {"int": ctypes.c_int32, "long long": ctypes.c_int64}
_MEMBERS = re.compile(r"(?:const )?(long long|\w+)(\*?) (\w+(?:, \w+)*)")
_CHARS = re.compile(r"char (\w+)\[(\d+)\]")
_DECLARED: dict[object, type[Struct]] = {}


def read_source(path: Path, include_dir: Path) -> str:
    """Return the text of a CUDA file and of all that it includes, without comments."""
    return re.sub("//.*", "", "\n".join(with_includes(path, [include_dir]).values()))


def read_struct(source: str, name: str) -> type[Struct]:
    """Return the struct `name` of `source`. The fields of a new instance default to 0."""
    found = re.search(rf"^struct (?:alignas\((\d+)\) )?{name} \{{([^{{}}(]*);", source, re.M)
    if found is None:
        raise KernelError(f"found no struct {name}; a kernel's argument cannot have that type")
    fields: list[tuple[str, Any]] = []
    for declaration in (" ".join(each.split()) for each in found[2].split(";")):
        if chars := _CHARS.fullmatch(declaration):
            fields.append((chars[1], ctypes.c_char * int(chars[2])))
        elif members := _MEMBERS.fullmatch(declaration):
            kind, pointer, names = members.groups()
            member = ctypes.c_void_p if pointer else _SCALARS.get(kind) or read_struct(source, kind)
            fields += ((each, member) for each in names.split(", "))
        else:
            raise KernelError(f"cannot read {declaration!r} in struct {name}")
    return _declare(name, int(found[1] or 1), tuple(fields))


def bytes_of(kind: type[Struct], path: str, start: int = 0) -> range:
    """Return the bytes that the field `path`, such as "to.table.data", takes in `kind`."""
    first, _, rest = path.partition(".")
    start += getattr(kind, first).offset
    if rest:
        return bytes_of(_fields(kind)[first], rest, start)
    return range(start, start + getattr(kind, first).size)


def checks_for(kind: type[Struct]) -> Iterator[str]:
    """Yield lines of C++ that compile only if the compiler lays the struct out as `kind`."""
    struct, fields = kind.__name__, _fields(kind)
    yield f'static_assert(sizeof({struct}) == {ctypes.sizeof(kind)}, "{struct} has another size");'
    for name, member in fields.items():
        # NVRTC has no `offsetof`, and NVRTC 13.0 and earlier have no `__builtin_offsetof` either.
        placed = f"__INTADDR__(&(({struct}*)0)->{name}) == {getattr(kind, name).offset}"
        yield f'static_assert({placed}, "{struct}::{name} has another offset");'
        if issubclass(member, Struct):
            yield from checks_for(member)
    # A member that was not read could hide in the padding and pass the checks above.
    # A structured binding catches that case, because it must name every member.
    names = ", ".join(fields)
    yield f"inline void check_members({struct}& all) {{ [[maybe_unused]] auto& [{names}] = all; }}"


def _declare(name: str, alignment: int, fields: tuple[tuple[str, Any], ...]) -> type[Struct]:
    """ctypes compares structs by class, so all kernels and threads must get one class for each."""
    alignment = max(alignment, *(getattr(member, "_alignas", 1) for _, member in fields))
    spare = -ctypes.sizeof(type(name, (Struct,), {"_fields_": fields})) % alignment
    padded = [*fields, *([(_PADDING, ctypes.c_char * spare)] if spare else [])]
    # With no `__dict__`, a misspelt field is an error.
    kind = type(name, (Struct,), {"_fields_": padded, "_alignas": alignment, "__slots__": ()})
    return _DECLARED.setdefault((name, alignment, fields), kind)


def _fields(kind: type[Struct]) -> dict[str, Any]:
    return {field[0]: field[1] for field in kind._fields_ if field[0] != _PADDING}
