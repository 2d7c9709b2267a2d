"""The backends that the planner can use: those of data/registry.toml, and installed plugins."""

from veribench.utils.planning.backend import Backend, installed_backends

BACKENDS: dict[str, Backend] = installed_backends()
