"""The top-k kernel."""
