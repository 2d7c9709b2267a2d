"""Exports an ONNX Runtime cell as a model file, with the code that runs it."""

import importlib.util
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.converted_models import has_static_export, with_dynamic_axes
from veribench.benchmarks.export.usage_code import ExportedModel, ExportWriter
from veribench.benchmarks.onnx import vitis
from veribench.benchmarks.onnx.files import MAX_FILE_BYTES, is_ort_format, load_with_weights, onnx_files
from veribench.benchmarks.onnx.model_cache import BATCH, MODEL_FILE, prepare_onnx_file
from veribench.benchmarks.onnx.plugin_providers import chosen_device_index, library_for
from veribench.benchmarks.onnx.session import TENSORRT, feed_dict, open_session, provider_chain, provider_for
from veribench.benchmarks.task import Task
from veribench.core.common.errors import Failure
from veribench.core.common.providers import PLUGIN_MODULES
from veribench.core.process.environment import thread_count
from veribench.core.schema import RuntimeOptions, Spec

LOCAL_PATH = re.compile(r"""(^|[\s"'=(])(/[\w.-]+/|[A-Za-z]:\\)""")


def export_writers(task: Task) -> list[ExportWriter]:
    """Return the functions that can export the cell: with dynamic axes if they may work, and else as it was timed."""
    timed = Path(task.state["onnx"])
    if task.has_independent_rows or is_ort_format(timed):
        return [partial(_write, task, timed)]
    if has_static_export(task):
        return [
            lambda folder: _write(task, Path(prepare_onnx_file(with_dynamic_axes(task))["onnx"]), folder),
            partial(_write, task, timed),
        ]
    return [partial(_write, task, timed, make_batch_dynamic=True), partial(_write, task, timed)]


def _write(task: Task, source: Path, folder: Path, make_batch_dynamic: bool = False) -> ExportedModel:
    """Write the model at `source` into the folder, and return its code and the axes that ONNX Runtime finds dynamic."""
    batch_was_made_dynamic, target = False, folder / ("model.ort" if is_ort_format(source) else MODEL_FILE)
    if is_ort_format(source):
        shutil.copyfile(source, target)
    else:
        model = load_with_weights(source)
        if task.export.requires_fixed_batch_size:
            for dim in _batch_dims(model, task):
                dim.dim_value = task.batch_size
        else:
            batch_was_made_dynamic = make_batch_dynamic and _make_batch_dynamic(model, task)
        _save_without_local_paths(model, target, sum(file.stat().st_size for file in onnx_files(source)))
    session = open_session(str(target), task.spec)
    dynamic_axes = {
        arg.name: [axis for axis, size in enumerate(arg.shape) if not isinstance(size, int)]
        for arg in session.get_inputs()
    }
    lines = _usage_lines(task.spec, target.name, any(arg.type == "tensor(float16)" for arg in session.get_inputs()))
    return ExportedModel(lines, dynamic_axes, partial(feed_dict, session), batch_was_made_dynamic)


def _save_without_local_paths(model: Any, target: Path, size_bytes: int) -> None:
    """Save the model without its doc strings, and without any metadata but the model's own that holds no path."""
    import onnx

    for part in _parts_with_metadata(model):  # exporters record the paths of the model's code in these
        part.ClearField("doc_string")
        kept = [entry for entry in part.metadata_props if part is model and not LOCAL_PATH.search(entry.value)]
        part.ClearField("metadata_props")
        part.metadata_props.extend(kept)
    if size_bytes < MAX_FILE_BYTES:
        onnx.save(model, target)
    else:
        onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")
        shutil.copymode(target, target.with_name(f"{target.name}.data"))  # onnx creates it private


def _parts_with_metadata(message: Any) -> Iterator[Any]:
    """Yield every part of a model that can hold metadata."""
    fields = message.DESCRIPTOR.fields_by_name
    if "metadata_props" in fields:
        yield message
    for name, field in fields.items():
        if field.message_type and not field.message_type.name.startswith(("TypeProto", "StringString")):
            value = getattr(message, name)
            if not hasattr(value, "DESCRIPTOR"):  # a repeated field
                for child in value:
                    yield from _parts_with_metadata(child)
            elif message.HasField(name):
                yield from _parts_with_metadata(value)


def _batch_dims(model: Any, task: Task) -> list[Any]:
    """Return the batch dimension of each of the graph's inputs that has one."""
    axes = {timed.name: timed.batch_axis for timed in task.timed_inputs() if timed.batch_axis is not None}
    return [value.type.tensor_type.shape.dim[axes[value.name]] for value in model.graph.input if value.name in axes]


def _make_batch_dynamic(model: Any, task: Task) -> bool:
    """Relabel a fixed batch axis as dynamic, and return whether there was one.

    Many graphs fix the batch size only in the shapes of their inputs and outputs. The export's checks show whether this
    one does.
    """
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


def _usage_lines(spec: Spec, file: str, takes_fp16: bool) -> list[str]:
    """Return code that opens the file with the cell's provider and options, and defines `run(inputs)`."""
    options, provider = spec.runtime or RuntimeOptions(), provider_for(spec)
    # The Vitis provider's own options are paths on this machine.
    chain = [(provider, {})] if provider == vitis.PROVIDER else provider_chain(spec, file)
    lines = [
        "import onnxruntime as ort",
        "options = ort.SessionOptions()",
        f"options.intra_op_num_threads = {thread_count(spec.threads)}",
    ]
    if options.inter_op_threads:
        lines += [
            f"options.inter_op_num_threads = {options.inter_op_threads}",
            "options.execution_mode = ort.ExecutionMode.ORT_PARALLEL",
        ]
    if level := options.optimization_level:
        name = "ORT_DISABLE_ALL" if level == "disable" else f"ORT_ENABLE_{level.upper()}"
        lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.{name}")
    if provider.startswith(("CUDA", "Tensorrt")):
        lines.append("ort.preload_dlls()")
    if provider == TENSORRT and importlib.util.find_spec("tensorrt_libs"):
        lines.append("import tensorrt_libs  # which loads them")
    providers = [(name, settings) if settings else name for name, settings in chain]
    if library := library_for(provider, spec):
        lines += [*_plugin_provider_lines(library, *chain[0]), f'session = ort.InferenceSession("{file}", options)']
    else:
        lines.append(f'session = ort.InferenceSession("{file}", options, providers={providers})')
    lines.append("def run(inputs):")
    if takes_fp16:
        lines.append(
            '    inputs = {name: a.astype("float16") if a.dtype.kind == "f" else a for name, a in inputs.items()}'
        )
    return [*lines, "    return session.run(None, inputs)"]


def _plugin_provider_lines(library: str, provider: str, settings: dict[str, str]) -> list[str]:
    """Return code that registers a plugin provider from its package, and selects the device that was timed."""
    if not (package := next((part for part in Path(library).parts if re.fullmatch(PLUGIN_MODULES, part)), None)):
        raise Failure(f"exported code cannot name the path of {Path(library).name}. Install the plugin as a package")
    position = chosen_device_index(provider, library, settings)
    return [
        f"import {package} as plugin",
        f'if not any(each.ep_name == "{provider}" for each in ort.get_ep_devices()):',
        f'    ort.register_execution_provider_library("{provider}", plugin.get_library_path())',
        f'devices = [each for each in ort.get_ep_devices() if each.ep_name == "{provider}"]',
        f"options.add_provider_for_devices([devices[{position}]], {settings})",
    ]
