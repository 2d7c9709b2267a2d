"""Runs one round of image classification on PyTorch, and prints its result as JSON.

This is the documented example of running a workload alone. It is short for `harness.py --use-case classification`,
and no cell of a run uses it.
"""

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.core.harness import build_base_parser, run_main


class ImageClassification(TorchHarness):
    """PyTorch's harness, with its workload chosen."""

    use_case = "classification"


if __name__ == "__main__":
    run_main(ImageClassification, build_base_parser("Image classification on PyTorch."))
