"""The split checker: every backend, sync mode and transport, compared with the reference."""
