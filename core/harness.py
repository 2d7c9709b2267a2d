"""All that a benchmark script imports."""

import argparse
import sys
from typing import NoReturn

from veribench.core.common.errors import Skip
from veribench.core.worker import main
from veribench.core.worker.base_harness import Harness, InferenceHarness
from veribench.core.worker.checks import Validator
from veribench.core.worker.flags import build_base_parser
from veribench.core.worker.generation_harness import Generation, GenerationHarness
from veribench.core.worker.kernel_harness import KernelHarness, Shape
from veribench.core.worker.standalone import run_alone
from veribench.core.worker.training_harness import TrainingHarness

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
    if main.parent is not None:
        main.serve(main.parent, benchmark, parser)
    sys.exit(run_alone(benchmark, parser))
