"""Compares a model's outputs with its reference's, and decides whether quality was kept."""
