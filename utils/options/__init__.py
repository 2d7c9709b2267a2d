"""Turns flags, config files and --set overrides into one validated request."""
