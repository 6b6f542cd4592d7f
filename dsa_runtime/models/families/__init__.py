"""One file for each family of models: how its config is read, and its indexer's architecture."""
