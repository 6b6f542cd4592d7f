"""The kernel that turns selected groups into their tokens, and maps those."""
