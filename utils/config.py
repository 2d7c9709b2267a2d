"""The registry and the presets, read from data/."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from veribench.core.schema import Headline, Input, Mode, Strict

from pydantic import Field

DATA = Path(__file__).parent.parent / "data"
PARAM_TYPES = ("int", "count", "float", "str")  # "count" may be 0


class Defaults(Strict):
    precisions: list[str]
    otherwise: str | None = None  # for a GPU that has none of those precisions
    batch_sizes: list[int] = []  # none: the workload has no batch


class Workload(Strict):
    summary: str
    frameworks: list[str]
    gpu: Defaults
    cpu: Defaults
    headline: Headline = Field(default_factory=Headline)
    params: dict[str, Any] = {}  # what --script-args may set: its default, or its type if it has none
    framework_params: dict[str, dict[str, Any]] = {}
    sample_mb: float = 0  # working memory for each row of the batch, in fp32
    gmacs_per_million_parameters: float = 0.2  # for a model whose work is not known
    optimisable: bool = False  # it takes variants and int8
    own_models: bool = False
    rounds: int = 3
    timeout_s: float = 600.0

    def params_on(self, framework: str) -> dict[str, Any]:
        return self.params | self.framework_params.get(framework, {})

    def defaults_on(self, framework: str) -> dict[str, Any]:
        return {name: value for name, value in self.params_on(framework).items() if value not in PARAM_TYPES}


class Loader(Strict):
    frameworks: list[str]
    requires: list[str] = []
    imports: list[str] = []
    has_weights: bool = True  # whether --weights means anything
    prepares: bool = True
    has_graph: bool = False  # the file itself says what its inputs are
    is_sealed: bool = False  # compiled, so nothing can be derived from it


class Variant(Strict):
    frameworks: list[str] = ["pytorch"]
    requires: list[str] = []
    device: str | None = None


class ModelInfo(Strict):
    """What can be known of a model without loading it."""

    label: str = ""
    source: str = ""
    use_case: str
    loader: str
    repo: str | None = None
    path: str | None = None
    file: str | None = None  # a weights file that comes from elsewhere than the hub
    gated: bool = False
    download_mb: float | None = None
    parameters_m: float | None = None
    gmacs: float | None = None  # billions of multiply-adds for one sample
    working_gb: float | None = None  # a kernel's tensors, in fp32 on a GPU
    headline: Headline | None = None
    precision: str | None = None  # a file's own
    inputs: list[Input] = []
    gpu_precisions: list[str] = []  # its own defaults
    only_precisions: list[str] = []  # any other would be a wrong label
    params: dict[str, Any] = {}
    unavailable: str | None = None  # why it cannot be had


class Registry(Strict):
    workloads: dict[str, Workload]
    loaders: dict[str, Loader]
    models: dict[str, ModelInfo]
    variants: dict[str, Variant]
    groups: dict[str, list[str]]

    @property
    def use_cases(self) -> list[str]:
        return [name for name in self.workloads if name != "training"]


def workload_name(use_case: str, mode: Mode) -> str:
    return "training" if mode == "training" else use_case


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((DATA / name).read_text(encoding="utf-8"))


@cache
def registry() -> Registry:
    fields = _read("registry.toml")
    for name, model in fields["models"].items():
        model |= {"label": name, "source": name}
    return Registry.model_validate(fields)


@cache
def torchvision_models() -> dict[str, ModelInfo]:
    return {
        name: ModelInfo(label=name, source=name, use_case="classification", loader="torchvision", **facts)
        for name, facts in _read("torchvision.toml").items()
    }


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Each preset's summary and model entries, with those of the preset that it extends."""
    found = _read("presets.toml")
    for preset in found.values():
        if base := preset.pop("extends", None):
            preset["models"] = found[base]["models"] + preset["models"]
    return found


@cache
def texts() -> dict[str, Any]:
    return _read("texts.toml")
