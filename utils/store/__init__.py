"""Finds run files, and reads and writes the history and baselines."""
