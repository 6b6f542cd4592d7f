"""Batching requests on rank 0, and running each batch on a group's ranks."""
