"""An ONNX file that works elsewhere."""

import importlib.util
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.export.usage_code import Way, Write
from veribench.benchmarks.onnx import vitis
from veribench.benchmarks.onnx.files import LARGEST_FILE_BYTES, is_ort_format, load_whole, onnx_files
from veribench.benchmarks.onnx.model_cache import BATCH, MODEL, model_for, with_open_axes
from veribench.benchmarks.onnx.plugin_providers import library_for, position_of_its_device
from veribench.benchmarks.onnx.session import TENSORRT, open_session, plain_feed, provider_chain, provider_for
from veribench.benchmarks.task.task import Task
from veribench.core.common.errors import Failure
from veribench.core.common.providers import PLUGIN_MODULES
from veribench.core.process.environment import thread_count
from veribench.core.schema import RuntimeOptions, Spec
from veribench.utils.config import registry

LOCAL_PATH = re.compile(r"""(^|[\s"'=(])(/[\w.-]+/|[A-Za-z]:\\)""")


def ways_to_ship(task: Task) -> list[Write]:
    timed = Path(task.state["onnx"])
    if task.by_rows or is_ort_format(timed):
        return [partial(_write, task, timed)]
    if registry().loaders[task.state["loader"]].is_torch:
        return [
            lambda folder: _write(task, Path(model_for(with_open_axes(task))["onnx"]), folder),
            partial(_write, task, timed),
        ]
    return [partial(_write, task, timed, opens_the_batch=True), partial(_write, task, timed)]


def _write(task: Task, source: Path, folder: Path, opens_the_batch: bool = False) -> Way:
    was_fixed, target = False, folder / ("model.ort" if is_ort_format(source) else MODEL)
    if is_ort_format(source):
        shutil.copyfile(source, target)
    else:
        model = load_whole(source)
        if task.export.keeps_its_batch_size:
            for dim in _batch_dims(model, task):
                dim.dim_value = task.batch_size
        else:
            was_fixed = opens_the_batch and _open_the_batch(model, task)
        save_whole(model, target, sum(file.stat().st_size for file in onnx_files(source)))
    session = open_session(str(target), task.spec)
    open_axes = {
        each.name: [axis for axis, size in enumerate(each.shape) if not isinstance(size, int)]
        for each in session.get_inputs()
    }
    lines = _lines(task.spec, target.name, any(each.type == "tensor(float16)" for each in session.get_inputs()))
    return Way(lines, open_axes, partial(plain_feed, session), was_fixed)


def save_whole(model: Any, target: Path, size_bytes: int) -> None:
    import onnx

    for part in _parts(model):  # exporters note there where the model's code lay
        part.ClearField("doc_string")
        kept = [each for each in part.metadata_props if part is model and not LOCAL_PATH.search(each.value)]
        part.ClearField("metadata_props")
        part.metadata_props.extend(kept)
    if size_bytes < LARGEST_FILE_BYTES:
        onnx.save(model, target)
    else:
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")
        shutil.copymode(target, target.with_name(f"{target.name}.data"))  # it is made private


def _parts(message: Any) -> Iterator[Any]:
    """Everything in a model that can hold notes."""
    fields = message.DESCRIPTOR.fields_by_name
    if "metadata_props" in fields:
        yield message
    for name, field in fields.items():
        if field.message_type and not field.message_type.name.startswith(("TypeProto", "StringString")):
            value = getattr(message, name)
            for each in ([value] if message.HasField(name) else []) if hasattr(value, "DESCRIPTOR") else value:
                yield from _parts(each)


def _batch_dims(model: Any, task: Task) -> list[Any]:
    axes = {each.name: each.batch_axis for each in task.timed_inputs() if each.batch_axis is not None}
    return [value.type.tensor_type.shape.dim[axes[value.name]] for value in model.graph.input if value.name in axes]


def _open_the_batch(model: Any, task: Task) -> bool:
    """Many a graph has its batch size only in these labels. Whether this one does is for the check to show."""
    dims = _batch_dims(model, task)
    if not any(dim.dim_value for dim in dims):
        return False
    for value in model.graph.output:
        sizes = value.type.tensor_type.shape.dim
        if len(sizes) <= task.batch_axis or sizes[task.batch_axis].dim_value != task.batch_size:
            raise Failure(f"its output {value.name} has no batch axis")
        dims.append(sizes[task.batch_axis])
    for dim in dims:
        dim.dim_param = BATCH
    del model.graph.value_info[:]
    return True


def _lines(spec: Spec, file: str, takes_half: bool) -> list[str]:
    asked, provider = spec.runtime or RuntimeOptions(), provider_for(spec)
    # The Vitis provider's own options are paths on this machine.
    chain = [(provider, {})] if provider == vitis.PROVIDER else provider_chain(spec, file)
    lines = [
        "import onnxruntime as ort",
        "options = ort.SessionOptions()",
        f"options.intra_op_num_threads = {thread_count(spec.threads)}",
    ]
    if asked.inter_op_threads:
        lines += [
            f"options.inter_op_num_threads = {asked.inter_op_threads}",
            "options.execution_mode = ort.ExecutionMode.ORT_PARALLEL",
        ]
    if level := asked.optimization_level:
        name = "ORT_DISABLE_ALL" if level == "disable" else f"ORT_ENABLE_{level.upper()}"
        lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{name}")
    if provider.startswith(("CUDA", "Tensorrt")):
        lines.append("ort.preload_dlls()")
    if provider == TENSORRT and importlib.util.find_spec("tensorrt_libs"):
        lines.append("import tensorrt_libs  # which loads them")
    providers = [(name, settings) if settings else name for name, settings in chain]
    if library := library_for(provider, spec):
        lines += [*_for_a_plugin(library, *chain[0]), f'session = ort.InferenceSession("{file}", options)']
    else:
        lines.append(f'session = ort.InferenceSession("{file}", options, providers={providers})')
    lines.append("def run(inputs):")
    if takes_half:
        lines.append(
            '    inputs = {name: a.astype("float16") if a.dtype.kind == "f" else a for name, a in inputs.items()}'
        )
    return [*lines, "    return session.run(None, inputs)"]


def _for_a_plugin(library: str, provider: str, settings: dict[str, str]) -> list[str]:
    if not (package := next((part for part in Path(library).parts if re.fullmatch(PLUGIN_MODULES, part)), None)):
        raise Failure(f"a card cannot name the path of {Path(library).name}. Install the plugin as a package")
    position = position_of_its_device(provider, library, settings)
    return [
        f"import {package} as plugin",
        f'if not any(each.ep_name == "{provider}" for each in ort.get_ep_devices()):',
        f'    ort.register_execution_provider_library("{provider}", plugin.get_library_path())',
        f'devices = [each for each in ort.get_ep_devices() if each.ep_name == "{provider}"]',
        f"options.add_provider_for_devices([devices[{position}]], {settings})",
    ]
