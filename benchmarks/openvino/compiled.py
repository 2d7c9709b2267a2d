"""OpenVINO models, compiled for the one device that was asked for."""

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

HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


@cache
def core() -> Any:
    return ov.Core()


def our_name(device: str) -> str:
    """`GPU.1` is `gpu:1`."""
    return device.lower().replace(".", ":")


def its_name(device: str) -> str:
    return device.upper().replace(":", ".")


def devices_present() -> list[str]:
    """The first device of a kind goes by both `gpu` and `gpu:0`."""
    names = list(map(our_name, core().available_devices))
    first = [name.removesuffix(":0") for name in names if name.endswith(":0")]
    return sorted({*names, *first, *(f"{name}:0" for name in names if ":" not in name and name != "cpu")})


def prove_fork(device: str) -> None:
    compute_on("cpu")


def compute_on(device: str) -> None:
    ones = ov.opset13.parameter([64, 64], np.float32)
    with refusal_is_a_skip("OpenVINO cannot compile for it"):
        compiled = core().compile_model(ov.Model(ov.opset13.matmul(ones, ones, False, False), [ones]), its_name(device))
    if not np.allclose(compiled(np.ones((64, 64), np.float32))[0], 64):
        raise Failure("its answer is wrong")


@contextlib.contextmanager
def refusal_is_a_skip(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        # Without the lines that only name OpenVINO's own source files.
        lines = [
            line for line in str(error).splitlines() if line and not line.startswith(("Exception from", "Check '"))
        ]
        raise Skip(f"{what}: {' '.join(lines)[-300:]}") from error


def read(path: Path) -> Any:
    with refusal_is_a_skip("OpenVINO cannot read this graph"):
        return core().read_model(path)


def by_port(ports: list[Any], rows: Arrays) -> list[np.ndarray]:
    """The array for each of a model's inputs, in the type that it takes."""
    found = []
    for port in ports:
        name = next(name for name in rows if name in (*port.get_names(), port.get_node().get_friendly_name()))
        found.append(rows[name].astype(port.get_element_type().to_dtype()))
    return found


def _hint(spec: Spec) -> str:
    """A CPU that has bf16 and no fp16 would take the hint f16 for bf16, which is the coarser type."""
    is_half_on_cpu = (spec.device, spec.precision) == ("cpu", "fp16")
    if is_half_on_cpu and "FP16" not in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return "f32"
    return HINTS.get(spec.precision, "f32")


def settings_for(spec: Spec) -> dict[str, Any]:
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    # Left alone, the precision follows the hardware, and compressed weights make the activations int8 unseen.
    if spec.device == "cpu" or spec.precision in HINTS:
        settings["INFERENCE_PRECISION_HINT"] = _hint(spec)
    if spec.device_kind != "npu":
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    if spec.device == "cpu":
        threads = thread_count(spec.threads)
        # For latency it would keep to the physical cores, however many threads it is given.
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": threads > usable_cores()}
    return settings


def compile_for(path: Path, spec: Spec, rows: Arrays, profile: bool = False, any_length: bool = False) -> Any:
    """Its shapes are fixed to those of `rows`, unless `any_length`.

    AUTO is never used: it starts on the CPU and moves in mid-run.
    """
    model = read(path)
    if not any_length:
        model.reshape({n: ov.PartialShape(list(array.shape)) for n, array in enumerate(by_port(model.inputs, rows))})
    with refusal_is_a_skip(f"OpenVINO cannot compile this graph for the {spec.device}"):
        return core().compile_model(model, its_name(spec.device), settings_for(spec) | {"PERF_COUNT": profile})


def request_for(compiled: Any, rows: Arrays) -> Any:
    """It holds its inputs, so that a call copies nothing on the host."""
    request = compiled.create_infer_request()
    set_inputs(request, rows)
    return request


def set_inputs(request: Any, rows: Arrays) -> None:
    for index, array in enumerate(by_port(request.model_inputs, rows)):
        request.set_input_tensor(index, ov.Tensor(array))
