"""Loads a model, however the user holds it."""

import veribench.benchmarks.base  # noqa: F401 (it turns off telemetry, which the runtimes read on import)
