"""Candidate blocks: finds each block's best score, and gathers the chosen blocks' keys."""
