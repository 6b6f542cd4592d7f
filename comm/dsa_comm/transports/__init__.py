"""Transports: the libraries that carry a group's tensors, one a file, and the choice among them."""
