"""Selection in two levels: a layer publishes its best blocks of keys, for later layers."""
