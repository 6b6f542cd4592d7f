"""The scorer for the key formats and head counts that kernels/scoring does not take."""
