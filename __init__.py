"""Veribench: how fast a model runs on your hardware, in figures you can trust."""

from veribench.core import old_names

__version__ = "0.1.0"

old_names.install()
