"""The indexer: from queries and cached keys to the indices of the best tokens."""
