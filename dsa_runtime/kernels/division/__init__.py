"""The kernels that give each rank of a group an equal share of an indexer's keys."""
