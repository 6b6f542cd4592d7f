"""The indexer's key cache: key formats, pages, and which sequence holds which page."""
