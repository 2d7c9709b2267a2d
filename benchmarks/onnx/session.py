"""ONNX Runtime sessions that use the provider asked for, or say that they cannot."""

from collections.abc import Mapping
from typing import Any

from veribench.benchmarks.onnx import providers
from veribench.core.environment import thread_count
from veribench.core.errors import Skip
from veribench.core.measure.faults import OUT_OF_MEMORY
from veribench.core.schema import Spec

import numpy as np
import onnxruntime as ort

FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


def prove_fork(device: str) -> None:
    from onnxruntime.datasets import get_example

    session = open_session(get_example("sigmoid.onnx"), Spec(device=device if device.startswith("cuda") else "cpu"))
    session.run(None, {"x": np.zeros((3, 4, 5), np.float32)})


def provider_for(spec: Spec) -> str:
    return spec.provider or providers.default_provider(spec.device_kind, ort.get_available_providers())


def _provider_chain(spec: Spec) -> list[tuple[str, dict[str, str]]]:
    provider = provider_for(spec)
    on_device = {"device_id": str(spec.device_index)}
    cuda = (CUDA, on_device | {"use_tf32": str(int(spec.precision == "tf32"))})  # it defaults to on
    if provider == CUDA:
        return [cuda]
    if provider == TENSORRT:
        return [(TENSORRT, on_device | {"trt_fp16_enable": str(spec.precision == "fp16")}), cuda]
    return [(provider, on_device if providers.device_kind(provider) == "cuda" else {})]


def open_session(path: str, spec: Spec, sizes: Mapping[str, int] | None = None, profile: str | None = None) -> Any:
    """`sizes` fixes named dimensions, which lets the optimiser treat the graph as static."""
    provider = provider_for(spec)
    if provider not in ort.get_available_providers():
        raise Skip(f"this ONNX Runtime has no {provider}")
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count(spec.threads)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    if provider in (CUDA, TENSORRT) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # finds the libraries in NVIDIA's wheels
    try:
        session = ort.InferenceSession(path, options, providers=_provider_chain(spec), enable_fallback=0)
    except RuntimeError as error:  # faults of the model have classes of their own
        if provider == providers.CPU or OUT_OF_MEMORY.search(str(error)):
            raise
        raise Skip(f"{provider} is listed but cannot start: {str(error)[-300:]}") from error
    session.disable_fallback()
    if provider not in session.get_providers():
        raise Skip(f"{provider} is listed but did not load, and ONNX Runtime would have used the CPU; see the log")
    return session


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
