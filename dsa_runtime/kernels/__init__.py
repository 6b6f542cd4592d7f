"""The CUDA kernels, one folder each, with the Python that plans and launches them."""
