"""Starts dsa-runtime jobs, and checks a split of ranks or a live server on the hardware at hand.

`python -m dsa_launch` and `dsa_launch.testing` are public; the other modules are not.
"""
