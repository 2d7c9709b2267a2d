"""Planning for PyTorch."""

from veribench.core.schema import Spec, System
from veribench.utils.backend import Backend, hardware_refusal, missing_packages
from veribench.utils.config import ModelInfo


class PyTorchBackend(Backend):
    axes = Backend.axes | {"compile"}

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if spec.params.get("cpu_offload") and spec.device == "cpu":
            return "--cpu_offload moves weights between a GPU and the CPU, so it needs a GPU"
        if spec.precision.startswith("int8") and spec.device != "cpu":
            return "PyTorch's int8 runs only on the CPU: add --device cpu, or use ONNX Runtime with TensorRT"
        if spec.variant == "aot" and (spec.precision.startswith(("mixed", "int8"))):
            return f"an AOTInductor package cannot be made in {spec.precision}"
        if (
            model.loader in ("exported", "torchscript")
            and spec.precision.startswith("int8")
            and model.precision != "int8"
        ):
            return "PyTorch quantizes only plain modules: give the model by torch.save or module:callable"
        return missing_packages(["torch"], spec, system) or hardware_refusal(spec, system)

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        # Counting multiply-adds imports the compiler's front end, which takes a second.
        return ["veribench.core.measure.torch_runtime", "torch._dynamo", *loader_imports]
