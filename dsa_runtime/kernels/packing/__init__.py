"""Packing selections into host memory as they are made."""
