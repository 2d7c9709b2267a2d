"""A PyTorch winner: the lines that rebuild it, or a file where lines could not."""

import shutil
import zipfile
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.int8_recipes import chosen
from veribench.benchmarks.base.variants import Flat
from veribench.benchmarks.export.pipelines import TYPES, variant_argument
from veribench.benchmarks.export.usage_code import NotThisWay, Way, Write
from veribench.benchmarks.onnx.model_cache import with_open_axes
from veribench.benchmarks.pytorch.quantize import usual_recipe
from veribench.benchmarks.task.task import Task
from veribench.core.common.precision import meaning
from veribench.core.process.environment import thread_count
from veribench.core.schema import Spec
from veribench.utils.models.hub_files import loading_options

import torch

BY_POSITION = "model(*tensors.values())"
FROM_THE_SOURCE = {
    "pickle": "torch.load(SOURCE, weights_only=False)",
    "torchscript": "torch.jit.load(SOURCE)",
    "exported": "torch.export.load(SOURCE).module()",
    "aoti": "torch._inductor.aoti_load_package(SOURCE)",
}
AUTO_CLASSES = {
    "classification": "AutoModelForImageClassification",
    "text_classification": "AutoModelForSequenceClassification",
}
VARIANTS = ("eager", "channels_last", "cuda_graph", "compile")  # that lines can apply


def ways_to_ship(task: Task, timed: Any, example: Any) -> list[Write]:
    """`timed` and `example` give the model as it is timed, and its arguments."""

    def packaged(folder: Path) -> Way:
        shutil.copyfile(timed().file, folder / "model.pt2")
        lines = ["import torch._inductor.codecache", 'model = torch._inductor.aoti_load_package("model.pt2")']
        return Way(
            _around(task.spec, lines), {}, notes=["The package is compiled for this kind of machine and this PyTorch."]
        )

    def traced(folder: Path, is_open: bool) -> Way:
        with torch.no_grad():
            script = torch.jit.trace(Flat(timed()), tuple(example()), check_trace=False)
        torch.jit.save(script, folder / "model.pt")
        _without_debug_records(folder / "model.pt")
        engine = [f'torch.backends.quantized.engine = "{torch.backends.quantized.engine}"'] if task.spec.is_int8 else []
        return Way(
            _around(task.spec, [*engine, 'model = torch.jit.load("model.pt")']), _all_axes(task) if is_open else {}
        )

    if task.spec.variant == "aot":
        return [packaged]
    return [
        lambda folder: _rebuilt(task, folder),
        lambda folder: traced(folder, True),
        lambda folder: traced(folder, False),
    ]


def _without_debug_records(file: Path) -> None:
    """They name the files that the model's code lay in. Torch loads the model without them."""
    whole = file.rename(file.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for name in (name for name in source.namelist() if not name.endswith(".debug_pkl")):
            with source.open(name) as part, target.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(part, copy)
    whole.unlink()


def _all_axes(task: Task) -> dict[str, list[int]]:
    if task.by_rows:
        return {name: list(range(len(task.open_axes))) for name in task.inputs()}
    if task.takes_any_length:
        return {
            name: list(axes)
            for name, axes in zip(task.inputs(), with_open_axes(task).export.free_axes()[0], strict=True)
        }
    return {str(each.name): [each.batch_axis] for each in task.timed_inputs() if each.batch_axis is not None}


def _rebuilt(task: Task, folder: Path) -> Way:
    spec, loader, notes = task.spec, task.state["loader"], []
    quantizes = spec.is_int8 and task.converts
    is_usual = not quantizes or (spec.precision == "int8_dynamic" and not chosen(spec) and usual_recipe().per_channel)
    if spec.variant not in VARIANTS or spec.weights == "random" or not is_usual:
        raise NotThisWay
    lines, call = _loading(task, folder)
    if loader not in ("exported", "aoti"):
        dtype = f", {TYPES[meaning(spec.precision).storage]}" if task.converts else ""
        lines.append(f'model = model.eval().to("{spec.device}"{dtype})')
    if quantizes:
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
        lines.append(
            f"model = torch.compile(model, **{ {'dynamic': False} | ((spec.runtime and spec.runtime.compile) or {}) })"
        )
    elif spec.variant == "cuda_graph":
        notes.append("It was timed as a CUDA graph. Capture `run` with torch.cuda.graph for that speed.")
    return Way(_around(spec, lines, call), {} if loader in ("exported", "aoti") else _all_axes(task), notes=notes)


def _loading(task: Task, folder: Path) -> tuple[list[str], str]:
    """The lines that make `model`, and the call that gives its outputs."""
    spec, loader, model = task.spec, task.state["loader"], model_info(task.spec)
    source = ["SOURCE"] if model.path or not model.repo else [f"SOURCE = {model.repo!r}"]
    if loader in FROM_THE_SOURCE:
        return [*source, f"model = {FROM_THE_SOURCE[loader]}"], BY_POSITION
    if loader == "callable" and ".py:" in spec.source:
        build = f"runpy.run_path(SOURCE)[{spec.source.rpartition(':')[2]!r}]"
        seeding = "random.seed(0), numpy.random.seed(0), torch.manual_seed(0)"
        lines = ["import numpy, random, runpy", *source, seeding, f"build = {build}", seeding]
        return [*lines, f"model = build(**{spec.kwargs})"], BY_POSITION
    if loader == "timm":
        name = '"local-dir:" + SOURCE' if model.path else '"hf-hub:" + SOURCE'
        return ["import timm", *source, f"model = timm.create_model({name}, pretrained=True)"], BY_POSITION
    if loader == "torchvision":
        torch.save(task.module().state_dict(), folder / "weights.pt")
        made = f"model = torchvision.models.get_model({task.state['architecture']!r})"
        return ["import torchvision", made, 'model.load_state_dict(torch.load("weights.pt"))'], BY_POSITION
    if loader == "transformers" and spec.use_case == "embedding":
        options = {"dtype": "float32", **loading_options(task.state["folder"])}
        made = f'model = SentenceTransformer(SOURCE, device="cpu", model_kwargs={options})'
        prompt_tokens = task.state["text"]["prompt_tokens"]
        features = f'tensors | {{"prompt_length": {prompt_tokens}}}' if prompt_tokens else "tensors"
        call = f'model({features})["sentence_embedding"][:, : model.truncate_dim]'
        return ["from sentence_transformers import SentenceTransformer", *source, made], call
    if loader == "transformers":
        kind = AUTO_CLASSES.get(spec.use_case) or type(task.shared_module().model).__name__
        call = "model(*tensors.values()).logits" if spec.use_case == "classification" else "model(**tensors).to_tuple()"
        arguments = f"dtype=torch.float32{variant_argument(task.state['folder'])}"
        if text := task.state.get("text"):
            arguments += f", pad_token_id={text['pad_token_id']}"
            activation = text["cross_encoder_activation"]
            call = (
                "model(**tensors).logits"
                if activation in (None, "Identity")
                else f"torch.nn.{activation}()(model(**tensors).logits)"
            )
        made = f"model = {kind}.from_pretrained(SOURCE, {arguments})"
        return [f"from transformers import {kind}", *source, made], call
    raise NotThisWay


def _around(spec: Spec, loading: list[str], call: str = BY_POSITION) -> list[str]:
    precision = meaning(spec.precision)
    lines = ["import torch", f"torch.set_num_threads({thread_count(spec.threads)})"]
    if spec.device_kind == "cuda":
        lines.append(
            f"torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = {spec.precision == 'tf32'}"
        )
    lines += [*loading, "@torch.inference_mode()"]
    if precision.autocast:
        lines.append(f'@torch.autocast("{spec.device_kind}", {TYPES[precision.compute]})')
    lines += [
        "def run(inputs):",
        f'    tensors = {{name: torch.tensor(a, device="{spec.device}") for name, a in inputs.items()}}',
    ]
    if precision.storage != "fp32":
        cast = f"t.to({TYPES[precision.storage]}) if t.is_floating_point() else t"
        lines.append(f"    tensors = {{name: {cast} for name, t in tensors.items()}}")
    return [
        *lines,
        f"    outputs = torch.utils._pytree.tree_leaves({call})",
        "    return [(t.float() if t.is_floating_point() else t).cpu().numpy() for t in outputs]",
    ]
