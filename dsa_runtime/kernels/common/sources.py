"""Locates the CUDA sources. An `#include` is relative to its own folder, or to kernels/."""

from pathlib import Path

from dsa_runtime.jit.loader import KernelSource
from dsa_runtime.jit.structs import Struct

SOURCES = Path(__file__).parents[1]


def kernel_source(path: str, name: str, arguments: type[Struct]) -> KernelSource:
    return KernelSource(SOURCES / path, name, arguments, SOURCES)
