"""Exports a Hugging Face model whose job is more than one call, such as generation, as code that loads and runs it."""

from pathlib import Path

from veribench.benchmarks.base.built_in import model_info
from veribench.benchmarks.base.model_sources import model_folder
from veribench.benchmarks.export.usage_code import run_in_fresh_process, with_source_line
from veribench.core.common.precision import torch_dtype_code
from veribench.core.process.environment import thread_count
from veribench.core.schema import Spec
from veribench.core.schema.replies import ExportReport
from veribench.utils.models.hub_files import loading_options

RANDOM_WEIGHTS_NOTE = "It was measured with random weights, so there is no model to export."


def from_pretrained_arguments(folder: Path | str) -> str:
    """Return the extra `from_pretrained` arguments that the folder needs, as code that starts with a comma."""
    return "".join(f", {name}={value!r}" for name, value in loading_options(folder).items())


def export_pipeline(
    spec: Spec,
    library: str,
    class_name: str,
    usage_lines: list[str],
    folder: Path,
    quantization: tuple[str, str] | None = None,
) -> ExportReport:
    """Export a model as lines of code and no files, after checking that those lines run.

    `class_name` is the class of `library` that loads it, and `usage_lines` do its job with the variable `model`.
    `quantization` is an import, and the expression for the `quantization_config` that it is loaded with.
    """
    if spec.weights == "random":
        return ExportReport(notes=[RANDOM_WEIGHTS_NOTE])
    lines = [*loading_lines(spec, library, class_name, quantization), *with_autocast(spec, usage_lines)]
    run_in_fresh_process(with_source_line(lines, spec, for_model_card=False), folder)
    return ExportReport(lines=with_source_line(lines, spec, for_model_card=True), checked=["The lines run."])


def loading_lines(spec: Spec, library: str, class_name: str, quantization: tuple[str, str] | None = None) -> list[str]:
    """Return the lines that load the cell's model into the variable `model`, with that class of the library."""
    model = model_info(spec)
    argument = "torch_dtype" if library == "diffusers" else "dtype"
    dtype = torch_dtype_code(spec.precision_info.storage)
    arguments = f"{argument}={dtype}{from_pretrained_arguments(model_folder(model, spec))}"
    imports, loading = [f"import torch, {library}"], f'{arguments}).to("{spec.device}")'
    if quantization:  # The weights are packed for the device that they are quantized on.
        imports.append(quantization[0])
        loading = f'{arguments}, device_map="{spec.device}", quantization_config={quantization[1]})'
    return [
        *imports,
        f"torch.set_num_threads({thread_count(spec.threads)})",
        "SOURCE" if model.path else f"SOURCE = {model.repo!r}",
        f"model = {library}.{class_name}.from_pretrained(SOURCE, {loading}",
    ]


def with_autocast(spec: Spec, lines: list[str]) -> list[str]:
    """Return the lines under autocast, if the cell's precision asks for that."""
    precision = spec.precision_info
    if not precision.autocast:
        return lines
    return [
        f'with torch.autocast("{spec.device_kind}", {torch_dtype_code(precision.compute)}):',
        *(f"    {line}" for line in lines),
    ]
