"""The declaration of the OpenVINO backend, which the planner reads without importing OpenVINO."""

from veribench.benchmarks.onnx.backend import OnnxBasedBackend
from veribench.benchmarks.openvino.files import describe_ir
from veribench.core.schema import RECIPE_KEYS, Spec, System
from veribench.utils.config import ModelInfo
from veribench.utils.declaration import FileKind
from veribench.utils.planning.refusals import missing_packages

# The precision hints that each kind of device refuses. A CPU takes any, and computes in fp32 if it lacks the type.
UNSUPPORTED_PRECISIONS = {"gpu": ("bf16",), "npu": ("fp32", "bf16")}


class OpenVinoBackend(OnnxBasedBackend):
    """Declares that OpenVINO runs its own IR files, and on request whatever ONNX Runtime runs."""

    title = "OpenVINO"
    packages = ("openvino",)
    worker = "veribench.benchmarks.openvino.harness"
    file_kinds = (FileKind("openvino_ir", (".xml",), rb"(<\?xml[^>]*>)?\s*<net\b", describe_ir, by_ending=True),)
    axes = OnnxBasedBackend.axes | set(RECIPE_KEYS)
    precisions = ("fp32", "fp16", "bf16", "int8")
    devices = ("cpu", "gpu", "npu")
    device_probe = "veribench.benchmarks.openvino.compiled:available_devices"
    device_trial = "veribench.benchmarks.openvino.compiled:compute_on"
    emulates_half = False
    forkable = True

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if spec.precision in UNSUPPORTED_PRECISIONS.get(spec.device_kind, ()):
            return f"OpenVINO's {spec.device_kind} does not compute in {spec.precision}; give --precision fp16 or int8"
        quantizes = spec.precision == "int8" and model.precision != "int8"
        if quantizes and (missing := missing_packages([*self.packages, "nncf"], spec, system)):
            return missing
        return super().skip_reason(spec, model, system)

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["veribench.benchmarks.openvino.compiled"]
