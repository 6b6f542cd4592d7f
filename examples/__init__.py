"""Programs to read, run and copy. docs/examples.md describes them."""
