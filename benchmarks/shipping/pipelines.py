"""The lines that rebuild a Hugging Face model whose job is more than one call."""

from pathlib import Path

from veribench.benchmarks.built_in import model_info
from veribench.benchmarks.shipping.lines import run_afresh, whole
from veribench.benchmarks.tasks.sources import model_folder
from veribench.core.environment import thread_count
from veribench.core.precision import meaning
from veribench.core.schema import Spec
from veribench.core.shipment import Shipment
from veribench.utils.catalog.hub_files import loading_options

TYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16", "fp32": "torch.float32"}


def variant_argument(folder: Path | str) -> str:
    return "".join(f", {name}={value!r}" for name, value in loading_options(folder).items())


def rebuilt(spec: Spec, library: str, kind: str, using: list[str], folder: Path) -> Shipment:
    """`kind`: the class that loads it. `using`: the lines that do its job with `model`."""
    if spec.weights == "random":
        return Shipment(notes=["It was measured with random weights, so there is no model to ship."])
    model, precision = model_info(spec), meaning(spec.precision)
    argument = "torch_dtype" if library == "diffusers" else "dtype"
    arguments = f"{argument}={TYPES[precision.storage]}{variant_argument(model_folder(model, spec))}"
    lines = [
        f"import torch, {library}",
        f"torch.set_num_threads({thread_count(spec.threads)})",
        "SOURCE" if model.path else f"SOURCE = {model.repo!r}",
        f'model = {library}.{kind}.from_pretrained(SOURCE, {arguments}).to("{spec.device}")',
    ]
    if precision.autocast:
        using = [
            f'with torch.autocast("{spec.device_kind}", {TYPES[precision.compute]}):',
            *(f"    {line}" for line in using),
        ]
    run_afresh(whole([*lines, *using], spec, for_the_card=False), folder)
    return Shipment(lines=whole([*lines, *using], spec, for_the_card=True), checked=["The lines run."])
