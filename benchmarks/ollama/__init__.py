"""Workloads on an Ollama server."""
