"""Ranks the configurations of a model, and explains why one is slow."""
