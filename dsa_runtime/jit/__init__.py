"""Compiles, caches, loads and launches CUDA kernels. It knows nothing of what they compute."""
