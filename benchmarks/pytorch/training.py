"""Training an image classifier on PyTorch: forward, backward and an SGD step."""

from typing import Any

from veribench.benchmarks.pytorch.harness import TorchHarness
from veribench.core.harness import TrainingHarness, Validator, build_base_parser, run_main
from veribench.core.worker.arrays import leaves

import torch


class Training(TrainingHarness, TorchHarness):
    """Times one training step of a classifier on a fixed batch, whose labels are made up."""

    use_case = "classification"

    def load_model(self) -> Any:
        model = super().load_model().train()
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
        return model

    def prepare_inputs(self) -> Any:
        (pixels,) = super().prepare_inputs()
        return pixels, torch.arange(self.batch_size, device=self.device)

    def run_step(self, model: Any, inputs: Any) -> Any:
        pixels, row_numbers = inputs

        def loss() -> torch.Tensor:
            logits = next(leaves(model(pixels)))  # Inception adds auxiliary outputs when training
            return torch.nn.functional.cross_entropy(logits, row_numbers % logits.shape[1])

        return self.optimize(self._optimizer, loss)

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        v.record("disk_gb", self.task.state["disk_gb"])


if __name__ == "__main__":
    run_main(Training, build_base_parser(__doc__))
