"""The workload's model, its inputs and its answer check. Only workers import this module."""

from typing import Any

from veribench.benchmarks.task import Arrays, Rerun, State, Task, Validator

import numpy as np


class Smoothing(Task):
    """A convolution that averages each `window` neighbouring values of a signal."""

    def build(self) -> Any:
        import torch  # Imported here, so that a round on another runtime does not load it.

        window = self.params["window"]
        layer = torch.nn.Conv1d(1, 1, window, bias=False)
        torch.nn.init.constant_(layer.weight, 1 / window)
        return torch.nn.Sequential(layer)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        length = self.params["length"]
        noise = np.random.default_rng(0).normal(0, 0.1, (rows, 1, length))
        return {"signal": (np.sin(np.linspace(0, 20, length)) + noise).astype(np.float32)}, {}

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        # NumPy gives the expected answer, so that the check does not depend on the model.
        window, signal = self.params["window"], self.inputs()["signal"][0, 0]
        expected = np.convolve(signal, np.full(window, 1 / window), mode="valid")
        error = float(np.abs(outputs[0][0, 0] - expected).max())
        v.expect("moving_average", error < 0.05, f"the largest error is {error:.2g}, and the limit is 0.05")
