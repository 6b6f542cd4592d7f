"""NVRTC and the compile cache. Compiling needs no GPU.

A cache entry is one file, named by a hash of everything that decides its bytes: NVRTC's version,
the options, and the text of the source and of every file that it includes. It holds a format
version, a checksum and the cubin. A damaged one is compiled again.
"""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsa_runtime.errors import KernelError, UnavailableError
from dsa_runtime.files import replacing
from dsa_runtime.jit.libraries import import_cupy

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

    A file may include those beside it and those in `include_dirs`. `epilogue` is C++ that is
    compiled after the source.
    """
    # No -ftz, which CuPy's own compile path adds: denormal values must not become zero.
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--device-as-default-execution-space"]
    options += [f"-D{name}={int(value)}" for name, value in sorted(defines.items())]
    include_dirs = source.parent, *include_dirs
    texts = list(_with_includes(source, include_dirs).values())
    inputs = import_cupy().cuda.nvrtc.getVersion(), options, texts, epilogue
    fingerprint = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    entry = cache_dir / f"{source.stem}-{arch}-{fingerprint}.cubin"
    cubin = _read_entry(entry)
    if cubin is None:
        options += [f"-I{folder}" for folder in include_dirs]
        cubin = _compile(source.name, f"{texts[0]}\n{epilogue}", options)
        _write_entry(entry, cubin)
    return cubin


def target_for(major: int, minor: int) -> str:
    """What to compile for, to run on a GPU of this compute capability.

    A cubin runs on later GPUs of its major version, so a GPU that is newer than NVRTC gets that of
    its nearest older relative.
    """
    nvrtc = import_cupy().cuda.nvrtc
    family = [
        arch for arch in nvrtc.getSupportedArchs() if 10 * major <= arch <= 10 * major + minor
    ]
    if not family:
        raise UnavailableError(
            f"NVRTC {'.'.join(map(str, nvrtc.getVersion()))} cannot compile for this GPU, which is "
            f"sm_{major}{minor}; install torch and CuPy for a CUDA release that supports it"
        )
    return f"sm_{max(family)}"


def _with_includes(source: Path, include_dirs: Sequence[Path]) -> dict[Path, str]:
    """The text of `source`, and of all that it includes under any setting of the macros."""
    texts: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        if (path := waiting.pop().resolve()) in texts:
            continue
        texts[path] = path.read_text(encoding="utf-8")
        for operand in _INCLUDE.findall(texts[path]):
            if (named := _NAMED_FILE.match(operand)) is None:
                raise KernelError(f"{path.name} includes {operand}; the cache needs a file's name")
            places = (folder / (named[1] or named[2]) for folder in (path.parent, *include_dirs))
            waiting += filter(Path.is_file, places)
    return texts


def _compile(name: str, text: str, options: list[str]) -> bytes:
    nvrtc = import_cupy().cuda.nvrtc
    program = nvrtc.createProgram(text, name, [], [])
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise KernelError(f"{name} failed to compile with {options}:\n{log}") from error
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
        with replacing(entry) as partial:
            partial.write_bytes(_header(cubin) + cubin)
    except OSError as error:
        _log.warning(
            "cannot cache the compiled kernel (%s), so every start will compile it; "
            "set DSA_RUNTIME_CACHE_DIR to a writable folder",
            error,
        )
