"""Transports, the libraries that run a process group's collectives, and the choice among them."""
