"""Errors, files, the cache and the vocabulary that every other package uses."""
