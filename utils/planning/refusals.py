"""Reasons why a cell cannot run, from what backends and loaders declare. Each function returns None if it can."""

from collections.abc import Callable, Iterable

from veribench.core.common.precision import NUMBER_TYPES
from veribench.core.schema import Input, Spec, System
from veribench.core.schema.axes import kind_of_device
from veribench.utils.config import Loader, ModelInfo, Variant, Workload, registry, workload_name
from veribench.utils.declaration import OWN_VARIANTS, BackendDeclaration
from veribench.utils.machine.cpu import has_native_support

# A worker itself imports these, so an environment named by --python must have them.
WORKER_PACKAGES = ("numpy", "pydantic", "psutil", "platformdirs")
PREPARING_PACKAGES = ("filelock", "huggingface-hub", "requests", "pillow", "safetensors")


def missing_packages(packages: Iterable[str], spec: Spec, system: System) -> str | None:
    """Return a message that names the packages that are not installed, and how to install them."""
    missing = [package for package in packages if package not in system.libraries]
    if not missing:
        return None
    pip = f"{spec.python} -m pip" if spec.python else "pip"
    return f"not installed: {', '.join(missing)}. Run `{pip} install {' '.join(missing)}`"


def hardware_refusal(spec: Spec, system: System) -> str | None:
    """Return why the device is absent or lacks the precision. A CPU can always emulate fp16 and bf16."""
    compute = spec.precision_info.compute
    if spec.device == "cpu":
        return NUMBER_TYPES[compute].cpu_refusal
    gpu = next((gpu for gpu in system.gpus if gpu.device == spec.device), None)
    if gpu is None:
        unused = "".join(f". {unused_gpu}".removesuffix(".") for unused_gpu in system.unused_gpus[:1])
        return f"no device {spec.device} here (found: {', '.join([*(g.device for g in system.gpus), 'cpu'])}){unused}"
    is_missing = NUMBER_TYPES[compute].is_gpu_feature and compute not in gpu.precisions
    return f"{gpu.name} has no native {compute}" if is_missing else None


def emulation_message(spec: Spec, system: System) -> str | None:
    """Return a message if the CPU would have to emulate the cell's precision."""
    if spec.device != "cpu":
        return None
    compute = spec.precision_info.compute
    return None if has_native_support(system.cpu, compute) else f"this CPU has no native {compute}"


def device_refusal(backend: BackendDeclaration, device: str) -> str | None:
    """Return a message if the backend does not run on this kind of device."""
    if kind_of_device(device) in backend.devices:
        return None
    return f"{backend.title} has no device {device}; it runs on {', '.join(backend.devices)}"


def precision_refusal(backend: BackendDeclaration, spec: Spec, model: ModelInfo) -> str | None:
    """Return why the backend cannot run the model in the cell's precision."""
    if "precision" not in backend.axes or spec.precision in (*backend.precisions, model.precision, "native"):
        return None
    if not backend.precisions:
        return f"{backend.title} runs {model.label} only as it is, in {model.precision}; leave out --precision"
    others = _titles(lambda other: "precision" in other.axes and spec.precision in other.precisions)
    return f"{spec.precision} is for {others}; {backend.title} runs {', '.join(backend.precisions)}"


def input_refusal(backend: BackendDeclaration, loader: Loader, inputs: Iterable[Input]) -> str | None:
    """Return a message if an input is text or a list of tensors, and the backend takes no such input."""
    for input_ in inputs:
        if input_.dtype == "string" and (loader.is_torch or not backend.takes_text):
            return f"input {input_.name} is text, which {backend.title} is not given here. Wrap the model in a --script"
        if input_.as_list and not loader.is_torch and not backend.takes_lists:
            return f"input {input_.name} is a list of tensors, which {backend.title} does not take"
    return None


def conversion_refusal(spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
    """Return why the model, in the form it was given, cannot get the cell's variant or precision."""
    stored = model.precision or "fp32"
    if model.only_precisions and spec.precision not in model.only_precisions:
        return f"{spec.precision} would not change what {model.label} computes in, so it would be a wrong label"
    precision, name = spec.precision_info, workload_name(spec.use_case, spec.mode)
    is_for_llms = precision.only_for_llms or precision.llm_weights
    if precision.only_for_llms and not workload.is_llm:
        return f"{spec.precision} is for text generation, and is not offered for {name}"
    if precision.is_quantized and not (workload.optimisable or (workload.is_llm and is_for_llms)):
        others = ", which has int8_weights and int8_dynamic" if workload.is_llm else ""
        return f"{spec.precision} is not offered for {name}{others}"
    if workload.is_llm and spec.variant not in ("eager", "compile"):
        return f"{spec.variant} is not offered for {name}, which has eager and compile"
    if spec.variant != "eager" and (refusal := _variant_refusal(spec, model)):
        return refusal
    if stored not in ("fp32", spec.precision):
        kind = "compiled or of mixed types" if stored == "native" else stored
        return f"the file is {kind}, and only fp32 can be converted; leave out --precision"
    return None


def _variant_refusal(spec: Spec, model: ModelInfo) -> str | None:
    loader, name = registry().loaders[model.loader], OWN_VARIANTS if spec.variant_source else spec.variant
    if loader.is_sealed or not loader.is_torch:
        return f"{spec.variant} needs a PyTorch module, which {model.label} is not"
    if name in loader.refuses_variants:
        return f"{spec.variant} needs a plain module: give the model by torch.save or module:callable"
    if name not in registry().backends[spec.framework].variants:
        return f"{spec.variant} is for {_titles(lambda backend: name in backend.variants)}"
    device = registry().variants.get(name, Variant()).device
    return None if device in (None, spec.device_kind) else f"{spec.variant} needs a {device} device"


def _titles(offers: Callable[[BackendDeclaration], bool]) -> str:
    """Return the titles of the backends for which `offers` is true, joined by "and"."""
    return " and ".join(backend.title for backend in registry().backends.values() if offers(backend))
