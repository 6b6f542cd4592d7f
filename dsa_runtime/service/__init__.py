"""The HTTP service behind `dsa_runtime.serve`. Nothing in this package is public."""
