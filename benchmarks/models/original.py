"""The user's model as it was given, before any conversion. Each loader names its subclass in the registry."""

import pkgutil
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_files
from veribench.benchmarks.base.state import Arrays, Reference, State
from veribench.benchmarks.samples.encoders import Encoder
from veribench.benchmarks.samples.reference_libraries import LibraryModel
from veribench.benchmarks.task import Task
from veribench.core.common.errors import Skip
from veribench.core.schema import Input, Spec
from veribench.utils.config import ModelInfo, registry


class OriginalModel:
    """The user's model in the form that it was given in.

    This base class is for a file that only its runtime can run.
    """

    must_load_on_device = False  # its graph names a device, so it must be loaded onto one rather than moved there

    def __init__(self, spec: Spec, state: State) -> None:
        self.spec = spec
        self.state = state

    def inputs(self, model: ModelInfo) -> list[Input]:
        """Return the model's inputs. A subclass may know them better than planning, which loads no library."""
        return model.inputs

    def check(self, task: Task, inputs: Arrays) -> None:
        """Raise Failure if the model is incomplete. This is done once for the same files and inputs."""

    def describe(self, model: ModelInfo) -> State:
        """Return the digests of everything that decides what the model computes."""
        return describe_files(list(map(Path, [model.path, *model.sidecars]))) if model.path else {}

    def reference(self, task: Task, inputs: Arrays) -> Reference:
        """Return the model's outputs for these inputs, which anything derived from it must match."""
        if task.run_original:
            return Reference(inputs, task.run_original(inputs), {})
        raise Skip(f"nothing here runs {self.spec.model} as it is, so a conversion of it could not be checked")

    def library(self, encoder: Encoder, device: str) -> LibraryModel | None:
        """Load the model as its own library runs the raw samples that `encoder` takes. A bare file has no library."""
        return None

    def module(self, device: Any = "cpu") -> Any:
        """Return the model as a torch module that takes its inputs by position. Raise Skip if it is not one."""
        raise Skip(f"{self.spec.model} is not a PyTorch model")


def original_model(spec: Spec, state: State) -> OriginalModel:
    """Return the user's model, in the class that the registry names for its loader."""
    name = registry().loaders[state["loader"]].original
    cls: type[OriginalModel] = pkgutil.resolve_name(name) if name else OriginalModel
    return cls(spec, state)
