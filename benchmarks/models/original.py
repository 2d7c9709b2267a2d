"""A user's own model as it was given. Each loader names its subclass in the registry."""

import pkgutil
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.state import Arrays, Reference, State
from veribench.benchmarks.samples.encoders import Encoder
from veribench.benchmarks.samples.reference_libraries import Library
from veribench.benchmarks.task.task import Task
from veribench.core.common.errors import Skip
from veribench.core.schema import Input, Spec
from veribench.utils.config import ModelInfo, registry


class Original:
    """This one is a file that only its own runtime can run."""

    names_devices = False  # its graph does, so it must be loaded onto the device rather than moved there

    def __init__(self, spec: Spec, state: State) -> None:
        self.spec = spec
        self.state = state

    def inputs(self, model: ModelInfo) -> list[Input]:
        """What it takes, where that is known better once its libraries are loaded."""
        return model.inputs

    def check(self, task: Task, inputs: Arrays) -> None:
        """Raises Failure if it is not whole. This is done once for the same files and inputs."""

    def describe(self, model: ModelInfo) -> State:
        """The digests of all that decides what it computes."""
        return describe_files(list(map(Path, [model.path, *model.sidecars]))) if model.path else {}

    def reference(self, task: Task, inputs: Arrays) -> Reference:
        """Its outputs, which whatever is derived from it must match."""
        if task.outputs_as_it_is:
            return Reference(inputs, task.outputs_as_it_is(inputs), {})
        raise Skip(f"nothing here runs {self.spec.model} as it is, so a conversion of it could not be checked")

    def library(self, encoder: Encoder, device: str) -> Library | None:
        """The model as its library runs the raw samples that `encoder` takes. A bare file has no such library."""
        return None

    def module(self, device: Any = "cpu") -> Any:
        raise Skip(f"{self.spec.model} is no PyTorch model")


def original_of(spec: Spec, state: State) -> Original:
    name = registry().loaders[state["loader"]].original
    kind: type[Original] = pkgutil.resolve_name(name) if name else Original
    return kind(spec, state)
