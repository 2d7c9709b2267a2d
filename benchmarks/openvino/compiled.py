"""Reads and compiles OpenVINO models, always for the one device that was asked for."""

import contextlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import Arrays
from veribench.core.common.errors import Failure, Skip
from veribench.core.process.environment import thread_count, usable_cores
from veribench.core.schema import Spec
from veribench.core.worker.faults import OUT_OF_MEMORY

import numpy as np
import openvino as ov

PRECISION_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


@cache
def core() -> Any:
    """Return the process's one OpenVINO `Core`."""
    return ov.Core()


def veribench_device_name(device: str) -> str:
    """Return Veribench's name for an OpenVINO device: `GPU.1` becomes `gpu:1`."""
    return device.lower().replace(".", ":")


def openvino_device_name(device: str) -> str:
    """Return OpenVINO's name for a device: `gpu:1` becomes `GPU.1`."""
    return device.upper().replace(":", ".")


def available_devices() -> list[str]:
    """Return the names of the devices that OpenVINO finds. The first of a kind is listed as both `gpu` and `gpu:0`."""
    names = list(map(veribench_device_name, core().available_devices))
    first = [name.removesuffix(":0") for name in names if name.endswith(":0")]
    return sorted({*names, *first, *(f"{name}:0" for name in names if ":" not in name and name != "cpu")})


def prove_fork(device: str) -> None:
    """Run a tiny model on the CPU, which shows that OpenVINO works in a forked process."""
    compute_on("cpu")


def compute_on(device: str) -> None:
    """Raise unless the device compiles a small matrix product and gets it right."""
    ones = ov.opset13.parameter([64, 64], np.float32)
    with skip_on_error("OpenVINO cannot compile for it"):
        compiled = core().compile_model(
            ov.Model(ov.opset13.matmul(ones, ones, False, False), [ones]), openvino_device_name(device)
        )
    if not np.allclose(compiled(np.ones((64, 64), np.float32))[0], 64):
        raise Failure("its answer is wrong")


@contextlib.contextmanager
def skip_on_error(what: str) -> Iterator[None]:
    """Turn an error of OpenVINO's into a Skip whose message starts with `what`.

    Running out of memory stays an error.
    """
    try:
        yield
    except RuntimeError as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        # Leave out the lines that only name OpenVINO's own source files.
        lines = [
            line for line in str(error).splitlines() if line and not line.startswith(("Exception from", "Check '"))
        ]
        raise Skip(f"{what}: {' '.join(lines)[-300:]}") from error


def read_model(path: Path) -> Any:
    """Return the model in an IR or ONNX file. Raise Skip if OpenVINO cannot read it."""
    with skip_on_error("OpenVINO cannot read this graph"):
        return core().read_model(path)


def arrays_for_ports(ports: list[Any], rows: Arrays) -> list[np.ndarray]:
    """Return the array for each of a model's input ports, in order and in the type that the port takes."""
    arrays = []
    for port in ports:
        name = next(name for name in rows if name in (*port.get_names(), port.get_node().get_friendly_name()))
        arrays.append(rows[name].astype(port.get_element_type().to_dtype()))
    return arrays


def _precision_hint(spec: Spec) -> str:
    """Return the precision hint for the cell.

    A CPU without fp16 gets f32. If it has bf16, it would take the hint f16 to mean bf16, which is the coarser type.
    """
    is_fp16_on_cpu = (spec.device, spec.precision) == ("cpu", "fp16")
    if is_fp16_on_cpu and "FP16" not in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return "f32"
    return PRECISION_HINTS.get(spec.precision, "f32")


def compile_properties(spec: Spec) -> dict[str, Any]:
    """Return the properties to compile with, which fix the precision and the threads to the cell's."""
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    # By default the precision follows the hardware, and compressed weights silently make the activations int8.
    if spec.device == "cpu" or spec.precision in PRECISION_HINTS:
        settings["INFERENCE_PRECISION_HINT"] = _precision_hint(spec)
    if spec.device_kind != "npu":
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    if spec.device == "cpu":
        threads = thread_count(spec.threads)
        # For latency it would keep to the physical cores, however many threads it is given.
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": threads > usable_cores()}
    return settings


def with_shapes_of(model: Any, rows: Arrays) -> Any:
    """Fix the shapes of the model's inputs to those of the arrays, and return the model."""
    model.reshape(
        {n: ov.PartialShape(list(array.shape)) for n, array in enumerate(arrays_for_ports(model.inputs, rows))}
    )
    return model


def compile_model_for_cell(
    path: Path, spec: Spec, rows: Arrays, profile: bool = False, variable_length: bool = False
) -> Any:
    """Return the model compiled for the cell's device, with the shapes of `rows` unless `variable_length`.

    The device AUTO is never used, since it starts on the CPU and moves in mid-run.
    """
    model = read_model(path) if variable_length else with_shapes_of(read_model(path), rows)
    with skip_on_error(f"OpenVINO cannot compile this graph for the {spec.device}"):
        return core().compile_model(
            model, openvino_device_name(spec.device), compile_properties(spec) | {"PERF_COUNT": profile}
        )


def make_infer_request(compiled: Any, rows: Arrays) -> Any:
    """Return an inference request that already holds these inputs, so that a call copies nothing on the host."""
    request = compiled.create_infer_request()
    set_inputs(request, rows)
    return request


def set_inputs(request: Any, rows: Arrays) -> None:
    """Replace the inputs that an inference request holds."""
    for index, array in enumerate(arrays_for_ports(request.model_inputs, rows)):
        request.set_input_tensor(index, ov.Tensor(array))
