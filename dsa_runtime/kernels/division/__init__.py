"""The kernels that give each rank of a TP group an equal share of an indexer's work."""
