"""Locates the CUDA sources. An `#include` is relative to its own folder, or to kernels/."""

from pathlib import Path

from dsa_runtime.jit.loader import KernelSource
from dsa_runtime.jit.structs import Struct, read_source, read_struct

SOURCES = Path(__file__).parents[1]


def kernel_source(path: str, name: str) -> KernelSource:
    return KernelSource(SOURCES / path, name, SOURCES)


def cuda_struct(path: str, name: str) -> type[Struct]:
    """Return a struct that is a member of a kernel's `arguments`."""
    return read_struct(read_source(SOURCES / path, SOURCES), name)
