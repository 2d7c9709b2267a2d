"""ONNX Runtime sessions that use the provider asked for, or say that they cannot."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veribench.benchmarks.onnx import plugin_providers, tensorrt, vitis
from veribench.benchmarks.onnx.files import is_ort_format
from veribench.core.common import providers
from veribench.core.common.errors import Failure, Skip
from veribench.core.process.environment import thread_count
from veribench.core.schema import RuntimeOptions, Spec
from veribench.core.schema.replies import Untried
from veribench.core.worker.arrays import arrays
from veribench.core.worker.faults import OUT_OF_MEMORY

import numpy as np
import onnxruntime as ort

FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
BINDABLE = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
CUDA = "CUDAExecutionProvider"
TENSORRT = tensorrt.PROVIDER
# These compute in a pool of their own, each with the option that sizes it.
OWN_THREADS = {providers.OPENVINO: "num_of_threads", "XnnpackExecutionProvider": "intra_op_num_threads"}


def prove_fork(device: str) -> None:
    from onnxruntime.datasets import get_example

    session = open_session(get_example("sigmoid.onnx"), Spec(device=device if device.startswith("cuda") else "cpu"))
    session.run(None, {"x": np.zeros((3, 4, 5), np.float32)})


def provider_for(spec: Spec) -> str:
    return spec.provider or providers.default_provider(spec.device_kind, ort.get_available_providers())


def provider_chain(spec: Spec, path: str) -> list[tuple[str, dict[str, str]]]:
    """The provider with its options, the user's on top of ours, and the one that backs it up."""
    provider, on_device = provider_for(spec), {"device_id": str(spec.device_index)}
    theirs = spec.provider_settings()
    cuda = on_device | {"use_tf32": str(int(spec.precision == "tf32"))}  # it defaults to on
    ours = on_device if providers.device_kind(provider) == "cuda" else {}
    if provider == CUDA:
        ours = cuda
    elif provider == TENSORRT:
        ours |= {"trt_fp16_enable": str(spec.precision == "fp16"), "trt_int8_enable": str(spec.precision == "int8")}
        if spec.precision != "tf32":
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT allows TF32, and the provider has no option for it
    elif provider == "CoreMLExecutionProvider":  # left alone, it may choose fp16 on the Neural Engine
        ours = {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}
    elif provider == vitis.PROVIDER:
        ours = vitis.options_for(path)
    elif provider == "DmlExecutionProvider" and "device_id" not in theirs:  # the first adapter is often integrated
        ours = {"performance_preference": "high_performance"}
    elif (
        provider == providers.OPENVINO and theirs.get("device_type", "").startswith("GPU") and spec.precision == "fp32"
    ):
        ours = {"precision": "FP32"}  # there it would choose fp16
    if (option := OWN_THREADS.get(provider)) and not plugin_providers.library_for(provider, spec):
        ours[option] = str(thread_count(spec.threads))
    backup = [(CUDA, cuda)] if provider == TENSORRT else []
    return [(provider, ours | theirs), *backup]


def _session_options(spec: Spec) -> Any:
    options, asked = ort.SessionOptions(), spec.runtime or RuntimeOptions()
    options.intra_op_num_threads = thread_count(spec.threads)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if asked.inter_op_threads:
        options.inter_op_num_threads, options.execution_mode = asked.inter_op_threads, ort.ExecutionMode.ORT_PARALLEL
    if level := asked.optimization_level:
        name = "ORT_DISABLE_ALL" if level == "disable" else f"ORT_ENABLE_{level.upper()}"
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, name)
    options.enable_mem_pattern = provider_for(spec) != "DmlExecutionProvider"  # DirectML refuses it
    return options


def start_device(spec: Spec) -> None:
    """Loads the provider's libraries and starts its device, which are no part of a model's load time or memory."""
    from onnxruntime.datasets import get_example

    if (provider := provider_for(spec)) == TENSORRT:
        _preload(provider)
        spec = Spec(device=spec.device, provider=CUDA)
    elif provider in (providers.CPU, vitis.PROVIDER):  # which would compile it, and overwrite its report
        return
    with contextlib.suppress(Exception):  # the cell's own session tells what is wrong
        open_session(get_example("sigmoid.onnx"), spec).run(None, {"x": np.zeros((3, 4, 5), np.float32)})


def threads_of(session: Any, spec: Spec, path: str) -> int | None:
    """None for a plugin, whose pool is its own affair."""
    provider, options = provider_chain(spec, path)[0]
    if plugin_providers.library_for(provider, spec):
        return None
    return int(options.get(OWN_THREADS.get(provider, "")) or session.get_session_options().intra_op_num_threads)


def compute_on(provider: str, device: str) -> str | None:
    """Raises unless the provider takes a small graph and gets it right. Returns its device's name, if it tells."""
    from onnxruntime.datasets import get_example

    spec, rows = Spec(device=device, provider=provider), np.linspace(-3, 3, 60, dtype=np.float32).reshape(3, 4, 5)
    session = open_session(get_example("sigmoid.onnx"), spec)
    if not np.allclose(session.run(None, {"x": rows})[0], 1 / (1 + np.exp(-rows)), atol=0.01):
        raise Failure("its answer is wrong")
    if provider not in (placement(session) or [provider]):
        raise Untried("it starts, but leaves a small graph to the CPU. Try it on your model")
    return plugin_providers.device_name(spec)


def _preload(provider: str) -> None:
    if provider in (CUDA, TENSORRT) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # finds the libraries in NVIDIA's wheels
    if provider == TENSORRT:
        tensorrt.preload()


def open_session(
    path: str, spec: Spec, sizes: Mapping[str, int] | None = None, profile: str | None = None, save_as: str = ""
) -> Any:
    """`sizes` fixes named dimensions, which lets the optimiser treat the graph as static."""
    provider, options, chain = provider_for(spec), _session_options(spec), provider_chain(spec, path)
    if library := plugin_providers.library_for(provider, spec):
        options.add_provider_for_devices([plugin_providers.device_for(provider, library, chain[0][1])], chain[0][1])
        chain = []
    elif provider not in ort.get_available_providers():
        raise Skip(f"this ONNX Runtime has no {provider}")
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    if is_ort_format(Path(path)):  # whatever it is called
        options.add_session_config_entry("session.load_model_format", "ORT")
    options.optimized_model_filepath = save_as
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    _preload(provider)
    if provider == TENSORRT and chain:
        chain[0] = provider, tensorrt.cache_options(path, {**chain[0][1], **(sizes or {})}) | chain[0][1]
    try:
        session = ort.InferenceSession(path, options, providers=chain or None, enable_fallback=0)
    except RuntimeError as error:  # faults of the model have classes of their own
        if provider == providers.CPU or OUT_OF_MEMORY.search(str(error)):
            raise
        raise Skip(f"{provider} is listed but cannot start: {str(error)[-300:].strip()}{_advice(provider)}") from error
    session.disable_fallback()
    if provider not in session.get_providers():
        raise Skip(
            f"{provider} is listed but did not load, and ONNX Runtime would have used the CPU{_advice(provider)}"
        )
    return session


def _advice(provider: str) -> str:
    if provider not in (CUDA, TENSORRT):
        return ". The cause is in the cell's file under logs/"
    cuda = getattr(ort, "cuda_version", "")
    libraries = 'the libraries of `pip install "onnxruntime-gpu[cuda,cudnn]"`'
    older = '. With a driver before 580, install "onnxruntime-gpu<1.27"' if cuda.startswith("13") else ""
    return f". It needs a driver for CUDA {cuda}, and {libraries}{older}"


def placement(session: Any) -> dict[str, int] | None:
    """How many nodes each provider took. None on wheels too old to tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    nodes: dict[str, int] = {}
    for subgraph in session.get_provider_graph_assignment_info():
        nodes[subgraph.ep_name] = nodes.get(subgraph.ep_name, 0) + len(subgraph.get_nodes())
    return nodes or None


def memory_of(spec: Spec) -> tuple[str, int]:
    """Where inputs and outputs live. Other providers take them from the host, and their copies are timed."""
    return ("cuda", spec.device_index) if provider_for(spec) in (CUDA, TENSORRT) else ("cpu", 0)


def bind(session: Any, inputs: Mapping[str, np.ndarray], spec: Spec) -> Any:
    """Inputs and outputs stay on the device, so that no copy is timed."""
    where = memory_of(spec)
    binding = session.io_binding()
    binding.kept_alive = []  # the binding holds only pointers
    for expected in session.get_inputs():
        rows = inputs[expected.name].astype(FLOATS.get(expected.type, inputs[expected.name].dtype))
        binding.kept_alive.append(ort.OrtValue.ortvalue_from_numpy(rows, *where))
        binding.bind_ortvalue_input(expected.name, binding.kept_alive[-1])
    for output in session.get_outputs():
        binding.bind_output(output.name, *where)
    binding.synchronize_inputs()
    return binding


def bind_outputs_to_torch(session: Any, binding: Any, spec: Spec) -> list[Any]:
    """Return torch tensors that the model writes its outputs into, so that postprocessing can stay on the device."""
    import torch

    memory, index = memory_of(spec)
    session.run_with_iobinding(binding)  # to learn the outputs' shapes and types
    tensors = []
    for output, example in zip(session.get_outputs(), binding.copy_outputs_to_cpu(), strict=True):
        tensors.append(torch.from_numpy(example).to(torch.device(memory, index), copy=True))
        binding.bind_output(output.name, memory, index, example.dtype.type, example.shape, tensors[-1].data_ptr())
    return tensors


def feed(session: Any, inputs: Mapping[str, np.ndarray], spec: Spec) -> Any:
    """What `call` takes. Strings and sequences cannot be bound, so a model with those gets a plain feed."""
    if not all(BINDABLE.fullmatch(each.type) for each in (*session.get_inputs(), *session.get_outputs())):
        return plain_feed(session, inputs)
    binding = bind(session, inputs, spec)
    # A binding keeps its first output buffers, which an output of another size would not fit.
    is_static = all(isinstance(size, int) for output in session.get_outputs() for size in output.shape or [None])
    binding.rebinds = [] if is_static else [(output.name, *memory_of(spec)) for output in session.get_outputs()]
    return binding


def plain_feed(session: Any, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    def value(expected: Any, rows: np.ndarray) -> Any:
        if "seq(" in expected.type and rows.ndim:
            return [np.asarray(row) for row in rows]
        return rows.item() if rows.dtype == object else rows.astype(FLOATS.get(expected.type, rows.dtype))

    return {expected.name: value(expected, inputs[expected.name]) for expected in session.get_inputs()}


def call(session: Any, fed: Any) -> Any:
    if isinstance(fed, dict):
        return session.run(None, fed)
    for output in getattr(fed, "rebinds", ()):
        fed.bind_output(*output)
    session.run_with_iobinding(fed)
    return fed


def outputs_of(called: Any) -> list[np.ndarray]:
    return arrays(called if isinstance(called, list) else called.copy_outputs_to_cpu())
