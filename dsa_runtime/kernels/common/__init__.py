"""Headers and argument structs that several kernels share."""
