"""What a backend declares about itself, and how backends and other plugins are loaded from entry points."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Skip, UsageError
from veribench.core.common.precision import PRECISIONS

from pydantic import ValidationError

TORCH_DEVICES = ("cpu", "cuda", "mps")  # the kinds of device that the system's fingerprint lists
OWN_VARIANTS = "own"  # in a backend's `variants`, this stands for any class of the user's
TASK_LOADER = "task"  # the loader of a model that its workload's task builds by itself
# The loaders that give a torch module which can be exported to ONNX.
EXPORTABLE_LOADERS = (
    "torchvision",
    "timm",
    "transformers",
    "ultralytics",
    "pickle",
    "live",
    "state_dict",
    "callable",
    "exported",
    TASK_LOADER,
)


@dataclass(frozen=True)
class FileKind:
    """A kind of model file. It is recognised by its first 64 bytes, since a file's name proves nothing."""

    loader: str  # one of the registry's loaders, or a new name for a graph that only runtimes read
    endings: tuple[str, ...]
    signature: bytes | None  # a regular expression for the start of the file
    # Takes a path, and returns fields of a ModelInfo. If it needs the runtime, give it as `module:function`, and it is
    # called in a child process. Each input is an Input or a dict of its fields, in whose shape -1 is a dynamic size.
    describe: Callable[[Path], dict[str, Any]] | str
    by_ending: bool = False  # a file that matches no signature is also of this kind, if it has one of the endings

    def matches(self, start: bytes) -> bool:
        """Return whether a file that starts with these bytes has this kind's signature."""
        return self.signature is not None and re.match(self.signature, start, re.DOTALL) is not None


class BackendDeclaration:
    """The facts about a backend. Subclass `Backend`, which adds the methods that the planner calls."""

    # These two are set when the backend is loaded.
    name = ""  # what --framework takes
    distribution: str | None = None  # the installed package that a plugin came from

    title = ""  # its name in messages; by default `name`
    packages: tuple[str, ...] = ()  # required, and recorded with each run; the runtime itself comes first
    wheels: str | None = None  # a regular expression for the runtime's package, if it comes under several names

    worker: str | None = None  # the module that runs every workload that has a task, installed ones included
    # The worker's module for each workload, where that is not `worker`. The registry adds those that `worker` runs.
    workloads: Mapping[str, str] = {}
    params: Mapping[str, Mapping[str, Any]] = {}  # for each workload, extra --script-args that it has on this backend
    loaders: tuple[str, ...] = ()  # the kinds of model that it runs, besides those of its `file_kinds`
    file_kinds: tuple[FileKind, ...] = ()
    by_default = False  # it runs without --framework, even where another backend can run the model

    axes: frozenset[str] = frozenset({"variant", "precision", "batch_size", "device", "threads", "weights", "profile"})
    # The precisions that it can run an fp32 model in. A file's own always runs.
    precisions: tuple[str, ...] = tuple(name for name, precision in PRECISIONS.items() if not precision.only_for_llms)
    variants: tuple[str, ...] = ("eager",)
    devices: tuple[str, ...] = ("cpu",)
    device_probe: str | None = None  # a `module:function`, called in a child process, that lists the devices present
    device_trial: str | None = None  # another, which takes one of those devices and raises unless it computes there
    takes_text = False  # whether an input may be a string
    takes_lists = False  # whether an input may be a list of tensors
    emulates_half = True  # on a CPU without fp16 or bf16, it emulates the type instead of computing in fp32

    server_option: str | None = None  # the field of the request that says where its server is
    forkable = False  # workers may fork from a process that has imported its modules

    def is_runtime(self, package: str) -> bool:
        """Return whether the package is this backend's runtime itself."""
        return bool(re.fullmatch(self.wheels, package)) if self.wheels else package in self.packages[:1]

    @contextlib.contextmanager
    def plugin_errors_as(self, error_type: type[Exception]) -> Iterator[None]:
        """Turn an unexpected error of a plugin into an `error_type` that names it. A built-in's errors pass as is."""
        try:
            yield
        except (Skip, UsageError):
            raise
        except Exception as error:
            if self.distribution is None:
                raise
            raise error_type(_broken_plugin_message(self.name, self.distribution, error)) from error


def load_plugins(group: str, register: Callable[[metadata.EntryPoint], None]) -> dict[str, str]:
    """Call `register` on each installed entry point of the group. Return a message for each one that failed."""
    broken = {}
    for entry in sorted(metadata.entry_points(group=group), key=lambda entry: entry.name):
        try:
            if not re.fullmatch(r"[\w.-]+", entry.name):
                raise ValueError("its name may hold only letters, digits, dots and hyphens")
            register(entry)
        except (Exception, SystemExit) as error:  # importing a plugin runs its code, which may do anything
            broken[entry.name] = _broken_plugin_message(entry.name, distribution_of(entry), error)
    return broken


def load_backend(entry: metadata.EntryPoint) -> BackendDeclaration:
    """Import the class that the entry point names, and return an instance that knows its name and its package."""
    backend_class = entry.load()
    if not (isinstance(backend_class, type) and issubclass(backend_class, BackendDeclaration)):
        raise TypeError(f"{entry.value} is no subclass of Backend")
    backend = backend_class()
    backend.name, backend.title, backend.distribution = entry.name, backend.title or entry.name, distribution_of(entry)
    for field in ("packages", "devices", "file_kinds"):
        if not isinstance(getattr(backend, field), tuple | list):
            raise TypeError(f"`{field}` must be a tuple")
    if not all(isinstance(kind, FileKind) for kind in backend.file_kinds):
        raise TypeError("`file_kinds` must hold FileKind objects")
    # A worker in another environment needs the plugin there too.
    backend.packages = tuple(map(_normalised, filter(None, [*backend.packages, backend.distribution])))
    return backend


def distribution_of(entry: metadata.EntryPoint) -> str | None:
    """Return the name of the installed package that has the entry point, or None for a built-in one."""
    return entry.dist.name if entry.dist else None


def _broken_plugin_message(name: str, distribution: str | None, error: BaseException) -> str:
    return f"the plugin {name}, from the package {distribution}, is broken ({describe_error(error)})"


def describe_error(error: BaseException) -> str:
    """Return an error in a declaration as one line. Of a validation error, that is the first problem and its field."""
    if not isinstance(error, ValidationError):
        return f"{type(error).__name__}: {error}"
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    return ": ".join(filter(None, [field, first["msg"].removeprefix("Value error, ")]))


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
