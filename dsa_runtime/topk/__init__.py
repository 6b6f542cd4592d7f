"""Selection in one process: the request, the backend interface and the backends."""
