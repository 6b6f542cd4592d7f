"""The kernels that quantise keys and queries."""
