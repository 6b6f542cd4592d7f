"""The ways to score queries against cached keys, one file each."""
