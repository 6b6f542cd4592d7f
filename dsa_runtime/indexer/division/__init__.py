"""The indexer under `sync="sharded"`: each rank of a group reads an equal share of the keys."""
