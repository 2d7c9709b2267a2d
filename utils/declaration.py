"""What a back end declares of itself. Subclass `Backend`, which adds the planner's questions to this."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from veribench.core.common.errors import Skip, UsageError
from veribench.core.common.precision import PRECISIONS

TORCH_DEVICES = ("cpu", "cuda", "mps")  # those that the system's fingerprint lists
OWN_VARIANTS = "own"  # among `variants`: a class of the user's


@dataclass(frozen=True)
class FileKind:
    """A kind of model file. It is known by its first 64 bytes; its name proves nothing."""

    loader: str  # one of the registry's, or a new name for a graph that only runtimes read
    endings: tuple[str, ...]
    signature: bytes | None  # a regular expression for its start
    # From a path to the fields of a ModelInfo. One that needs the runtime is given as `module:function`, and runs in
    # a child. An input is an Input or a dict of its fields, in whose shape -1 is a free size.
    describe: Callable[[Path], dict[str, Any]] | str
    by_ending: bool = False  # also gets a file that matches no signature but has one of the endings

    def matches(self, start: bytes) -> bool:
        return self.signature is not None and re.match(self.signature, start, re.DOTALL) is not None


class Declaration:
    # Set when it is found.
    name = ""  # what --framework takes
    distribution: str | None = None  # the installed package that a plug-in came from

    title = ""  # in messages; by default its name
    packages: tuple[str, ...] = ()  # required, and recorded with each run; the runtime itself comes first
    wheels: str | None = None  # a regular expression for the runtime's packages, if it comes under several names

    workloads: Mapping[str, str] = {}  # for each workload, the module that a worker runs
    params: Mapping[str, Mapping[str, Any]] = {}  # for a workload, what --script-args may set here besides its own
    loaders: tuple[str, ...] = ()  # the kinds of model that it runs, besides those of its `file_kinds`
    file_kinds: tuple[FileKind, ...] = ()
    by_default = False  # runs without --framework, also where another back end can run the model

    axes: frozenset[str] = frozenset({"variant", "precision", "batch_size", "device", "threads", "weights", "profile"})
    precisions: tuple[str, ...] = tuple(PRECISIONS)  # that it can run an fp32 model in; a file's own always runs
    variants: tuple[str, ...] = ("eager",)
    devices: tuple[str, ...] = ("cpu",)
    device_probe: str | None = None  # a `module:function`, called in a child, that lists the devices present
    device_trial: str | None = None  # another, which takes one of those and raises unless it computes there
    takes_text = False  # inputs that are strings
    takes_lists = False  # inputs that are lists of tensors
    emulates_half = True  # on a CPU without the type, rather than computing in fp32

    server_option: str | None = None  # the request's field that says where its server is
    forkable = False  # workers may fork from a process that has imported its modules

    def is_runtime(self, package: str) -> bool:
        return bool(re.fullmatch(self.wheels, package)) if self.wheels else package in self.packages[:1]

    @contextlib.contextmanager
    def blamed(self, error_type: type[Exception]) -> Iterator[None]:
        """Turns a plug-in's bug into an error that names it."""
        try:
            yield
        except (Skip, UsageError):
            raise
        except Exception as error:
            if self.distribution is None:
                raise
            raise error_type(self.failure(error)) from error

    def failure(self, error: BaseException) -> str:
        return broken_plug_in(self.name, self.distribution, f"{type(error).__name__}: {error}")


def broken_plug_in(name: str, distribution: str | None, cause: str) -> str:
    return f"the plug-in {name}, from the package {distribution}, is broken ({cause})"


# MERGED: Finds the back ends: the built-in ones, and those that installed packages add.


GROUP = "veribench.backends"


def find_backends(
    built_in: Mapping[str, str], check: Callable[[Declaration], None]
) -> tuple[dict[str, Declaration], dict[str, str]]:
    """Those that work, and for each plug-in that does not, why. `check` raises on a declaration that is wrong."""
    found = {name: _load(metadata.EntryPoint(name, target, GROUP), check) for name, target in built_in.items()}
    broken = {}
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda each: each.name):
        try:
            if entry.name in found:
                raise ValueError("another back end has that name")
            found[entry.name] = _load(entry, check)
        except (Exception, SystemExit) as error:  # whatever its import does
            broken[entry.name] = broken_plug_in(entry.name, _package_of(entry), f"{type(error).__name__}: {error}")
    return found, broken


def _load(entry: metadata.EntryPoint, check: Callable[[Declaration], None]) -> Declaration:
    if not re.fullmatch(r"[\w.-]+", entry.name):
        raise ValueError("a back end's name may hold only letters, digits, dots and hyphens")
    backend_class = entry.load()
    if not (isinstance(backend_class, type) and issubclass(backend_class, Declaration)):
        raise TypeError(f"{entry.value} is no subclass of Backend")
    backend = backend_class()
    backend.name, backend.title, backend.distribution = entry.name, backend.title or entry.name, _package_of(entry)
    check(backend)
    # A worker in another environment needs the plug-in there too.
    backend.packages = tuple(map(_normalised, filter(None, [*backend.packages, backend.distribution])))
    return backend


def _package_of(entry: metadata.EntryPoint) -> str | None:
    return entry.dist.name if entry.dist else None


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
