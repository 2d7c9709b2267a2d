"""Decides whether a cell became slower or worse between two runs."""
