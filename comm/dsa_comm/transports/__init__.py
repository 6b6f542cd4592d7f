"""The ways that a tensor can travel, one a file, and the choice among them."""
