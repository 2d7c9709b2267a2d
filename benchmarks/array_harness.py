"""All that a runtime's worker imports, if that runtime takes and gives arrays. One subclass runs every task."""

import contextlib
import shutil
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.built_in import REGISTRY, model_info
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.onnx.files import onnx_files
from veribench.benchmarks.onnx.model_cache import exported
from veribench.benchmarks.task.preparation import prepare_task
from veribench.benchmarks.task.task import Task
from veribench.benchmarks.task_harness import TaskHarness
from veribench.benchmarks.workloads.classification import Classification
from veribench.benchmarks.workloads.detection import Detection
from veribench.benchmarks.workloads.embedding import Embedding
from veribench.benchmarks.workloads.forward import Forward
from veribench.benchmarks.workloads.text_classification import Sentiment
from veribench.core.common.arguments import device_name
from veribench.core.common.errors import Failure, Skip, UsageError
from veribench.core.common.precision import shares
from veribench.core.harness import Validator, build_base_parser, run_main
from veribench.core.schema import Ran, Spec
from veribench.core.schema.replies import Shipment
from veribench.core.worker.runtime import Clock, Runtime, SynchronisedClock
from veribench.utils.config import ModelInfo
from veribench.utils.models.lookup import resolve
from veribench.utils.planning.refusals import precision_refusal

__all__ = [
    "ArrayHarness",
    "Arrays",
    "Clock",
    "Failure",
    "Ran",
    "Skip",
    "SynchronisedClock",
    "build_base_parser",
    "run_main",
    "shares",
]

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "detection": Detection,
    "text_classification": Sentiment,
    "embedding": Embedding,
    "forward": Forward,
}


class ArrayHarness(TaskHarness):
    """Set `framework`, and define `load`, `infer` and `observe`. Inputs, checks and timing are done for it."""

    default_model = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_case = self.spec.use_case
        # Here, so that what it imports counts towards neither the load time nor the memory.
        self._postprocess = self.task.postprocessor() if self.prepared else None

    # What a runtime defines, besides `load()`, which returns the model at `self.model_path`.

    def infer(self, model: Any, inputs: Any) -> list[Any]:
        """The timed call. Returns the outputs in order, as NumPy arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define infer(model, inputs)")

    def observe(self, model: Any, inputs: Any) -> Ran:
        """What the runtime says that it really executes. Whatever it leaves out is shown as unverified."""
        return Ran()

    # What it may override, besides `make_clock()` and `profile(...)`.

    def feed(self, model: Any, rows: Arrays) -> Any:
        """The inputs as `infer` takes them. They must stay valid when others are fed."""
        return rows

    def convert(self) -> Path | None:
        """Once for the cell: makes `self.model_path` into the file that its rounds load."""
        return None

    # What it gets.

    @property
    def model_path(self) -> Path:
        """What `convert` made; before that, the user's file, or a torch model's fp32 export to ONNX."""
        state = self.task.state
        return Path(state.get("converted") or state.get("onnx") or self.spec.source)

    @property
    def provider_options(self) -> dict[str, str]:
        given = (self.spec.runtime and self.spec.runtime.provider_options) or {}
        return {name: str(value) for name, value in given.items()}

    @cached_property
    def task(self) -> Task:
        return TASKS[self.use_case](self.spec, self.params, self.prepared)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.spec)  # whether or not torch has been imported

    @classmethod
    def choose_device(cls, asked: str) -> str:
        kinds = REGISTRY.backends[cls.framework].devices
        return kinds[0] if asked == "auto" else device_name(asked, kinds)

    @classmethod
    def _model_to_run_alone(cls, spec: Spec) -> ModelInfo:
        if not (name := spec.source or cls.default_model):
            raise UsageError("give --model.")
        model, backend = resolve(name, None, spec.downloads)[0], REGISTRY.backends[cls.framework]
        if model.use_case not in backend.workloads or cls.framework not in REGISTRY.loaders[model.loader].frameworks:
            raise UsageError(f"{backend.title} cannot run {name}.")
        if spec.precision != "fp32" and (refusal := precision_refusal(backend, spec, model)):
            raise UsageError(f"{refusal}.")
        return model

    def prepare(self) -> dict[str, Any]:
        task, model = self.task, model_info(self.spec)
        with self._with_the_original():
            prepare_task(task, model)
        if REGISTRY.loaders[model.loader].is_torch:
            task.state |= exported(task)
        if file := self.convert():
            task.state["converted"] = str(file)
        return dict(task.state)

    @contextlib.contextmanager
    def _with_the_original(self) -> Iterator[None]:
        """Lets the task run a file that only this runtime can."""
        with contextlib.ExitStack() as stack:
            as_it_is = cache(partial(self._as_it_is, model_info(self.spec), stack))
            self.task.outputs_as_it_is = lambda rows: [output.copy() for output in as_it_is()(rows)]
            yield

    def _as_it_is(self, model: ModelInfo, stack: contextlib.ExitStack) -> Infer:
        """The user's file in its own precision, on this runtime's first device."""
        plain = {
            "precision": model.precision or "fp32",
            "device": self.choose_device("auto"),
            "provider": None,
            "runtime": None,
            "reference": None,
        }
        spec = self.spec.model_copy(update=plain)
        harness = stack.enter_context(
            contextlib.closing(type(self)(spec, self.args, type(self)(spec, self.args).prepare()))
        )
        return harness.inference(harness.load_model())

    def ship(self, folder: Path) -> Shipment:
        with self._with_the_original():
            return super().ship(folder) if self.ways_to_ship() else self._ship_its_file(folder)

    def _ship_its_file(self, folder: Path) -> Shipment:
        """Only the plug-in knows how its runtime is called, so it loads the copy itself."""
        self.task.refuse_guesses()
        source, rows = self.model_path, self.task.inputs()
        wanted = [output.copy() for output in self.inference(self.load_model())(rows)]
        for file in onnx_files(source) if source.suffix == ".onnx" else [source]:
            shutil.copyfile(file, folder / file.name)
        self.task.state["converted"] = str(folder / source.name)
        v = Validator()
        if not v.expect_close("copy", self.inference(self.load_model())(rows), wanted):
            raise Failure(f"the copy is wrong: {v.checks[0].detail}")
        return Shipment(
            checked=[f"{REGISTRY.backends[self.framework].title} loads the copy, which gives the same outputs."]
        )

    def load_model(self) -> Any:
        self.model_file = self.model_path
        return super().load_model()

    def run_step(self, model: Any, inputs: Any) -> Any:
        outputs = self.infer(model, inputs)
        return self._postprocess(outputs) if self._postprocess else outputs
