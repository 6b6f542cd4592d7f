"""Times each feature through the interface that users call, beside its floor or its peer."""
