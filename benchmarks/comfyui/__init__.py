"""Workloads on a ComfyUI server."""
