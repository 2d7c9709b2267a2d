"""The frameworks that the planner knows."""

from veribench.benchmarks.comfyui.backend import ComfyUiBackend
from veribench.benchmarks.llamacpp.backend import LlamaCppBackend
from veribench.benchmarks.ollama.backend import OllamaBackend
from veribench.benchmarks.onnx.backend import OnnxBackend
from veribench.benchmarks.pytorch.backend import PyTorchBackend
from veribench.utils.backend import Backend

BACKENDS: dict[str, Backend] = {
    "pytorch": PyTorchBackend(),
    "onnx": OnnxBackend(),
    "ollama": OllamaBackend(),
    "llamacpp": LlamaCppBackend(),
    "comfyui": ComfyUiBackend(),
}
