"""Times scoring and selecting together, beside DeepGEMM and other libraries' top-k kernels."""
