"""Recorded selections: building, packing, storing, comparing and replaying them."""
