"""The kernels that compress an engine's selections into host memory, for a recording."""
