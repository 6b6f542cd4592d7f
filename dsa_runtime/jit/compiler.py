"""Compiles a kernel with NVRTC, and caches the cubin on disk. Compiling needs no GPU.

A cache entry is one file, named by a hash of everything that decides its bytes: NVRTC's version,
the options, and the text of the source and of every file that the source includes. An entry holds
a format version, a checksum and the cubin. If an entry is damaged, the kernel is compiled again.
"""

import hashlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dsa_runtime.errors import KernelError, UnavailableError
from dsa_runtime.files import replacing
from dsa_runtime.jit.libraries import import_nvrtc

_FORMAT = b"dsa-cubin 1\n"
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include\b[ \t]*(.*)", re.MULTILINE)
_NAMED_FILE = re.compile(r'"([^"]+)"|<([^>]+)>')
_log = logging.getLogger(__name__)


def build_cubin(
    source: Path,
    arch: str,
    defines: Mapping[str, int],
    cache_dir: Path,
    include_dirs: Sequence[Path] = (),
    epilogue: str = "",
) -> bytes:
    """Return `source` compiled for `arch` (such as "sm_90"), from the cache if it is there.

    An `#include` may name a file in the including file's folder or in one of `include_dirs`.
    `epilogue` is C++ that is compiled after the source.
    """
    # Never add --ftz or --use_fast_math: denormal scores must not be flushed to zero.
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--device-as-default-execution-space"]
    options += [f"-D{name}={int(value)}" for name, value in sorted(defines.items())]
    include_dirs = source.parent, *include_dirs
    texts = list(with_includes(source, include_dirs).values())
    inputs = _call_nvrtc("nvrtcVersion"), options, texts, epilogue
    fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    entry = cache_dir / f"{source.stem}-{arch}-{fingerprint}.cubin"
    cubin = _read_entry(entry)
    if cubin is None:
        options += [f"-I{folder}" for folder in include_dirs]
        cubin = _compile(source.name, f"{texts[0]}\n{epilogue}", options)
        _write_entry(entry, cubin)
    return cubin


def target_for(major: int, minor: int) -> str:
    """Return the architecture to compile for, given a GPU's compute capability.

    A cubin also runs on later GPUs of the same major version. So for a GPU that is newer than
    NVRTC, this returns the latest architecture of that major version that NVRTC knows.
    """
    (supported,) = _call_nvrtc("nvrtcGetSupportedArchs")
    family = [arch for arch in supported if 10 * major <= arch <= 10 * major + minor]
    if not family:
        version = ".".join(map(str, _call_nvrtc("nvrtcVersion")))
        raise UnavailableError(
            f"NVRTC {version} cannot compile for this GPU, which is sm_{major}{minor}; "
            "install torch and cuda-bindings for a CUDA release that supports it"
        )
    return f"sm_{max(family)}"


def with_includes(source: Path, include_dirs: Sequence[Path]) -> dict[Path, str]:
    """Return the text of `source` and of every file that it includes, even under a false `#if`."""
    texts: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        if (path := waiting.pop().resolve()) in texts:
            continue
        texts[path] = path.read_text(encoding="utf-8")
        for operand in _INCLUDE.findall(texts[path]):
            if (named := _NAMED_FILE.match(operand)) is None:
                raise KernelError(
                    f"{path.name} includes {operand}; the cache needs a file's name there, "
                    "to notice when that file changes"
                )
            places = (folder / (named[1] or named[2]) for folder in (path.parent, *include_dirs))
            waiting += filter(Path.is_file, places)
    return texts


def _compile(name: str, text: str, options: list[str]) -> bytes:
    (program,) = _call_nvrtc("nvrtcCreateProgram", text.encode(), os.fsencode(name), 0, [], [])
    try:
        _call_nvrtc("nvrtcCompileProgram", program, len(options), list(map(os.fsencode, options)))
        return _read_output(program, "CUBIN")
    except KernelError as error:
        log = _read_output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise KernelError(f"{name} failed to compile with {options}:\n{log}") from error
    finally:
        _call_nvrtc("nvrtcDestroyProgram", program)


def _read_output(program: Any, kind: str) -> bytes:
    """Return one of a compilation's outputs. NVRTC has a pair of functions for each kind."""
    (size,) = _call_nvrtc(f"nvrtcGet{kind}Size", program)
    output = bytearray(size)
    _call_nvrtc(f"nvrtcGet{kind}", program, output)
    return bytes(output)


def _call_nvrtc(name: str, *arguments: Any) -> list[Any]:
    """Call an NVRTC function and return its results. A failure raises `KernelError`."""
    status, *results = getattr(import_nvrtc(), name)(*arguments)
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return list(results)


def _header(cubin: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(cubin).digest()


def _read_entry(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None  # if the folder is at fault, `_write_entry` will warn about it
    cubin = stored[len(_header(b"")) :]
    if not stored.startswith(_header(cubin)):
        _log.warning("compiling again: the cache entry %s is damaged", entry)
        return None
    return cubin


def _write_entry(entry: Path, cubin: bytes) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with replacing(entry) as partial:
            partial.write_bytes(_header(cubin) + cubin)
    except OSError as error:
        _log.warning(
            "cannot cache the compiled kernel (%s), so every start will compile it; "
            "set DSA_RUNTIME_CACHE_DIR to a writable folder",
            error,
        )
