"""Does a whole engine, in its deterministic mode, give a request one answer in every batch?"""
