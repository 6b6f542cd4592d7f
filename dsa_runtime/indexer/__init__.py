"""From queries and cached keys to indices. docs/architecture.md follows one call through here."""
