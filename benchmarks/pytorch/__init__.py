"""Workloads on PyTorch."""
