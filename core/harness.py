"""All that a benchmark script imports."""

import argparse
import sys
from typing import NoReturn

from veribench.core.errors import Skip
from veribench.core.measure import worker
from veribench.core.measure.alone import run_alone
from veribench.core.measure.base import Harness, InferenceHarness
from veribench.core.measure.checks import Validator
from veribench.core.measure.flags import build_base_parser
from veribench.core.measure.generation import Generation, GenerationHarness
from veribench.core.measure.kernel import KernelHarness, Shape
from veribench.core.measure.training import TrainingHarness

__all__ = [
    "Generation",
    "GenerationHarness",
    "Harness",
    "InferenceHarness",
    "KernelHarness",
    "Shape",
    "Skip",
    "TrainingHarness",
    "Validator",
    "build_base_parser",
    "run_main",
]


def run_main(benchmark: type[Harness], parser: argparse.ArgumentParser) -> NoReturn:
    """The last line of a script: serve the matrix that started it, or else run alone."""
    if worker.parent is not None:
        worker.serve(worker.parent, benchmark, parser)
    sys.exit(run_alone(benchmark, parser))
