"""How the ranks of a group come to hold one selection. `TopKRuntime` is the entry point."""
