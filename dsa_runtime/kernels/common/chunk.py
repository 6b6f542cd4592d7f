"""The struct of chunk.cuh through which kernels find compacted scores."""

from dsa_runtime.jit.structs import POINTER, c_struct

Compaction = c_struct("Compaction", plan=POINTER, starts=POINTER)
