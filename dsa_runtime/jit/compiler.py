"""NVRTC and the compile cache. Compiling needs no GPU.

A cache entry is one file, named by a hash of everything that decides its bytes. It holds a format
version, a checksum and the cubin. It is written under another name and renamed, so ranks that
start together never read half of one, and a damaged one is compiled again.
"""

import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dsa_runtime.errors import KernelError
from dsa_runtime.jit.cupy_import import import_cupy

SOURCES = Path(__file__).parents[1] / "kernels"
_FORMAT = b"dsa-cubin 1\n"
_log = logging.getLogger(__name__)


def build_cubin(source: Path, arch: str, defines: Mapping[str, int], cache_dir: Path) -> bytes:
    """Return `source` compiled for `arch` (such as "sm_90"), from the cache if it is there.

    The source may include the headers beside it and those in `SOURCES`.
    """
    # No -ftz, which CuPy's own compile path adds: denormal scores must not tie with zero.
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--device-as-default-execution-space"]
    options += [f"-D{name}={int(value)}" for name, value in sorted(defines.items())]
    entry = cache_dir / f"{source.stem}-{arch}-{_fingerprint(source, options)}.cubin"
    cubin = _read_entry(entry)
    if cubin is None:
        cubin = _compile(source, options)
        _write_entry(entry, cubin)
    return cubin


def _fingerprint(source: Path, options: list[str]) -> str:
    headers = sorted({*SOURCES.rglob("*.cuh"), *source.parent.glob("*.cuh")})
    texts = [(path.name, path.read_bytes()) for path in (source, *headers)]
    version = import_cupy().cuda.nvrtc.getVersion()
    return hashlib.sha256(repr((version, options, texts)).encode()).hexdigest()[:32]


def _compile(source: Path, options: list[str]) -> bytes:
    nvrtc = import_cupy().cuda.nvrtc
    program = nvrtc.createProgram(source.read_text(encoding="utf-8"), source.name, [], [])
    try:
        nvrtc.compileProgram(program, [*options, f"-I{source.parent}", f"-I{SOURCES}"])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise KernelError(f"{source.name} failed to compile with {options}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def _header(cubin: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(cubin).digest()


def _read_entry(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None  # absent or unreadable; writing it will say if the folder is at fault
    cubin = stored[len(_header(b"")) :]
    if not stored.startswith(_header(cubin)):
        _log.warning("compiling again: the cache entry %s is damaged", entry)
        return None
    return cubin


def _write_entry(entry: Path, cubin: bytes) -> None:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".partial-") as folder:
            partial = Path(folder, entry.name)
            partial.write_bytes(_header(cubin) + cubin)
            os.replace(partial, entry)
    except OSError as error:
        _log.warning(
            "cannot cache the compiled kernel (%s), so every start will compile it; "
            "set DSA_RUNTIME_CACHE_DIR to a writable folder",
            error,
        )
