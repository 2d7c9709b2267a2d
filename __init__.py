"""Veribench: how fast a model runs on your hardware, in figures you can trust."""

__version__ = "0.1.0"
