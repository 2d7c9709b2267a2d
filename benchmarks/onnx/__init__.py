"""Workloads on ONNX Runtime."""
