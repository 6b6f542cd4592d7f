"""The `indexer` model: sequences whose keys stay on the server."""
