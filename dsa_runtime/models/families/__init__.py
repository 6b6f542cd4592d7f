"""One file for each family of models: its names in `config.json`, read into a description."""
