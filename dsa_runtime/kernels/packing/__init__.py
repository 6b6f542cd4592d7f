"""The kernels that compress selections for a recording, and decompress them for a replay."""
