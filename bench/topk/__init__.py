"""Times the top-k kernel beside other libraries' kernels (its peers)."""
