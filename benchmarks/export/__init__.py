"""Writes a model out for deployment, and checks what was written."""
