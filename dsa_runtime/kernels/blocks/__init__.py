"""Selection in two levels: scoring blocks of keys, and collecting the keys of the best."""
