"""The top-k kernel beside its peers."""
