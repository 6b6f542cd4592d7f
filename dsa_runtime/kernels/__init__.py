"""Our CUDA sources, each beside a thin launcher, and the compile cache."""
