"""The declaration of the ONNX Runtime backend, and the base class for other runtimes that read ONNX."""

from collections.abc import Iterator

from veribench.benchmarks.onnx.files import ORT_SIGNATURE, describe_onnx
from veribench.core.common import providers
from veribench.core.common.errors import did_you_mean
from veribench.core.schema import RECIPE_KEYS, Spec, System
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo, registry
from veribench.utils.declaration import EXPORTABLE_LOADERS, TORCH_DEVICES, FileKind
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.refusals import emulation_message, hardware_refusal, missing_packages, precision_refusal


class OnnxBasedBackend(Backend):
    """The base class for a runtime that reads ONNX. It gets the user's ONNX files, and an export of any torch model."""

    loaders: tuple[str, ...] = (*EXPORTABLE_LOADERS, "onnx")
    variants: tuple[str, ...] = ("eager", "pruned", "pruned_structured")
    precisions: tuple[str, ...] = ("fp32",)

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if registry().loaders[model.loader].is_torch:
            return missing_packages([*self.packages, "torch", "onnx", "onnxscript"], spec, system)
        if model.loader not in OnnxBasedBackend.loaders:
            return None
        # ONNX Runtime gives the outputs that another runtime must match.
        wheel = [] if _has_onnxruntime(system) else ["onnxruntime"]
        return missing_packages([*self.packages, "onnx", *wheel], spec, system)


def _has_onnxruntime(system: System) -> bool:
    """Return whether ONNX Runtime is installed, under any of its package names."""
    return any(providers.is_onnxruntime_build(name, version) for name, version in system.libraries.items())


def _default_provider(device: str, system: System) -> str:
    """Return the execution provider for a device when --provider is not given. It may not be installed."""
    is_amd = any(gpu.device == device and gpu.backend == "rocm" for gpu in system.gpus)
    if is_amd and not {providers.MIGRAPHX, "ROCMExecutionProvider"} & set(system.providers):
        return providers.MIGRAPHX  # not CUDA, which a wheel for NVIDIA's GPUs would list even here
    return providers.default_provider(kind_of_device(device), system.providers)


def _missing_provider_message(provider: str, system: System) -> str:
    """Return why the provider cannot be used, with how to install it or a likely correct spelling."""
    short_names = [name.removesuffix(providers.SUFFIX) for name in (*system.providers, *providers.KNOWN_PROVIDERS)]
    asked, hint = provider.removesuffix(providers.SUFFIX), ""
    if remedy := providers.install_advice(provider, system.libraries):
        hint = f" {remedy}"
    elif asked not in short_names:
        hint = did_you_mean(asked, short_names)
    return f"this ONNX Runtime has no {provider} (it has {', '.join(system.providers) or 'none'}).{hint}"


class OnnxBackend(OnnxBasedBackend):
    """Declares what ONNX Runtime can run, and matches each cell's execution provider with its device."""

    title = "ONNX Runtime"
    wheels = providers.WHEEL_PATTERN
    worker = "veribench.benchmarks.onnx.harness"
    file_kinds = (
        FileKind("ort", (".ort",), ORT_SIGNATURE, "veribench.benchmarks.onnx.ort_format:describe_ort"),
        FileKind("onnx", (".onnx",), b"\x08", describe_onnx, by_ending=True),
    )
    takes_text = takes_lists = True
    axes = Backend.axes | {
        "provider",
        "provider_options",
        "provider_library",
        "inter_op_threads",
        "optimization_level",
        *RECIPE_KEYS,
    }
    precisions = ("fp32", "tf32", "fp16", "int8", "int8_dynamic")
    devices = TORCH_DEVICES
    by_default = True
    forkable = True

    def adapt(self, spec: Spec, model: ModelInfo, system: System, device_named: bool) -> Spec:
        spec = super().adapt(spec, model, system, device_named)
        if not spec.provider:
            return spec
        provider = providers.full_provider_name(spec.provider, system.providers)
        kind, device = providers.device_kind(provider), spec.device
        if not device_named and kind != spec.device_kind:
            # The cell is labelled with the provider's device, never with one that it does not use.
            device = providers.device_of(provider)
        return spec.model_copy(update={"provider": provider, "device": device})

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if not _has_onnxruntime(system):
            wheel = "onnxruntime-gpu" if spec.device_kind == "cuda" else "onnxruntime"
            return missing_packages([wheel, "onnx", "onnxscript"], spec, system)
        if refusal := precision_refusal(self, spec, model):
            return refusal
        provider = spec.provider or _default_provider(spec.device, system)
        if provider not in system.providers and not (spec.runtime and spec.runtime.provider_library):
            return _missing_provider_message(provider, system)
        on_the_cpu = provider == providers.OPENVINO and spec.provider_settings().get("device_type", "CPU") == "CPU"
        if on_the_cpu and (slow := emulation_message(spec.model_copy(update={"device": "cpu"}), system)):
            return f"{slow}, so OpenVINO would compute in fp32"
        kind = providers.device_kind(provider)
        if kind != spec.device_kind and spec.device_kind in providers.PROVIDERS_BY_DEVICE:
            return f"{provider} does not run on {spec.device}; leave out --device"
        if spec.precision == "tf32" and provider != "CUDAExecutionProvider":
            return "tf32 needs the CUDA provider and a GPU from Ampere on"
        if kind and (refusal := hardware_refusal(spec, system)):
            return f"{provider}: {refusal}"
        return super().skip_reason(spec, model, system)

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["veribench.benchmarks.onnx.session"]

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        if not _has_onnxruntime(system):
            wheel = "onnxruntime-gpu" if any(gpu.backend == "cuda" for gpu in system.gpus) else "onnxruntime"
            yield Diagnosis(
                runtime=self.title,
                state="absent",
                detail="not installed",
                remedy=f"Run `pip install {wheel} onnx onnxscript`",
            )
            return
        gpu_providers = [_default_provider(gpu.device, system) for gpu in system.gpus]
        for provider in dict.fromkeys([providers.CPU, *gpu_providers, *system.providers]):
            kind, runtime = providers.device_kind(provider), f"{self.title}, {provider.removesuffix(providers.SUFFIX)}"
            devices = [gpu.device for gpu in system.gpus if kind_of_device(gpu.device) == kind]
            if provider not in system.providers:
                remedy = providers.install_advice(provider, system.libraries)
                yield Diagnosis(
                    runtime=runtime, device=devices[0], state="absent", detail="this wheel lacks it", remedy=remedy
                )
            elif kind not in (None, "cpu") and not devices:
                yield Diagnosis(runtime=runtime, state="absent", detail="there is no GPU that it could use")
            elif provider != providers.AZURE:
                for device in devices or [providers.device_of(provider)]:
                    diagnosis = self.try_device(
                        device, python, "veribench.benchmarks.onnx.session:compute_on", provider, device
                    )
                    yield diagnosis.model_copy(update={"runtime": runtime})
