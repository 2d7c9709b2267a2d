"""Planning for ONNX Runtime."""

from collections.abc import Iterator

from veribench.benchmarks.onnx.files import ORT_SIGNATURE, describe_onnx
from veribench.core.common import providers
from veribench.core.common.errors import suggestion
from veribench.core.schema import RECIPE_KEYS, Spec, System
from veribench.core.schema.axes import kind_of_device
from veribench.core.schema.replies import Diagnosis
from veribench.utils.config import ModelInfo, registry
from veribench.utils.declaration import EXPORTABLE_LOADERS, TORCH_DEVICES, FileKind
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.refusals import emulation, hardware_refusal, missing_packages, precision_refusal

WHEELS = providers.WHEELS


class OnnxBasedBackend(Backend):
    """For a runtime that reads ONNX: it gets the user's ONNX files, and an export of any torch model."""

    loaders: tuple[str, ...] = (*EXPORTABLE_LOADERS, "onnx")
    variants: tuple[str, ...] = ("eager", "pruned", "pruned_structured")
    precisions: tuple[str, ...] = ("fp32",)

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if registry().loaders[model.loader].is_torch:
            return missing_packages([*self.packages, "torch", "onnx", "onnxscript"], spec, system)
        if model.loader not in OnnxBasedBackend.loaders:
            return None
        # ONNX Runtime gives the outputs that another runtime must match.
        wheel = [] if _has_a_wheel(system) else ["onnxruntime"]
        return missing_packages([*self.packages, "onnx", *wheel], spec, system)


def _has_a_wheel(system: System) -> bool:
    return any(providers.is_a_wheel(*each) for each in system.libraries.items())


def _default_provider(device: str, system: System) -> str:
    is_amd = any(gpu.device == device and gpu.backend == "rocm" for gpu in system.gpus)
    if is_amd and not {providers.MIGRAPHX, "ROCMExecutionProvider"} & set(system.providers):
        return providers.MIGRAPHX  # though a wheel for NVIDIA's cards lists CUDA
    return providers.default_provider(kind_of_device(device), system.providers)


class OnnxBackend(OnnxBasedBackend):
    title = "ONNX Runtime"
    wheels = WHEELS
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
        provider = providers.full_name(spec.provider, system.providers)
        kind, device = providers.device_kind(provider), spec.device
        if not device_named and kind != spec.device_kind:
            # The cell is labelled with the provider's device, never with one that it does not use.
            device = providers.device_of(provider)
        return spec.model_copy(update={"provider": provider, "device": device})

    def skip_reason(self, spec: Spec, model: ModelInfo, system: System) -> str | None:
        if not _has_a_wheel(system):
            wheel = "onnxruntime-gpu" if spec.device_kind == "cuda" else "onnxruntime"
            return missing_packages([wheel, "onnx", "onnxscript"], spec, system)
        if refusal := precision_refusal(self, spec, model):
            return refusal
        provider = spec.provider or _default_provider(spec.device, system)
        if provider not in system.providers and not (spec.runtime and spec.runtime.provider_library):
            short = [name.removesuffix(providers.SUFFIX) for name in (*system.providers, *providers.KNOWN)]
            asked = provider.removesuffix(providers.SUFFIX)
            remedy = providers.how_to_get(provider, system.libraries)
            hint = f" {remedy}" if remedy else "" if asked in short else suggestion(asked, short)
            return f"this ONNX Runtime has no {provider} (it has {', '.join(system.providers) or 'none'}).{hint}"
        on_the_cpu = provider == providers.OPENVINO and spec.provider_settings().get("device_type", "CPU") == "CPU"
        if on_the_cpu and (slow := emulation(spec.model_copy(update={"device": "cpu"}), system)):
            return f"{slow}, so OpenVINO would compute in fp32"
        kind = providers.device_kind(provider)
        if kind != spec.device_kind and spec.device_kind in providers.BY_DEVICE:
            return f"{provider} does not run on {spec.device}; leave out --device"
        if spec.precision == "tf32" and provider != "CUDAExecutionProvider":
            return "tf32 needs the CUDA provider and a GPU from Ampere on"
        refusal = hardware_refusal(spec, system) if kind else None
        return (refusal and f"{provider}: {refusal}") or super().skip_reason(spec, model, system)

    def imports(self, spec: Spec, loader_imports: list[str]) -> list[str]:
        return ["veribench.benchmarks.onnx.session"]

    def diagnose(self, system: System, python: str | None, server: str | None) -> Iterator[Diagnosis]:
        if not _has_a_wheel(system):
            wheel = "onnxruntime-gpu" if any(gpu.backend == "cuda" for gpu in system.gpus) else "onnxruntime"
            yield Diagnosis(
                runtime=self.title,
                state="absent",
                detail="not installed",
                remedy=f"Run `pip install {wheel} onnx onnxscript`",
            )
            return
        wanted = [_default_provider(gpu.device, system) for gpu in system.gpus]
        for provider in dict.fromkeys([providers.CPU, *wanted, *system.providers]):
            kind, runtime = providers.device_kind(provider), f"{self.title}, {provider.removesuffix(providers.SUFFIX)}"
            devices = [gpu.device for gpu in system.gpus if kind_of_device(gpu.device) == kind]
            if provider not in system.providers:
                remedy = providers.how_to_get(provider, system.libraries)
                yield Diagnosis(
                    runtime=runtime, device=devices[0], state="absent", detail="this wheel lacks it", remedy=remedy
                )
            elif kind not in (None, "cpu") and not devices:
                yield Diagnosis(runtime=runtime, state="absent", detail="there is no GPU that it could use")
            elif provider != "AzureExecutionProvider":  # which only calls a remote service
                for device in devices or [providers.device_of(provider)]:
                    found = self.tried(device, python, "veribench.benchmarks.onnx.session:compute_on", provider, device)
                    yield found.model_copy(update={"runtime": runtime})
