"""Everything that a backend's worker imports, if its runtime takes and returns arrays."""

import contextlib
import shutil
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import REGISTRY, model_info
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.converted_models import is_torch_model
from veribench.benchmarks.onnx.files import onnx_files
from veribench.benchmarks.onnx.model_cache import export_to_onnx
from veribench.benchmarks.task_harness import TaskHarness
from veribench.core.common.arguments import device_name
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.precision import shares
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Operator, Profile, Ran
from veribench.core.schema.replies import ExportReport
from veribench.core.worker.runtime import Clock, RuntimeAdapter, SynchronisedClock
from veribench.utils.config import ModelInfo

__all__ = [
    "ArrayHarness",
    "Arrays",
    "Clock",
    "Failure",
    "Operator",
    "Profile",
    "Ran",
    "Skip",
    "SynchronisedClock",
    "build_base_parser",
    "run_main",
    "shares",
]


class ArrayHarness(TaskHarness):
    """The harness of a runtime that takes and returns arrays. One subclass runs every workload that has a task.

    Set `framework`, and write `load`, `infer` and `observe`. Inputs, checks and timing are done for you.
    """

    # What a runtime writes, besides `load()`, which returns the model at `self.model_path`.

    def infer(self, model: Any, inputs: Any) -> list[Any]:
        """Call the model, and return its outputs in order, as NumPy arrays. This is the timed call."""
        raise NotImplementedError(f"{type(self).__name__} must define infer(model, inputs)")

    def observe(self, model: Any, inputs: Any) -> Ran:
        """Return what the runtime reports that it really executes. Whatever is left out is shown as unverified."""
        return Ran()

    # What it may override, besides `make_clock()` and `profile(...)`.

    def feed(self, model: Any, rows: Arrays) -> Any:
        """Return the named arrays in the form that `infer` takes. The result must stay valid when others are fed."""
        return rows

    def convert(self) -> Path | None:
        """Convert `self.model_path`, and return the file that the rounds then load. It runs once for the cell."""
        return None

    # What it may use.

    @property
    def model_path(self) -> Path:
        """The file that `convert` made. Before that, it is the user's file, or a torch model's fp32 export to ONNX."""
        state = self.task.state
        return Path(state.get("converted") or state.get("onnx") or self.spec.source)

    @property
    def provider_options(self) -> dict[str, str]:
        """The options that followed `--provider NAME:`."""
        given = (self.spec.runtime and self.spec.runtime.provider_options) or {}
        return {name: str(value) for name, value in given.items()}

    # The steps of a cell.

    @cached_property
    def runtime(self) -> RuntimeAdapter:
        return RuntimeAdapter(self.spec)  # never torch's, even if a postprocessor has imported torch

    @classmethod
    def choose_device(cls, asked: str) -> str:
        kinds = REGISTRY.backends[cls.framework].devices
        return kinds[0] if asked == "auto" else device_name(asked, kinds)

    def prepare(self) -> dict[str, Any]:
        with self._running_the_original():
            return super().prepare()

    def prepare_for_runtime(self) -> None:
        if is_torch_model(self.task):
            self.task.state |= export_to_onnx(self.task)
        if file := self.convert():
            self.task.state["converted"] = str(file)

    def load_model(self) -> Any:
        self.model_file = self.model_path
        return super().load_model()

    def run_step(self, model: Any, inputs: Any) -> Any:
        outputs = self.infer(model, inputs)
        return self._postprocess(outputs) if self._postprocess else outputs

    def export_model(self, folder: Path) -> ExportReport:
        with self._running_the_original():
            return super().export_model(folder) if self.export_writers() else self._export_a_copy(folder)

    @contextlib.contextmanager
    def _running_the_original(self) -> Iterator[None]:
        """Let the task get reference outputs from a file that only this runtime can run. It loads on first use."""
        with contextlib.ExitStack() as stack:
            original = cache(partial(self._load_original, model_info(self.spec), stack))
            self.task.run_original = lambda rows: [output.copy() for output in original()(rows)]
            yield

    def _load_original(self, model: ModelInfo, stack: contextlib.ExitStack) -> Infer:
        """Return a function that runs the user's file in its own precision, on this runtime's first device."""
        unconverted = {
            "precision": model.precision or "fp32",
            "device": self.choose_device("auto"),
            "provider": None,
            "runtime": None,
            "reference": None,
        }
        spec = self.spec.model_copy(update=unconverted)
        prepared = type(self)(spec, self.args).prepare()
        harness = stack.enter_context(contextlib.closing(type(self)(spec, self.args, prepared)))
        return harness.inference_function(harness.load_model())

    def _export_a_copy(self, folder: Path) -> ExportReport:
        """Copy the model's files, and check the copy here, since only the plugin knows how to call its runtime."""
        self.task.require_no_assumptions()
        source, rows = self.model_path, self.task.inputs()
        expected = [output.copy() for output in self.inference_function(self.load_model())(rows)]
        for file in onnx_files(source) if source.suffix == ".onnx" else [source]:
            shutil.copyfile(file, folder / file.name)
        self.task.state["converted"] = str(folder / source.name)
        v = Validator()
        if not v.expect_close("copy", self.inference_function(self.load_model())(rows), expected):
            raise Failure(f"the copy is wrong: {v.checks[0].detail}")
        title = REGISTRY.backends[self.framework].title
        return ExportReport(checked=[f"{title} loads the copy, which gives the same outputs."])
