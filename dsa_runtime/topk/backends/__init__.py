"""The ways to select, one file each. `topk/registry.py` lists them."""
