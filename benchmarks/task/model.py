"""The part of a task that describes the model and its inputs."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

from veribench.benchmarks.base.model_sources import source_files, weights_digest
from veribench.benchmarks.base.state import INPUTS_FILE, Arrays, Infer, State, read_arrays
from veribench.core.common.cache import content_digest, package_versions
from veribench.core.common.errors import Failure
from veribench.core.schema import Spec, TimedInput
from veribench.utils.config import ModelInfo, registry
from veribench.utils.declaration import TASK_LOADER
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

LIBRARIES = ("torch", "torchvision", "timm", "transformers", "ultralytics", "pillow")  # their versions key the caches
CALIBRATION_ROWS = 16  # the number of built-in samples that calibrate static int8 if the user gives no data

Postprocess = Callable[[list[Any]], list[Any]]

_last_built: dict[str, Any] = {}


class TaskModel(ABC):
    """A model and its inputs, for one cell. Workloads subclass `Task`, which adds the answer check to this.

    `spec` is the cell, `params` holds the workload's parameters, and `state` holds what preparing the cell found out.
    Import torch inside the methods that need it, so that a round on another runtime does not load it.
    """

    version: ClassVar[int] = 1  # raise it when the inputs or the model's wrapper change, to start a new history
    min_rows: ClassVar[int] = 1  # the number of distinct rows that the answer check needs, whatever the batch size
    has_independent_rows: ClassVar[bool] = True  # also, every input and output has the batch as its first axis
    dynamic_axes: ClassVar[tuple[str, ...]] = ("batch",)  # every input's leading axes that stay dynamic in an export

    run_original: Infer | None = None  # set by a runtime, to run a file that no other runtime can read
    input_override: Arrays | None = None  # replaces the timed inputs, to build the model for another shape

    def __init__(self, spec: Spec, params: dict[str, Any], state: Mapping[str, Any]) -> None:
        self.spec = spec
        self.params = params
        self.state = cast(State, dict(state))
        self.batch_size = spec.batch_size or 1

    # The model.

    @abstractmethod
    def build(self) -> Any:
        """Return the model as a `torch.nn.Module` in fp32, on the CPU.

        Its `forward` takes the inputs by position, in the order of `make_inputs`, and returns a tensor or a tuple of
        tensors. Other runtimes run its export to ONNX. It is called in several processes, and must give the same
        weights in each: unless you override `fetch`, torch is seeded first, so freshly initialised layers are fine.
        """

    def checked_build(self) -> Any:
        """Return what `build` does. Raise Failure if that is no module."""
        module = self.build()
        if not callable(module):
            raise Failure(f"{type(self).__name__}.build must return a torch.nn.Module, not {type(module).__name__}")
        return module

    def fetch(self, model: ModelInfo) -> State:
        """Download what `build` needs, and return JSON values to add to `self.state`. It runs once for the cell.

        The result must identify the model by `weights_digest` and `settings_digest`, which key every cache; see
        `describe_files` and `describe_folder`. Its `params` override the workload's defaults.

        The default downloads nothing, and applies the model's own `params`. It identifies the model by the weights
        that `build` returns, and by the source code of the task and its layers.
        """
        import torch

        self.params = self.params | model.params | self.spec.params
        torch.manual_seed(0)
        module = self.checked_build()
        return {
            "params": model.params,
            "is_seeded": True,
            "weights_digest": weights_digest(module),
            "settings_digest": content_digest({Path(inspect.getfile(type(self))), *source_files(module)}),
        }

    def finalize(self, module: Any) -> Any:
        """Return the module after any step that must wait for its final weights, such as fusing layers."""
        return module

    def postprocessor(self) -> Postprocess | None:
        """Return the function that follows the network inside the timed step, or None if nothing does.

        It gets the network's outputs as NumPy arrays or as torch tensors on the device, depending on the runtime.
        """
        return None

    def parity_outputs(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs that a parity check should compare. By default that is all of them."""
        return outputs

    def module(self) -> Any:
        """Return a new copy of the module in eval mode, with the weights that the cell asks for."""
        import torch

        if self.state.get("is_seeded"):
            torch.manual_seed(0)
        module = self.checked_build()
        if path := self.state.get("random"):
            module.load_state_dict(torch.load(path, weights_only=True, mmap=True), assign=True)
        return self.finalize(module.eval())

    def shared_module(self) -> Any:
        """Return the module, built once for all the cells that this process prepares. Do not modify it."""
        key = json.dumps(self.identity())
        if key not in _last_built:
            _last_built.clear()
            _last_built[key] = self.module()
        return _last_built[key]

    def module_on_device(self, device: Any, dtype: Any) -> Any:
        """Return a new copy of the module on that device and in that dtype."""
        return self.module().to(device, dtype)

    def identity(self) -> list[Any]:
        """Return a cache key of everything that decides what the module computes."""
        facts = [self.state.get(key) for key in ("loader", "architecture", "weights_digest", "settings_digest")]
        return [type(self).__name__, self.version, facts, self.params, package_versions(*LIBRARIES)]

    # Its inputs.

    @abstractmethod
    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        """Return a NumPy array for each input by name, and a dict of JSON facts for `check`, which may be empty.

        Each array has `rows` distinct rows along its first axis. Use a fixed seed, and keep the first `min_rows` rows
        the same for any `rows`, since the known answer is checked on them. The later rows calibrate int8 and test
        parity, so they should resemble real data. `module` is the built model. The facts are added to `self.state`.
        """

    def checked_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        """Return what `make_inputs` does. Raise Failure if the module cannot take those inputs as they are."""
        method, made = f"{type(self).__name__}.make_inputs", self.make_inputs(module, rows)
        if not (isinstance(made, tuple) and len(made) == 2 and all(isinstance(part, dict) for part in made)):
            raise Failure(f"{method} must return two dicts, as in `return arrays, {{}}`")
        if self.state.get("loader") != TASK_LOADER:
            return made
        for name, array in made[0].items():
            if not isinstance(array, np.ndarray) or array.shape[:1] != (rows,):
                raise Failure(f"{method} must give {name} as a NumPy array with {rows} rows")
            if array.dtype == np.float64:
                raise Failure(f"{method} gives {name} as float64, and the model takes float32")
        names = list(made[0])
        arguments = list(inspect.signature(module.forward).parameters)[: len(names)]
        if names != arguments and set(names) == set(arguments):
            raise Failure(f"{method} must give its arrays in the order of forward's arguments: {', '.join(arguments)}")
        return made

    def inputs(self, batch_size: int | None = None, first_row: int = 0) -> Arrays:
        """Return one batch of the prepared inputs by name. By default it is the batch that is timed."""
        if self.input_override:
            return dict(self.input_override)
        arrays = self.read_prepared(INPUTS_FILE, batch_size or self.batch_size, first_row)
        return dict(zip(self.state["input_names"], arrays, strict=True))

    def read_prepared(self, file_name: str, batch_size: int, first_row: int = 0) -> list[np.ndarray]:
        """Return one batch from the file of prepared inputs, or from that of the original model's outputs."""
        return read_arrays(
            Path(self.state["reference"]) / file_name, batch_size if self.has_independent_rows else None, first_row
        )

    def timed_inputs(self) -> list[TimedInput]:
        """Describe the timed inputs for the result: each one's name and shape, and where they came from."""
        # A workload that has a parameter takes the size of its inputs from it.
        origin = "user" if self.spec.params else self.state.get("input_origin", "preprocessor")
        return [
            TimedInput(
                name=name, shape=[self.batch_size, *rows.shape[1:]], shape_from=origin, batch_axis=0, values_from="data"
            )
            for name, rows in self.inputs(1).items()
        ]

    def work_affecting_values(self) -> list[Any]:
        """Return the input values that change how much work a call does. They go into the workload digest."""
        return []

    def second_random_batch(self) -> Arrays | None:
        """Return a second random batch of the same shapes, or None if the timed inputs are not random."""
        return None

    def real_data_advice(self) -> str:
        """Return the phrase that tells the user how to replace random inputs with real data."""
        return "give real data"

    @property
    def default_inputs_description(self) -> str:
        """Return a phrase that names the inputs which are used when the user gives no data."""
        return f"{CALIBRATION_ROWS} built-in samples"

    @property
    def batch_axis(self) -> int:
        """Return the axis that holds the batch."""
        return 0

    @property
    def has_variable_length(self) -> bool:
        """Return whether the size of an input may follow the sample, as the length of a text does."""
        return "sequence" in self.dynamic_axes

    @property
    def times_dynamic_shapes(self) -> bool:
        """Return whether the timed batches differ in length, so that a runtime must not fix the model's shapes."""
        return bool(self.spec.batching) and self.has_variable_length

    @property
    def variable_length_input(self) -> str:
        """Return the name of the input whose last axis follows the sample, if `has_variable_length` is true."""
        names = self.state["input_names"]
        return TOKENS[0] if TOKENS[0] in names else names[0]

    # How the cell differs from the original model.

    @property
    def needs_conversion(self) -> bool:
        """Return whether the model must be converted to the cell's precision. A user's file may have it already."""
        return bool(self.spec.precision != self.state.get("own_precision"))

    @property
    def changes_weights(self) -> bool:
        """Return whether the cell's variant makes a different model, as pruning does."""
        return self.state.get("changes_weights", False)

    @property
    def is_lossy(self) -> bool:
        """Return whether the weights or the arithmetic differ from the original's. One batch cannot then judge it."""
        return self.changes_weights or self.spec.compute_precision != self.state.get("own_precision", "fp32")

    @property
    def runs_unchanged(self) -> bool:
        """Return whether the cell runs the model as it was given: in eager mode, in fp32 and on its home framework."""
        spec, home = self.spec, registry().loaders[self.state["loader"]].native_backend
        return (spec.variant, spec.precision, spec.framework) == ("eager", "fp32", home)
