"""Everything that a benchmark script imports: the harnesses to subclass, and the functions that run them."""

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
from veribench.core.worker.standalone import run_standalone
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
    """Run the benchmark and exit. This is the last line of a benchmark script.

    If Veribench started the script as a worker, it carries out the parent's requests. If the script was run directly,
    it measures one round and prints the result as JSON.
    """
    if main.parent is not None:
        main.serve(main.parent, benchmark, parser)
    sys.exit(run_standalone(benchmark, parser))
