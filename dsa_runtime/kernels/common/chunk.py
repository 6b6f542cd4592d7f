"""The struct of chunk.cuh through which kernels find scores that are packed by length."""

from dsa_runtime.jit.structs import POINTER, c_struct

Packing = c_struct("Packing", plan=POINTER, starts=POINTER)
