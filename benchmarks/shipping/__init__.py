"""Writes a model out as files that work elsewhere, with the lines that run them."""
