"""What runtimes share when they convert a model: finding and caching a conversion, and adding up the work by type."""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from veribench.benchmarks.base.state import FACTS_FILE, State, read_facts
from veribench.benchmarks.task import Task
from veribench.core.common.cache import cached_folder, content_digest
from veribench.core.common.errors import Failure, Skip
from veribench.core.schema.quality import QuantizationRecipe
from veribench.utils.config import registry

Conversion = TypeVar("Conversion")


def is_torch_model(task: Task) -> bool:
    """Return whether the task's model is a torch module, which other runtimes get as an export to ONNX."""
    return registry().loaders[task.state["loader"]].is_torch


def has_static_export(task: Task) -> bool:
    """Return whether the timed graph was exported from torch with fixed shapes, so a more general one may exist."""
    return is_torch_model(task) and not task.has_independent_rows


def with_dynamic_axes(task: Task) -> Task:
    """Return a copy of the task whose export to ONNX leaves as many axes dynamic as the model allows."""
    return type(task)(task.spec, task.params, task.state | {"opens_its_axes": True})


def conversion_for(task: Task, conversions: Mapping[str, Conversion], is_needed: bool) -> Conversion | None:
    """Return a runtime's function that makes the cell's precision, or None if the model needs none.

    `is_needed` says whether the runtime needs such a function for that precision. If its table disagrees, the cell
    would get a wrong label, so that is an error.
    """
    precision = task.spec.precision
    if not task.needs_conversion:
        return None
    if is_needed == (precision in conversions):
        return conversions.get(precision)
    title = registry().backends[task.spec.framework].title
    if is_needed:
        raise Skip(f"{title} has no conversion to {precision}")
    raise Failure(f"{title} has a conversion to {precision}, so its entry in PRECISIONS needs is_quantized=True")


def code_digest(conversion: Callable[..., Any]) -> str:
    """Return a digest of a conversion's module for its cache key, so that no edit leaves an old model in use."""
    return content_digest([Path(inspect.getfile(conversion))])


def cached_conversion(
    kind: str, key: list[Any], file_name: str, convert: Callable[[Path], QuantizationRecipe | None]
) -> tuple[Path, State]:
    """Return a converted model's path and its entries for the task's state. It is converted only if not cached.

    `kind` is the folder of the cache, and `key` holds everything that decides the result. `convert` writes the model
    to the path that it gets, and returns the int8 recipe if it quantized.
    """

    def build(folder: Path) -> None:
        recipe = convert(folder / file_name)
        (folder / FACTS_FILE).write_text(json.dumps({"recipe": recipe.to_dict()} if recipe else {}))

    folder = cached_folder(kind, key, build)
    return folder / file_name, read_facts(folder)


def sizes_on_disk(files: list[Path]) -> State:
    """Return the size of a whole model and of its weights. `files` is the graph, and then any files of weights."""
    sizes_gb = [file.stat().st_size / 1e9 for file in files]
    return {"disk_gb": sum(sizes_gb), "weights_gb": sum(sizes_gb[1:]) or None}


def work_by_type(operators: Iterable[tuple[str, float, float]]) -> dict[str, float]:
    """Return the multiply-adds done in each type, from each operator's type, multiply-adds and output elements.

    If no operator has multiply-adds that can be counted, the output elements are added up instead.
    """
    operators = list(operators)
    has_multiply_adds = any(multiply_adds for _, multiply_adds, _ in operators)
    totals: defaultdict[str, float] = defaultdict(float)
    for dtype, multiply_adds, elements in operators:
        totals[dtype] += multiply_adds if has_multiply_adds else elements
    return {dtype: total for dtype, total in totals.items() if total}
