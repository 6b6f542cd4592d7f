"""The scorer for every key format and number of heads that kernels/scoring does not take."""
