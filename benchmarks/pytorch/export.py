"""Exports a PyTorch cell as code that rebuilds its model or, where code cannot do that, as a file."""

import shutil
import zipfile
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.int8_recipes import user_int8_options
from veribench.benchmarks.base.variants import FlatOutputs, compile_defaults
from veribench.benchmarks.converted_models import with_dynamic_axes
from veribench.benchmarks.export.pipelines import from_pretrained_arguments
from veribench.benchmarks.export.usage_code import ExportedModel, ExportWriter, WriterNotApplicable
from veribench.benchmarks.pytorch.conversions import default_recipe, is_better_with_torchao
from veribench.benchmarks.task import Task
from veribench.core.common.precision import torch_dtype_code
from veribench.core.process.environment import thread_count
from veribench.core.schema import Spec
from veribench.utils.config import registry
from veribench.utils.inputs.data_inputs import TOKEN_INPUTS
from veribench.utils.models.hub_files import loading_options

import torch

POSITIONAL_CALL = "model(*tensors.values())"
LOAD_EXPRESSIONS = {
    "pickle": "torch.load(SOURCE, weights_only=False)",
    "torchscript": "torch.jit.load(SOURCE)",
    "exported": "torch.export.load(SOURCE).module()",
    "aoti": "torch._inductor.aoti_load_package(SOURCE)",
}
VARIANTS_AS_CODE = ("eager", "channels_last", "cuda_graph", "compile")  # exported code can apply these


def export_writers(task: Task, get_model: Any, get_inputs: Any) -> list[ExportWriter]:
    """Return the functions that can export the cell, best first.

    `get_model` returns the model as it is timed, and `get_inputs` its arguments. An AOTInductor cell is its package.
    Any other is tried as code, then as a trace with dynamic axes, and then as a trace with fixed shapes.
    """

    def write_package(folder: Path) -> ExportedModel:
        shutil.copyfile(get_model().file, folder / "model.pt2")
        lines = ["import torch._inductor.codecache", 'model = torch._inductor.aoti_load_package("model.pt2")']
        return ExportedModel(
            _usage_lines(task.spec, lines),
            {name: [1] for name in task.inputs() if name in TOKEN_INPUTS and task.times_dynamic_shapes},
            notes=["The package is compiled for this kind of machine and this PyTorch."],
        )

    def write_trace(folder: Path, has_dynamic_axes: bool) -> ExportedModel:
        with torch.no_grad():
            script = torch.jit.trace(FlatOutputs(get_model()), tuple(get_inputs()), check_trace=False)
        torch.jit.save(script, folder / "model.pt")
        _strip_debug_records(folder / "model.pt")
        engine = [f'torch.backends.quantized.engine = "{torch.backends.quantized.engine}"'] if task.spec.is_int8 else []
        return ExportedModel(
            _usage_lines(task.spec, [*engine, 'model = torch.jit.load("model.pt")']),
            _dynamic_axes(task) if has_dynamic_axes else {},
        )

    if task.spec.variant == "aot":
        return [write_package]
    return [
        lambda folder: _export_as_code(task, folder),
        lambda folder: write_trace(folder, True),
        lambda folder: write_trace(folder, False),
    ]


def _strip_debug_records(file: Path) -> None:
    """Remove a TorchScript file's debug records, which hold local paths. Torch loads the model without them."""
    original = file.rename(file.with_suffix(".whole"))
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(file, "w") as target:
        for name in (name for name in source.namelist() if not name.endswith(".debug_pkl")):
            with source.open(name) as part, target.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(part, copy)
    original.unlink()


def _dynamic_axes(task: Task) -> dict[str, list[int]]:
    """Return, for each input, the axes along which the exported model should take any size."""
    if task.has_independent_rows:
        return dict(zip(task.inputs(), map(list, task.export.dynamic_axes_to_try()[0]), strict=True))
    if task.has_variable_length:
        return {
            name: list(axes)
            for name, axes in zip(task.inputs(), with_dynamic_axes(task).export.dynamic_axes_to_try()[0], strict=True)
        }
    return {str(timed.name): [timed.batch_axis] for timed in task.timed_inputs() if timed.batch_axis is not None}


def _export_as_code(task: Task, folder: Path) -> ExportedModel:
    """Return code that loads the original model and applies the cell's precision and variant.

    Raise WriterNotApplicable if a few lines of code cannot reproduce the cell.
    """
    spec, loader, notes = task.spec, task.state["loader"], []
    quantizes = spec.precision_info.is_quantized and task.needs_conversion
    has_default_recipe = not quantizes or (
        spec.precision == "int8_dynamic" and not user_int8_options(spec) and default_recipe().per_channel
    )
    if spec.variant not in VARIANTS_AS_CODE or spec.weights == "random" or not has_default_recipe:
        raise WriterNotApplicable
    lines, call = _loading_lines(task, folder)
    if loader not in ("exported", "aoti"):
        dtype = f", {torch_dtype_code(spec.precision_info.storage)}" if task.needs_conversion else ""
        lines.append(f'model = model.eval().to("{spec.device}"{dtype})')
    if quantizes and is_better_with_torchao(spec, task.shared_module()):
        lines += [
            "from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_",
            "quantize_(model, Int8DynamicActivationInt8WeightConfig())",
        ]
    elif quantizes:
        lines += [
            "from torch.ao import quantization as q",
            "weights = q.default_per_channel_weight_observer.with_args(quant_min=-64, quant_max=63)",
            "layers = {torch.nn.Linear: q.default_dynamic_qconfig._replace(weight=weights)}",
            "layers |= dict.fromkeys([torch.nn.LSTM, torch.nn.GRU], q.default_dynamic_qconfig)",
            "model = q.quantize_dynamic(model, layers)",
            "for layer in model.modules():",
            "    if isinstance(layer, torch.ao.nn.quantized.dynamic.Linear):",
            "        layer.version = 3  # which gives its inputs all 8 bits",
        ]
    if spec.variant == "channels_last":
        lines.append("model = model.to(memory_format=torch.channels_last)")
    elif spec.variant == "compile":
        arguments = compile_defaults(task.times_dynamic_shapes) | ((spec.runtime and spec.runtime.compile) or {})
        lines.append(f"model = torch.compile(model, **{arguments})")
    elif spec.variant == "cuda_graph":
        notes.append("It was timed as a CUDA graph. Capture `run` with torch.cuda.graph for that speed.")
    return ExportedModel(
        _usage_lines(spec, lines, call), {} if loader in ("exported", "aoti") else _dynamic_axes(task), notes=notes
    )


def _loading_lines(task: Task, folder: Path) -> tuple[list[str], str]:
    """Return the lines that create `model`, and the call that gives its outputs. They may need a file in `folder`."""
    spec, loader, model = task.spec, task.state["loader"], model_info(task.spec)
    source = ["SOURCE"] if model.path or not model.repo else [f"SOURCE = {model.repo!r}"]
    if loader in LOAD_EXPRESSIONS:
        return [*source, f"model = {LOAD_EXPRESSIONS[loader]}"], POSITIONAL_CALL
    if loader == "callable" and ".py:" in spec.source:
        build = f"runpy.run_path(SOURCE)[{spec.source.rpartition(':')[2]!r}]"
        seeding = "random.seed(0), numpy.random.seed(0), torch.manual_seed(0)"
        lines = ["import numpy, random, runpy", *source, seeding, f"build = {build}", seeding]
        return [*lines, f"model = build(**{spec.kwargs})"], POSITIONAL_CALL
    if loader == "timm":
        name = '"local-dir:" + SOURCE' if model.path else '"hf-hub:" + SOURCE'
        return ["import timm", *source, f"model = timm.create_model({name}, pretrained=True)"], POSITIONAL_CALL
    if loader == "torchvision":
        torch.save(task.module().state_dict(), folder / "weights.pt")
        create = f"model = torchvision.models.get_model({task.state['architecture']!r})"
        return ["import torchvision", create, 'model.load_state_dict(torch.load("weights.pt"))'], POSITIONAL_CALL
    if loader == "transformers":
        return _transformers_lines(task, source)
    raise WriterNotApplicable


def _transformers_lines(task: Task, source: list[str]) -> tuple[list[str], str]:
    """Return the lines that load a transformers model as its workload declares, and the call that gives its outputs."""
    workload = registry().workloads[task.spec.use_case]
    if workload.transformers_class == "SentenceTransformer":
        return _sentence_transformers_lines(task, source)
    class_name = workload.transformers_class or type(task.shared_module().model).__name__
    arguments, call = (
        f"dtype=torch.float32{from_pretrained_arguments(task.state['folder'])}",
        workload.transformers_call,
    )
    if text := task.state.get("text"):
        arguments += f", pad_token_id={text['pad_token_id']}"
        call, activation = "model(**tensors).logits", text["cross_encoder_activation"]
        if activation not in (None, "Identity"):
            call = f"torch.nn.{activation}()({call})"
    load = f"model = {class_name}.from_pretrained(SOURCE, {arguments})"
    return [f"from transformers import {class_name}", *source, load], call


def _sentence_transformers_lines(task: Task, source: list[str]) -> tuple[list[str], str]:
    options = {"dtype": "float32", **loading_options(task.state["folder"])}
    load = f'model = SentenceTransformer(SOURCE, device="cpu", model_kwargs={options})'
    prompt_tokens = task.state["text"]["prompt_tokens"]
    features = f'tensors | {{"prompt_length": {prompt_tokens}}}' if prompt_tokens else "tensors"
    call = f'model({features})["sentence_embedding"][:, : model.truncate_dim]'
    return ["from sentence_transformers import SentenceTransformer", *source, load], call


def _usage_lines(spec: Spec, loading: list[str], call: str = POSITIONAL_CALL) -> list[str]:
    """Return the whole exported code: the cell's settings, the `loading` lines, and a `run(inputs)` around `call`."""
    precision = spec.precision_info
    lines = ["import torch", f"torch.set_num_threads({thread_count(spec.threads)})"]
    if spec.device_kind == "cuda":
        lines.append(
            f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {spec.precision == 'tf32'}"
        )
    lines += [*loading, "@torch.inference_mode()"]
    if precision.autocast:
        lines.append(f'@torch.autocast("{spec.device_kind}", {torch_dtype_code(precision.compute)})')
    lines += [
        "def run(inputs):",
        f'    tensors = {{name: torch.tensor(a, device="{spec.device}") for name, a in inputs.items()}}',
    ]
    if precision.storage != "fp32":
        cast = f"t.to({torch_dtype_code(precision.storage)}) if t.is_floating_point() else t"
        lines.append(f"    tensors = {{name: {cast} for name, t in tensors.items()}}")
    return [
        *lines,
        f"    outputs = torch.utils._pytree.tree_leaves({call})",
        "    return [(t.float() if t.is_floating_point() else t).cpu().numpy() for t in outputs]",
    ]
