"""The registry of workloads, loaders, models, variants and backends, and the presets and texts in data/."""

import importlib.util
import tomllib
from collections.abc import Collection, Iterable
from functools import cache
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Annotated, Any, Literal

from veribench.core.analysis.metrics.definitions import headline_for
from veribench.core.common.errors import UsageError, did_you_mean, unknown_name_error
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema import Headline, Input, Mode, StrictSchema
from veribench.core.schema.quality import DataKind, Target
from veribench.utils.declaration import (
    OWN_VARIANTS,
    TASK_LOADER,
    BackendDeclaration,
    describe_error,
    distribution_of,
    load_backend,
    load_plugins,
)

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

DATA = Path(__file__).parent.parent / "data"
PARAM_TYPES = ("int", "count", "float", "str")  # an "int" is positive, and a "count" may also be 0
BACKEND_ENTRY_POINTS = "veribench.backends"
WORKLOAD_ENTRY_POINTS = "veribench.workloads"

NamedHeadline = Annotated[Headline, BeforeValidator(lambda name: headline_for(name) if isinstance(name, str) else name)]


class Defaults(StrictSchema):
    """The precisions and batch sizes that a workload runs at on one kind of device, unless the user gives others."""

    precisions: list[str]
    otherwise: str | None = None  # the precision for a GPU that has none of those
    batch_sizes: list[int] = []  # empty if the workload has no batch


def _fp32_at_batch_one() -> Defaults:
    return Defaults(precisions=["fp32"], batch_sizes=[1])


class Workload(StrictSchema):
    """What the planner knows about a workload, such as classification.

    A built-in one is a table in data/registry.toml. An installed package adds one with an entry point in the group
    `veribench.workloads`, which has the workload's name and points to an object of this class.
    """

    summary: str  # one line for --list-benchmarks
    # The `module:Class` of its Task, which only workers import. With one, it runs on every backend that has a `worker`.
    task: str | None = None
    task_by_loader: dict[str, str] = {}  # another Task for the models of a loader, if they have little in common
    imports: list[str] = []  # other modules that its timed step needs, which the fork template imports once
    # Its own models, which `--use-case NAME` runs. Each has fields of a ModelInfo, and by default the task builds it.
    models: dict[str, dict[str, Any]] = {}
    default_model: str | None = None  # for a worker that runs alone without --model; by default the first of `models`
    gpu: Defaults = Field(default_factory=_fp32_at_batch_one)
    cpu: Defaults = Field(default_factory=_fp32_at_batch_one)
    headline: NamedHeadline = Field(default_factory=Headline)
    params: dict[str, Any] = {}  # what --script-args may set: each one's default, or one of PARAM_TYPES if it has none
    optimisable: bool = False  # whether variants and int8 apply to it
    is_llm: bool = False  # whether the compile variant and the precisions for language models apply to it
    own_models: bool = False  # whether it runs any model of the user's, on inputs that the user may describe
    rounds: int = 3
    timeout_s: float = 600.0
    can_train: bool = False  # whether its models have a training step, for --mode training
    can_be_paced: bool = True  # whether --rate applies to it
    has_throughput: bool = True  # whether it reports samples a second
    has_metrics_per_shape: bool = False  # whether it reports METRIC[SHAPE] for each of its shapes
    presets_need_gpu: bool = False  # whether, without a GPU, its models run only if the user names them
    uses_reference_photo: bool = False  # whether its answer check does, so that the plan lists that download

    # The user's data.
    data: list[DataKind] = []  # the kinds that --data may be
    is_scored: bool = True  # whether quality is measured on that data. If not, the data only supplies inputs
    timed_samples: int = 0  # about how many of its texts or clips a round times. With 0, it times built-in inputs
    takes_pairs: bool = False  # whether a sample may be a pair of texts
    ranks_passages: bool = False  # whether a table of queries and passages is scored by the model's ranking
    answers: Target | None = None  # what it is scored against, if the data has that

    # Estimates of memory and time, for planning.
    sample_mb: float = 0  # working memory for each row of the batch, in fp32
    gmacs_per_million_parameters: float = 0.2  # for a model whose multiply-adds are not known
    loads_on_the_host: Literal["as it runs", "in fp32", "nothing"] = "in fp32"  # before the model moves to a GPU

    # The code in an export of a transformers model for PyTorch.
    transformers_class: str | None = None  # the class that loads it; by default the model's own class
    transformers_call: str = "model(**tensors).to_tuple()"  # the expression that gives its outputs

    # The registry fills these in.
    distribution: str | None = None  # the installed package that it came from
    frameworks: list[str] = []  # the backends that run it
    framework_params: dict[str, dict[str, Any]] = {}  # the parameters that each backend adds to `params`

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(fields.keys() - cls.model_fields.keys()):
            raise ValueError(f"a Workload has no field {name}.{did_you_mean(name, cls.model_fields)}")
        return fields

    @property
    def worker_imports(self) -> list[str]:
        """The modules that a worker needs for this workload, whichever backend runs it."""
        return [self.task.partition(":")[0], *self.imports] if self.task else self.imports

    def backend_params(self, framework: str) -> dict[str, Any]:
        """Return all the parameters that it has on a backend, each with its default or its type."""
        return self.params | self.framework_params.get(framework, {})

    def backend_param_defaults(self, framework: str) -> dict[str, Any]:
        """Return the parameters that have a default on a backend, each with that default."""
        return {name: value for name, value in self.backend_params(framework).items() if value not in PARAM_TYPES}


class Loader(StrictSchema):
    """A form in which a model can come, such as a torchvision name or an ONNX file, and what can be done with it."""

    frameworks: list[str] = []  # the backends that run it, which the registry fills in
    requires: list[str] = []  # packages
    imports: list[str] = []  # modules that the fork template imports once
    has_weights: bool = True  # whether --weights means anything
    prepares: bool = True  # whether a cell has work to do once, before its rounds
    has_graph: bool = False  # the file itself says what its inputs are
    is_sealed: bool = False  # it is compiled, so no variant or other precision can be made from it
    is_torch: bool = True  # it gives a torch module, which can take a variant and be exported
    is_traced: bool = False  # it is a graph of torch operators, without the layers that quantizing replaces
    refuses_variants: list[str] = []
    takes_kwargs: bool = False  # whether --kwargs applies
    needs_architecture: bool = False  # the file holds only weights, so --architecture must say what they are for
    builds_from_code: bool = False  # with random weights, nothing has to be downloaded
    random_weights_need: str | None = None  # otherwise, what the user can supply to get random weights
    borrows_weights: bool = False  # a model's `repo` is another library's, and gives only the weights
    keeps_weights_in_torch_hub: bool = False
    original: str | None = None  # the `module:Class`, an Original, that runs such a model as it was given

    @property
    def native_backend(self) -> str:
        """The backend that runs such a model as it is, without converting it."""
        return self.frameworks[0]


class Variant(StrictSchema):
    """What the planner knows about a built-in variant, whose code is in benchmarks/base/variants.py."""

    frameworks: list[str] = ["pytorch"]
    requires: list[str] = []
    device: str | None = None  # the only kind of device that it works on
    building_s: float = 0  # an estimate of how long it takes to compile


class ModelInfo(StrictSchema):
    """What can be known about a model without loading it."""

    label: str = ""  # its name in reports
    source: str = ""  # what a worker looks it up by
    use_case: str
    loader: str
    repo: str | None = None  # its id on the Hugging Face hub
    path: str | None = None  # a local file or folder
    sidecars: list[str] = []  # files beside `path` that are part of the model
    file: str | None = None  # a weights file that comes from elsewhere than the hub
    gated: bool = False  # the hub gives it only to those who have accepted its licence
    download_mb: float | None = None
    parameters_m: float | None = None  # in millions
    largest_part_m: float | None = None  # the parameters of a pipeline's largest model, in millions
    gmacs: float | None = None  # billions of multiply-adds for one sample
    sample_mb: float | None = None  # working memory for each row of the batch, in place of its workload's
    training_mb: float | None = None  # the same, for training
    token_mb: float | None = None  # a language model's key-value cache for each token, in fp32
    working_gb: float | None = None  # a kernel's tensors, in fp32 on a GPU
    headline: NamedHeadline | None = None
    precision: str | None = None  # the precision that a file already has
    inputs: list[Input] = []
    sample_outputs: list[str] = []  # files of the outputs that its authors got for their sample inputs
    training_operators: list[str] = []  # the operators of its graph that are in training mode
    classes: list[str] = []  # their names, if its config gives them
    real_use_case: str | None = None  # the one that does its whole job, if it defaults to another
    architecture: str | None = None  # for a file that holds only weights
    holds: str | None = None  # what such a file holds, in words for a message
    is_not_downloaded: bool = False  # it is a file on the hub, which a dry run does not download
    other_files: list[str] = []  # the model files in a repository that has no weights for torch
    gpu_precisions: list[str] = []  # its default precisions on a GPU, in place of its workload's
    only_precisions: list[str] = []  # if given, any other precision would be a wrong label
    params: dict[str, Any] = {}  # its own values for its workload's parameters
    unavailable: str | None = None  # why it cannot be downloaded or loaded


class Registry(StrictSchema):
    """Everything that can be named in a request. Get it from `registry()`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    workloads: dict[str, Workload] = {}
    loaders: dict[str, Loader]
    models: dict[str, ModelInfo]
    variants: dict[str, Variant]
    groups: dict[str, list[str]]
    backends: dict[str, BackendDeclaration] = {}
    # A message for each plugin that could not be used. The key is a backend's name, or `workload:NAME`.
    broken_backends: dict[str, str] = {}

    @property
    def use_cases(self) -> list[str]:
        """The names that --use-case takes. Training is left out, since --mode chooses it."""
        return [name for name in self.workloads if name != "training"]

    @property
    def devices(self) -> list[str]:
        """The kinds of device that at least one backend runs on."""
        return list(dict.fromkeys(kind for backend in self.backends.values() for kind in backend.devices))

    def workload(self, use_case: str, mode: Mode) -> Workload:
        """Return the workload that a cell runs.

        A hub model whose config could not be read has no known use case, and is planned as a forward pass.
        """
        return self.workloads.get(workload_name(use_case, mode), self.workloads["forward"])

    def _add_installed_workload(self, entry: EntryPoint) -> None:
        if entry.name in self.workloads:
            raise ValueError("another workload has that name")
        declared = entry.load()
        if not isinstance(declared, Workload):
            raise TypeError(f"{entry.value} is no Workload object")
        module, _, class_name = (declared.task or "").partition(":")
        if not (module and class_name and declared.models):
            raise ValueError('it must declare `task`, as "module:Class", and `models`')
        _check_modules_exist(declared.worker_imports)
        _check_known("precision", [*declared.cpu.precisions, *declared.gpu.precisions], PRECISIONS)
        filled_in: dict[str, Any] = {"distribution": distribution_of(entry), "frameworks": [], "framework_params": {}}
        self._add_workload(entry.name, declared.model_copy(update=filled_in))

    def _add_workload(self, name: str, workload: Workload) -> None:
        """Add the workload and its own models. Nothing is added if one of those is declared wrongly."""
        models = {}
        for label, fields in workload.models.items():
            if label in self.models or label in self.groups or label in torchvision_models():
                raise ValueError(f"another model has the name {label}")
            names = {"label": label, "source": label, "use_case": name}
            models[label] = ModelInfo.model_validate({"loader": TASK_LOADER} | fields | names)
            _check_known("loader", [models[label].loader], self.loaders)
        workload.default_model = workload.default_model or next(iter(models), None)
        self.workloads[name] = workload
        self.models |= models

    def _check_backend(self, backend: BackendDeclaration) -> None:
        """Raise an error that says what is wrong, if the backend declares too little or names what does not exist."""
        if not (backend.worker or backend.workloads) or not (backend.loaders or backend.file_kinds):
            raise ValueError("it must declare `worker` or `workloads`, and `loaders` or `file_kinds`")
        if backend.distribution:
            _check_modules_exist(filter(None, [backend.worker, *backend.workloads.values()]))
        _check_known("workload", [*backend.workloads.keys(), *backend.params], self.workloads)
        _check_known("loader", backend.loaders, self.loaders)
        _check_known("precision", backend.precisions, PRECISIONS)
        _check_known("variant", backend.variants, [*self.variants, OWN_VARIANTS])

    def _add_backend(self, entry: EntryPoint) -> None:
        """Add a backend, and list it with the workloads, loaders and variants that it declares."""
        if entry.name in self.backends:
            raise ValueError("another backend has that name")
        backend = load_backend(entry)
        self._check_backend(backend)
        if backend.worker:
            with_a_task = [name for name, workload in self.workloads.items() if workload.task]
            backend.workloads = dict.fromkeys(with_a_task, backend.worker) | dict(backend.workloads)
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


def _check_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown_name_error(kind, name, list(known))


def _check_modules_exist(modules: Iterable[str]) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            raise ValueError(f"it has no module {module}")


def workload_name(use_case: str, mode: Mode) -> str:
    """Return the name of the workload that runs a use case in a mode."""
    return "training" if mode == "training" else use_case


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((DATA / name).read_text(encoding="utf-8"))


@cache
def registry() -> Registry:
    """Return the registry: data/registry.toml, with the workloads and backends that installed packages add."""
    fields = _read("registry.toml")
    for name, model in fields["models"].items():
        model |= {"label": name, "source": name}
    for variant in fields["variants"].values():
        variant["frameworks"] = []
    workloads, backends = fields.pop("workloads"), fields.pop("backends")
    known = Registry.model_validate(fields)
    # Workloads come first, since a backend is listed with those that exist when it is added.
    for name, workload in workloads.items():
        try:
            known._add_workload(name, Workload.model_validate(workload))
        except ValueError as error:
            raise UsageError(f"[workloads.{name}] in data/registry.toml is wrong ({describe_error(error)}).") from error
    for name, message in load_plugins(WORKLOAD_ENTRY_POINTS, known._add_installed_workload).items():
        known.broken_backends[f"workload:{name}"] = message
    for name, target in backends.items():
        known._add_backend(EntryPoint(name, target, BACKEND_ENTRY_POINTS))
    known.broken_backends |= load_plugins(BACKEND_ENTRY_POINTS, known._add_backend)
    return known


@cache
def torchvision_models() -> dict[str, ModelInfo]:
    """Return torchvision's classifiers by name, without importing torchvision."""
    return {
        name: ModelInfo(label=name, source=name, use_case="classification", loader="torchvision", **facts)
        for name, facts in _read("torchvision.toml").items()
    }


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Return each preset's summary and model entries, including the entries of the preset that it extends."""
    by_name = _read("presets.toml")
    for preset in by_name.values():
        if base := preset.pop("extends", None):
            preset["models"] = by_name[base]["models"] + preset["models"]
    return by_name


@cache
def texts() -> dict[str, Any]:
    """Return the built-in prompts and sample texts of data/texts.toml."""
    return _read("texts.toml")
