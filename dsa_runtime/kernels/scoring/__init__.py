"""The kernels that score queries against a paged key cache."""
