"""Workloads on llama.cpp."""
