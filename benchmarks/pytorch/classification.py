"""Image classification on PyTorch."""

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.benchmarks.workloads.classification import Classification
from veribench.core.harness import build_base_parser, run_main


class ImageClassification(TorchHarness):
    use_case = "classification"
    task_class = Classification
    default_model = "resnet50"


if __name__ == "__main__":
    run_main(ImageClassification, build_base_parser(__doc__))
