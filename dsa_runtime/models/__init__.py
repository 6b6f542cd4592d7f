"""From a model's `config.json` and checkpoint to the layers that feed the indexer."""
