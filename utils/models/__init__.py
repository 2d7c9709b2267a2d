"""Finds, describes and downloads models, without importing a runtime."""
