"""Sentiment classification on PyTorch."""

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.benchmarks.workloads.text_classification import Sentiment
from veribench.core.harness import build_base_parser, run_main


class TextClassification(TorchHarness):
    use_case = "text_classification"
    task_class = Sentiment
    default_model = "bert-base"


if __name__ == "__main__":
    run_main(TextClassification, build_base_parser(__doc__))
