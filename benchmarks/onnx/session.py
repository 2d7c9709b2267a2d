"""Opens and calls ONNX Runtime sessions. A session uses the provider that was asked for, or the cell is a SKIP."""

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
from veribench.core.schema.replies import TrialNotPossible
from veribench.core.worker.arrays import arrays
from veribench.core.worker.faults import OUT_OF_MEMORY

import numpy as np
import onnxruntime as ort

FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
BINDABLE = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
CUDA = "CUDAExecutionProvider"
TENSORRT = tensorrt.PROVIDER
# The providers that have a thread pool of their own, each with the option that sets its size.
THREAD_OPTIONS = {providers.OPENVINO: "num_of_threads", "XnnpackExecutionProvider": "intra_op_num_threads"}


def prove_fork(device: str) -> None:
    """Run a tiny model, which shows that ONNX Runtime works in a forked process."""
    _run_example(Spec(device=device if device.startswith("cuda") else "cpu"))


def _run_example(spec: Spec) -> tuple[Any, bool]:
    """Run ONNX Runtime's example model, a sigmoid. Return its session, and whether its answer is right."""
    from onnxruntime.datasets import get_example

    session = open_session(get_example("sigmoid.onnx"), spec)
    rows = np.linspace(-3, 3, 60, dtype=np.float32).reshape(3, 4, 5)
    return session, np.allclose(session.run(None, {"x": rows})[0], 1 / (1 + np.exp(-rows)), atol=0.01)


def provider_for(spec: Spec) -> str:
    """Return the cell's execution provider: the one that was asked for, or the default for its device."""
    return spec.provider or providers.default_provider(spec.device_kind, ort.get_available_providers())


def provider_chain(spec: Spec, path: str) -> list[tuple[str, dict[str, str]]]:
    """Return the cell's provider and any fallback for it, each with its options. The user's options override ours."""
    provider, on_device = provider_for(spec), {"device_id": str(spec.device_index)}
    user_options = spec.provider_settings()
    cuda_options = on_device | {"use_tf32": str(int(spec.precision == "tf32"))}  # TF32 is on by default
    defaults = on_device if providers.device_kind(provider) == "cuda" else {}
    if provider == CUDA:
        defaults = cuda_options
    elif provider == TENSORRT:
        defaults |= {"trt_fp16_enable": str(spec.precision == "fp16"), "trt_int8_enable": str(spec.precision == "int8")}
        if spec.precision != "tf32":
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT allows TF32, and the provider has no option for it
    elif provider == "CoreMLExecutionProvider":  # left alone, it may choose fp16 on the Neural Engine
        defaults = {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}
    elif provider == vitis.PROVIDER:
        defaults = vitis.options_for(path)
    elif (
        provider == "DmlExecutionProvider" and "device_id" not in user_options
    ):  # the first adapter is often integrated
        defaults = {"performance_preference": "high_performance"}
    elif (
        provider == providers.OPENVINO
        and user_options.get("device_type", "").startswith("GPU")
        and spec.precision == "fp32"
    ):
        defaults = {"precision": "FP32"}  # there it would choose fp16
    if (option := THREAD_OPTIONS.get(provider)) and not plugin_providers.library_for(provider, spec):
        defaults[option] = str(thread_count(spec.threads))
    fallback = [(CUDA, cuda_options)] if provider == TENSORRT else []
    return [(provider, defaults | user_options), *fallback]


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
    """Load the provider's libraries and start its device, so that neither counts as the model's load time or memory."""
    provider = provider_for(spec)
    if provider == TENSORRT:
        _preload(provider)
        spec = Spec(device=spec.device, provider=CUDA)
    elif provider in (providers.CPU, vitis.PROVIDER):  # Vitis would compile the example, and overwrite its report
        return
    with contextlib.suppress(Exception):  # the cell's own session reports what is wrong
        _run_example(spec)


def session_threads(session: Any, spec: Spec, path: str) -> int | None:
    """Return how many threads the session computes with, or None for a plugin provider, which does not say."""
    provider, options = provider_chain(spec, path)[0]
    if plugin_providers.library_for(provider, spec):
        return None
    return int(options.get(THREAD_OPTIONS.get(provider, "")) or session.get_session_options().intra_op_num_threads)


def compute_on(provider: str, device: str) -> str | None:
    """Raise unless the provider takes a small graph and gets it right. Return the device's name, if it is known."""
    spec = Spec(device=device, provider=provider)
    session, is_right = _run_example(spec)
    if not is_right:
        raise Failure("its answer is wrong")
    if provider not in (nodes_by_provider(session) or [provider]):
        raise TrialNotPossible("it starts, but leaves a small graph to the CPU. Try it on your model")
    return plugin_providers.device_name(spec)


def _preload(provider: str) -> None:
    if provider in (CUDA, TENSORRT) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # finds the libraries in NVIDIA's wheels
    if provider == TENSORRT:
        tensorrt.preload()


def open_session(
    path: str, spec: Spec, sizes: Mapping[str, int] | None = None, profile: str | None = None, save_as: str = ""
) -> Any:
    """Return a session for the model on the cell's provider. Raise Skip if that provider cannot be used.

    `sizes` fixes named axes, which lets the optimiser treat the graph as static. `profile` turns on profiling, and is
    the start of its file's path. `save_as` is where to save the optimised graph.
    """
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
        raise Skip(
            f"{provider} is listed but cannot start: {str(error)[-300:].strip()}{_loading_advice(provider)}"
        ) from error
    session.disable_fallback()
    if provider not in session.get_providers():
        advice = _loading_advice(provider)
        raise Skip(f"{provider} is listed but did not load, and ONNX Runtime would have used the CPU{advice}")
    return session


def _loading_advice(provider: str) -> str:
    if provider not in (CUDA, TENSORRT):
        return ". The cause is in the cell's file under logs/"
    cuda = getattr(ort, "cuda_version", "")
    libraries = 'the libraries of `pip install "onnxruntime-gpu[cuda,cudnn]"`'
    older = '. With a driver before 580, install "onnxruntime-gpu<1.27"' if cuda.startswith("13") else ""
    return f". It needs a driver for CUDA {cuda}, and {libraries}{older}"


def nodes_by_provider(session: Any) -> dict[str, int] | None:
    """Return how many nodes each provider took, or None if this ONNX Runtime is too old to say."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    nodes: dict[str, int] = {}
    for subgraph in session.get_provider_graph_assignment_info():
        nodes[subgraph.ep_name] = nodes.get(subgraph.ep_name, 0) + len(subgraph.get_nodes())
    return nodes or None


def io_device(spec: Spec) -> tuple[str, int]:
    """Return the kind and index of the device that holds the inputs and outputs.

    Providers other than CUDA and TensorRT take them from the host, so their copies are timed.
    """
    return ("cuda", spec.device_index) if provider_for(spec) in (CUDA, TENSORRT) else ("cpu", 0)


def _bind_inputs(session: Any, inputs: Mapping[str, np.ndarray], spec: Spec) -> Any:
    """Return an IO binding that keeps inputs and outputs on the device, so that no copy is timed."""
    memory = io_device(spec)
    binding = session.io_binding()
    binding.kept_alive = []  # the binding holds only pointers
    for expected in session.get_inputs():
        rows = inputs[expected.name].astype(FLOATS.get(expected.type, inputs[expected.name].dtype))
        binding.kept_alive.append(ort.OrtValue.ortvalue_from_numpy(rows, *memory))
        binding.bind_ortvalue_input(expected.name, binding.kept_alive[-1])
    for output in session.get_outputs():
        binding.bind_output(output.name, *memory)
    binding.synchronize_inputs()
    return binding


def bind_outputs_to_torch(session: Any, binding: Any, spec: Spec) -> list[Any]:
    """Return torch tensors that the model writes its outputs into, so that postprocessing can stay on the device."""
    import torch

    memory, index = io_device(spec)
    session.run_with_iobinding(binding)  # to learn the outputs' shapes and types
    tensors = []
    for output, example in zip(session.get_outputs(), binding.copy_outputs_to_cpu(), strict=True):
        tensors.append(torch.from_numpy(example).to(torch.device(memory, index), copy=True))
        binding.bind_output(output.name, memory, index, example.dtype.type, example.shape, tensors[-1].data_ptr())
    return tensors


def feed(session: Any, inputs: Mapping[str, np.ndarray], spec: Spec) -> Any:
    """Return the inputs for `run_session`: an IO binding, or a plain dict if strings or sequences rule that out."""
    if not all(BINDABLE.fullmatch(arg.type) for arg in (*session.get_inputs(), *session.get_outputs())):
        return feed_dict(session, inputs)
    binding = _bind_inputs(session, inputs, spec)
    # A binding keeps its first output buffers, which an output of another size would not fit.
    is_static = all(isinstance(size, int) for output in session.get_outputs() for size in output.shape or [None])
    binding.rebinds = [] if is_static else [(output.name, *io_device(spec)) for output in session.get_outputs()]
    return binding


def feed_dict(session: Any, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the inputs as `session.run` takes them, in the types that the graph expects."""

    def value(expected: Any, rows: np.ndarray) -> Any:
        if "seq(" in expected.type and rows.ndim:
            return [np.asarray(row) for row in rows]
        return rows.item() if rows.dtype == object else rows.astype(FLOATS.get(expected.type, rows.dtype))

    return {expected.name: value(expected, inputs[expected.name]) for expected in session.get_inputs()}


def run_session(session: Any, fed: Any) -> Any:
    """Run the session on what `feed` returned. This is the timed call. Give its result to `output_arrays`."""
    if isinstance(fed, dict):
        return session.run(None, fed)
    for output in getattr(fed, "rebinds", ()):
        fed.bind_output(*output)
    session.run_with_iobinding(fed)
    return fed


def output_arrays(result: Any) -> list[np.ndarray]:
    """Return the result of `run_session` as NumPy arrays on the host."""
    return arrays(result if isinstance(result, list) else result.copy_outputs_to_cpu())
