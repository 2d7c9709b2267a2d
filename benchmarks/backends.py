"""The back ends that the planner knows: those of data/registry.toml, and installed plug-ins."""

from veribench.utils.planning.backend import Backend, installed_backends

BACKENDS: dict[str, Backend] = installed_backends()
