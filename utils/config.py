"""What Veribench knows before it is asked anything: the registry, with the back ends, and the presets."""

import importlib.util
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from veribench.core.analysis.metrics.definitions import headline_for
from veribench.core.common.errors import unknown
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema import Headline, Input, Mode, Strict
from veribench.core.schema.quality import DataKind, Target
from veribench.utils.declaration import OWN_VARIANTS, Declaration, FileKind, find_backends

from pydantic import BeforeValidator, ConfigDict, Field

DATA = Path(__file__).parent.parent / "data"
PARAM_TYPES = ("int", "count", "float", "str")  # "count" may be 0

NamedHeadline = Annotated[Headline, BeforeValidator(lambda each: headline_for(each) if isinstance(each, str) else each)]


class Defaults(Strict):
    precisions: list[str]
    otherwise: str | None = None  # for a GPU that has none of those precisions
    batch_sizes: list[int] = []  # none: the workload has no batch


class Workload(Strict):
    summary: str
    frameworks: list[str] = []  # here and below, filled in from what the back ends declare
    gpu: Defaults
    cpu: Defaults
    headline: NamedHeadline = Field(default_factory=Headline)
    params: dict[str, Any] = {}  # what --script-args may set: its default, or its type if it has none
    framework_params: dict[str, dict[str, Any]] = {}
    sample_mb: float = 0  # working memory for each row of the batch, in fp32
    gmacs_per_million_parameters: float = 0.2  # for a model whose work is not known
    data: list[DataKind] = []  # what --data may be
    is_scored: bool = True  # on that data. If not, the data is only its inputs
    takes_pairs: bool = False  # of texts
    answers: Target | None = None  # what it is scored against, where the data has that
    loads_on_the_host: Literal["as it runs", "in fp32", "nothing"] = "in fp32"  # before it moves to a GPU
    optimisable: bool = False  # it takes variants and int8
    own_models: bool = False
    can_train: bool = False  # its models have a training step, for --mode training
    has_throughput: bool = True  # it reports samples a second
    has_metrics_per_shape: bool = False  # it reports METRIC[SHAPE] for each of its shapes
    presets_need_gpu: bool = False  # without a GPU, its models run only if the user names them
    uses_reference_photo: bool = False  # its answer check does, so the plan lists that download
    rounds: int = 3
    timeout_s: float = 600.0

    def params_on(self, framework: str) -> dict[str, Any]:
        return self.params | self.framework_params.get(framework, {})

    def defaults_on(self, framework: str) -> dict[str, Any]:
        return {name: value for name, value in self.params_on(framework).items() if value not in PARAM_TYPES}


class Loader(Strict):
    """A way of holding a model, and what can be done with one that is held so."""

    frameworks: list[str] = []
    requires: list[str] = []
    imports: list[str] = []
    has_weights: bool = True  # whether --weights means anything
    prepares: bool = True
    has_graph: bool = False  # the file itself says what its inputs are
    is_sealed: bool = False  # compiled, so nothing can be derived from it
    is_torch: bool = True  # it gives a torch module, which can take a variant and be exported
    is_traced: bool = False  # a graph of torch operators, without the layers that quantizing replaces
    refuses_variants: list[str] = []
    takes_kwargs: bool = False
    needs_architecture: bool = False
    builds_from_code: bool = False  # random weights need nothing to be downloaded
    random_weights_need: str | None = None  # what they need otherwise, where the user can supply it
    borrows_weights: bool = False  # a model's `repo` is another library's, and gives only the weights
    keeps_weights_in_torch_hub: bool = False
    original: str | None = None  # the `module:Class`, an Original, that runs such a model as it was given

    @property
    def home(self) -> str:
        """The framework that runs such a model as it is."""
        return self.frameworks[0]


class Variant(Strict):
    frameworks: list[str] = ["pytorch"]
    requires: list[str] = []
    device: str | None = None
    building_s: float = 0  # a guess of how long it takes to make


class ModelInfo(Strict):
    """What can be known of a model without loading it."""

    label: str = ""
    source: str = ""
    use_case: str
    loader: str
    repo: str | None = None
    path: str | None = None
    sidecars: list[str] = []  # files beside `path` that are part of the model
    file: str | None = None  # a weights file that comes from elsewhere than the hub
    gated: bool = False
    download_mb: float | None = None
    parameters_m: float | None = None
    largest_part_m: float | None = None  # of a pipeline's parameters
    gmacs: float | None = None  # billions of multiply-adds for one sample
    sample_mb: float | None = None  # in place of its workload's, as is the next for training
    training_mb: float | None = None
    token_mb: float | None = None  # of a language model's key-value cache, in fp32
    working_gb: float | None = None  # a kernel's tensors, in fp32 on a GPU
    headline: NamedHeadline | None = None
    precision: str | None = None  # a file's own
    inputs: list[Input] = []
    sample_outputs: list[str] = []  # files of what its makers got for the sample data of its inputs
    training_operators: list[str] = []  # in its graph
    classes: list[str] = []  # their names, where its config tells them
    real_use_case: str | None = None  # the one that does its job, where a forward pass was not asked for by name
    architecture: str | None = None  # for a file of weights alone
    holds: str | None = None  # what kind of such file it is, in words
    is_unread: bool = False  # a file on the hub, which a dry run does not download
    other_files: list[str] = []  # the models in a repository that has no weights for torch
    gpu_precisions: list[str] = []  # its own defaults
    only_precisions: list[str] = []  # any other would be a wrong label
    params: dict[str, Any] = {}
    unavailable: str | None = None  # why it cannot be had


class Registry(Strict):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    workloads: dict[str, Workload]
    loaders: dict[str, Loader]
    models: dict[str, ModelInfo]
    variants: dict[str, Variant]
    groups: dict[str, list[str]]
    backends: dict[str, Declaration] = {}
    broken_backends: dict[str, str] = {}  # plug-ins that could not be used, each with the cause

    @property
    def use_cases(self) -> list[str]:
        return [name for name in self.workloads if name != "training"]

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(kind for backend in self.backends.values() for kind in backend.devices))

    def workload(self, use_case: str, mode: Mode) -> Workload:
        """A hub model whose config could not be read has no known use case, and is planned as a forward pass."""
        return self.workloads.get(workload_name(use_case, mode), self.workloads["forward"])

    def _check(self, backend: Declaration) -> None:
        if not backend.workloads or not (backend.loaders or backend.file_kinds):
            raise ValueError("it must declare `workloads`, and `loaders` or `file_kinds`")
        for field in ("packages", "devices", "file_kinds"):
            if not isinstance(getattr(backend, field), tuple | list):
                raise TypeError(f"`{field}` must be a tuple")
        if not all(isinstance(kind, FileKind) for kind in backend.file_kinds):
            raise TypeError("`file_kinds` must hold FileKind objects")
        for module in backend.workloads.values() if backend.distribution else ():
            if not importlib.util.find_spec(module):
                raise ValueError(f"it has no module {module}")
        for kind, declared, known in [
            ("workload", [*backend.workloads.keys(), *backend.params], list(self.workloads)),
            ("loader", backend.loaders, list(self.loaders)),
            ("precision", backend.precisions, list(PRECISIONS)),
            ("variant", backend.variants, [*self.variants, OWN_VARIANTS]),
        ]:
            for name in declared:
                if name not in known:
                    raise unknown(kind, name, known)

    def _add(self, backend: Declaration) -> None:
        self.backends[backend.name] = backend
        for kind in backend.file_kinds:
            graph = Loader(has_weights=False, has_graph=True, is_torch=False)
            self.loaders.setdefault(kind.loader, graph)
        for name in dict.fromkeys([*backend.loaders, *(kind.loader for kind in backend.file_kinds)]):
            self.loaders[name].frameworks.append(backend.name)
        for name in backend.workloads:
            self.workloads[name].frameworks.append(backend.name)
        for name, params in backend.params.items():
            self.workloads[name].framework_params[backend.name] = dict(params)
        for name, variant in self.variants.items():
            if name in backend.variants:
                variant.frameworks.append(backend.name)


def workload_name(use_case: str, mode: Mode) -> str:
    return "training" if mode == "training" else use_case


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((DATA / name).read_text(encoding="utf-8"))


@cache
def registry() -> Registry:
    fields = _read("registry.toml")
    for name, model in fields["models"].items():
        model |= {"label": name, "source": name}
    for variant in fields["variants"].values():
        variant["frameworks"] = []
    built_in = fields.pop("backends")
    known = Registry.model_validate(fields)
    backends, known.broken_backends = find_backends(built_in, known._check)
    for backend in backends.values():
        known._add(backend)
    return known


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
