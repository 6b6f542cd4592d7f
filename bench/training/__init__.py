"""The size of recordings, and the cost of replaying and of the indexer's loss."""
