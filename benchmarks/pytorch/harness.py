"""A task on PyTorch."""

from typing import Any

from veribench.benchmarks.tasks.harness import TaskHarness
from veribench.benchmarks.tasks.task import Arrays

import torch


class TorchHarness(TaskHarness):
    framework = "pytorch"
    device_events = True

    def load(self) -> Any:
        return self.task.module().to(self.device, self.dtype)

    def feed(self, model: Any, rows: Arrays) -> Any:
        tensors = map(torch.from_numpy, rows.values())
        # Copied even on a CPU, since NumPy does not align its arrays as torch does.
        return [t.to(self.device, self.dtype if t.is_floating_point() else None, copy=True) for t in tensors]

    def run_step(self, model: Any, inputs: Any) -> Any:
        return model(*inputs)
