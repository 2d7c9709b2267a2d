"""Planning for ONNX Runtime."""

from veribench.benchmarks.onnx import providers
from veribench.core.errors import UsageError, suggestion
from veribench.core.schema import RuntimeOptions, Spec, System
from veribench.utils.backend import Backend, hardware_refusal, missing_packages
from veribench.utils.config import ModelInfo


class OnnxBackend(Backend):
    axes = Backend.axes | {"provider", "provider_options", "provider_library", "inter_op_threads", "optimization_level"}
    precisions = ("fp32", "tf32", "fp16", "int8", "int8_dynamic")

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        if not spec.provider:
            return spec
        name, _, given = spec.provider.partition(":")
        if given:
            if not all("=" in pair for pair in given.split(",")):
                raise UsageError(f"--provider {spec.provider} is not of the form NAME:option=value,option=value.")
            options = {"provider_options": dict(pair.split("=", 1) for pair in given.split(","))}
            spec = spec.model_copy(update={"runtime": (spec.runtime or RuntimeOptions()).model_copy(update=options)})
        provider = providers.full_name(name)
        kind, device = providers.device_kind(provider), spec.device
        if not device_named and kind != spec.device_kind:
            # The cell is labelled with the provider's device, never with one that it does not use.
            device = "cuda:0" if kind == "cuda" else kind or provider.removesuffix(providers.SUFFIX).lower()
        return spec.model_copy(update={"provider": provider, "device": device})

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if not any(name.startswith("onnxruntime") for name in system.libraries):
            wheel = "onnxruntime-gpu" if spec.device_kind == "cuda" else "onnxruntime"
            return missing_packages([wheel, "onnx", "onnxscript"], spec, system)
        if spec.precision not in (*self.precisions, model.precision):
            return f"{spec.precision} is for PyTorch; ONNX Runtime runs {', '.join(self.precisions)}"
        provider = spec.provider or providers.default_provider(spec.device_kind, system.providers)
        if provider not in system.providers and not (spec.runtime and spec.runtime.provider_library):
            short = [name.removesuffix(providers.SUFFIX) for name in (*system.providers, *providers.KNOWN)]
            asked = provider.removesuffix(providers.SUFFIX)
            hint = "" if asked in short else suggestion(asked, short)
            return f"this ONNX Runtime has no {provider} (it has {', '.join(system.providers) or 'none'}).{hint}"
        kind = providers.device_kind(provider)
        if kind != spec.device_kind and spec.device_kind in providers.BY_DEVICE:
            return f"{provider} does not run on {spec.device}; leave out --device"
        if spec.precision == "tf32" and provider != "CUDAExecutionProvider":
            return "tf32 needs the CUDA provider and a GPU from Ampere on"
        refusal = hardware_refusal(spec, system) if kind else None
        needs = ["onnx"] if model.loader == "onnx" else ["torch", "onnx", "onnxscript"]
        return (refusal and f"{provider}: {refusal}") or missing_packages(needs, spec, system)

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["veribench.benchmarks.onnx.session"]
