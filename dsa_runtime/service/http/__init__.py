"""Rank 0's HTTP front end: routes, request bodies and their memory limits."""
