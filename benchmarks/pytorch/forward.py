"""A plain forward pass of your own model on PyTorch."""

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.benchmarks.workloads.forward import Forward
from veribench.core.harness import build_base_parser, run_main


class ForwardPass(TorchHarness):
    use_case = "forward"
    task_class = Forward
    default_model = "google-bert/bert-base-uncased"


if __name__ == "__main__":
    run_main(ForwardPass, build_base_parser(__doc__))
