"""`python -m dsa_launch repeat`: does a live server always give one request the same answer?"""
