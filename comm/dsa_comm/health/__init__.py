"""Noticing a rank that has died or stalled."""
