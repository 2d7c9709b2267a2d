"""Turns the user's raw samples into a model's inputs."""
