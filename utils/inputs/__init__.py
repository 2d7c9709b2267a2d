"""Describes a model's inputs, without importing a runtime."""
