"""Scoring and selecting together, beside DeepGEMM and the peers' top-k."""
