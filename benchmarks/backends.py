"""The frameworks that the planner knows."""

from veribench.benchmarks.onnx.backend import OnnxBackend
from veribench.benchmarks.pytorch.backend import PyTorchBackend
from veribench.utils.backend import Backend

BACKENDS: dict[str, Backend] = {"pytorch": PyTorchBackend(), "onnx": OnnxBackend()}
