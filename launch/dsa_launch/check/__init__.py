"""The split checker: every backend, sync mode and transport against the reference."""
