"""The kernels that make candidates from a slice of the keys, and merge the ranks' candidates."""
