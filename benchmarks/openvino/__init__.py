"""Workloads on OpenVINO."""
