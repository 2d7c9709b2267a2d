"""The declaration of the PyTorch backend, which the planner reads without importing torch."""

import re
from collections.abc import Iterator

from veribench.benchmarks.pytorch.files import FILE_KINDS
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema import RECIPE_KEYS, Spec, System
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo, registry
from veribench.utils.declaration import EXPORTABLE_LOADERS, OWN_VARIANTS, TORCH_DEVICES
from veribench.utils.machine.toolchain import compile_refusal
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.refusals import hardware_refusal, missing_packages

MIN_TORCHAO = (0, 18)  # Earlier ones turn TF32 on for the whole process, and lack the int4 kernel for CPUs.
MIN_FP8_CAPABILITY = 8.9
AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")


def is_recent_torchao(version: str | None) -> bool:
    """Return whether this version of torchao is one that Veribench can use."""
    return tuple(map(int, re.findall(r"\d+", version or "")[:2])) >= MIN_TORCHAO


def _torchao_refusal(spec: Spec, system: System) -> str | None:
    """Return why torchao cannot give a language model the cell's precision on its device."""
    if gpu := next((gpu for gpu in system.gpus if gpu.device == spec.device), None):
        if spec.device_kind != "cuda":
            return f"{spec.precision} runs on a CPU, or on an NVIDIA or AMD GPU"
        if "bf16" not in gpu.precisions:
            return f"{spec.precision} needs bf16 on a GPU, which {gpu.name} lacks"
        capability = gpu.capability or "0"
        has_fp8 = (
            capability.startswith(AMD_WITH_FP8) if gpu.backend == "rocm" else float(capability) >= MIN_FP8_CAPABILITY
        )
        if spec.precision_info.compute == "fp8" and not has_fp8:
            return f"{gpu.name} has no native fp8"
    version = system.libraries.get("torchao")
    if version and not is_recent_torchao(version):
        return f"{spec.precision} needs torchao 0.18 or later, and this is {version}"
    return missing_packages(["torchao"], spec, system)


class PyTorchBackend(Backend):
    """Declares what PyTorch can run, and refuses the cells that it cannot."""

    title = "PyTorch"
    packages = ("torch",)
    worker = "veribench.benchmarks.pytorch.harness"
    # These have no task, and their code for PyTorch is a module of their own.
    workloads = {
        name: f"veribench.benchmarks.pytorch.{name}"
        for name in ("text_generation", "speech_recognition", "image_generation", "training", "kernels")
    }
    params = {"image_generation": {"cpu_offload": False}, "kernels": {"peer": "count"}}
    loaders = (*EXPORTABLE_LOADERS, "torchscript", "aoti", "diffusers", "kernels")
    file_kinds = FILE_KINDS
    axes = Backend.axes | {"compile", "kernels_from", *RECIPE_KEYS}
    variants = ("eager", "channels_last", "compile", "aot", "cuda_graph", "pruned", "pruned_structured", OWN_VARIANTS)
    precisions = tuple(name for name, precision in PRECISIONS.items() if not precision.is_gguf)
    devices = TORCH_DEVICES
    by_default = True
    forkable = True

    def axes_for(self, model: ModelInfo) -> frozenset[str]:
        uses_transformers = "transformers" in registry().loaders[model.loader].requires
        axes = self.axes if uses_transformers else self.axes - {"kernels_from"}
        return axes - set(RECIPE_KEYS) if model.use_case == "text_generation" else axes  # torchao has no such recipe

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        precision = spec.precision_info
        if spec.params.get("cpu_offload") and spec.device == "cpu":
            return "--cpu_offload moves weights between a GPU and the CPU, so it needs a GPU"
        if spec.use_case == "text_generation" and precision.llm_weights:
            if refusal := hardware_refusal(spec, system) or _torchao_refusal(spec, system):
                return refusal
        elif spec.is_int8 and spec.device != "cpu":
            return "PyTorch's int8 runs only on the CPU: add --device cpu, or use ONNX Runtime with TensorRT"
        if spec.variant == "aot" and (precision.is_quantized or precision.autocast):
            return f"an AOTInductor package cannot be made in {spec.precision}"
        if precision.is_quantized and model.precision != "int8" and registry().loaders[model.loader].is_traced:
            return "PyTorch quantizes only plain modules: give the model by torch.save or module:callable"
        if "peer" in spec.params and spec.device_kind != "cuda":
            return "--peer times a copy from one GPU to another, so it needs a cuda device"
        return (
            missing_packages(self.packages, spec, system)
            or hardware_refusal(spec, system)
            or compile_refusal(spec, system)
        )

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        for device in ["cpu", *(gpu.device for gpu in system.gpus)]:
            yield self.try_device(device, python, "veribench.utils.machine.torch_gpus:check_device_computes", device)
            for variant in ("compile", "aot"):
                if refusal := compile_refusal(Spec(device=device, variant=variant), system):
                    cause, _, remedy = refusal.partition(". ")
                    yield Diagnosis(runtime=self.title, device=device, state="limited", detail=cause, remedy=remedy)
        for gpu in system.unused_gpus:
            yield Diagnosis(runtime=self.title, device=gpu.name, state="fails", detail=gpu.cause, remedy=gpu.remedy)

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        # Counting multiply-adds imports the compiler's front end, which takes a second.
        return ["veribench.core.worker.torch_runtime", "torch._dynamo", *loader_imports]
