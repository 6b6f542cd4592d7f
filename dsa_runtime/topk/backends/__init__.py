"""The top-k implementations, one file each. `topk/registry.py` lists them."""
