"""Ranks the ways of running a model, and explains why one is slow."""
