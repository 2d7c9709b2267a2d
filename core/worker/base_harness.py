"""The harness that every benchmark subclasses."""

import argparse
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from veribench.core.analysis.metrics.definitions import figure_for
from veribench.core.common.arguments import device_name
from veribench.core.common.errors import UsageError
from veribench.core.common.precision import meaning
from veribench.core.process.environment import thread_count
from veribench.core.schema import Figure, Headline, Mode, Profile, Ran, Spec, TimedInput
from veribench.core.schema.quality import Recipe
from veribench.core.worker.arrays import shapes
from veribench.core.worker.checks import Validator
from veribench.core.worker.loop import Sample
from veribench.core.worker.runtime import Clock, Runtime


class Harness:
    """A benchmark holds a model's logic. Timing, printing and flags are done for it."""

    use_case = "custom"
    mode: ClassVar[Mode] = "inference"
    version: ClassVar[int] = 1  # raise it when the work changes, so old figures are not compared
    device_events: ClassVar[bool] = False  # safe only if the step keeps to the current stream
    min_samples: ClassVar[int] = 5
    served: ClassVar[bool] = False  # a server holds the model, and chooses its precision and device
    uses_foreign_server = False  # whose CPU time would otherwise look like somebody else's
    round_class: ClassVar[Any] = None  # a RoundInProgress, for a scenario that is no timed loop
    round_number = 0  # among the cell's

    def __init__(self, spec: Spec, args: argparse.Namespace, prepared: dict[str, Any] | None = None) -> None:
        self.spec = spec
        self.args = args
        self.prepared = prepared or {}
        self.batch_size = spec.batch_size or 1
        self.threads = thread_count(spec.threads)
        self.clock = Clock()
        self.metrics: dict[str, float] = {}
        self.warnings: list[str] = []
        self.weights_digest: str | None = self.prepared.get("weights_digest")
        self.artifacts: dict[str, Path] = {}
        self.model_file: Path | None = None
        self.artifact_stem: Path | None = None
        self.int8_recipe: Recipe | None = None

    # What a benchmark defines.

    def load_model(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define load_model()")

    def prepare_inputs(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define prepare_inputs()")

    def run_step(self, model: Any, inputs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define run_step(model, inputs)")

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        """Called on the first output and again on the last timed one."""
        raise NotImplementedError(f"{type(self).__name__} must define validate_result(model, inputs, output, v)")

    # What it may use.

    @property
    def device(self) -> Any:
        """A `torch.device` once torch is imported; before that, its name."""
        return self.runtime.device

    @property
    def dtype(self) -> Any:
        """The `torch.dtype` of weights and inputs: float32 under tf32, autocast and training."""
        import torch  # noqa: F401  (whoever asks for a torch type is a torch benchmark)

        return self.runtime.dtype  # type: ignore[attr-defined]

    @property
    def runtime(self) -> Runtime:
        # Decided on each use, since a script may import torch as late as inside load_model().
        return self._torch_runtime if "torch" in sys.modules else Runtime(self.spec)

    @cached_property
    def _torch_runtime(self) -> Runtime:
        from veribench.core.worker.torch_runtime import TorchRuntime

        return TorchRuntime(self.spec)

    def artifact(self, name: str, suffix: str) -> Path | None:
        """Where to save a file that is kept with the run. None when the script runs alone."""
        if self.artifact_stem is None:
            return None
        self.artifact_stem.parent.mkdir(parents=True, exist_ok=True)
        self.artifacts[name] = self.artifact_stem.with_name(f"{self.artifact_stem.name}.{name}{suffix}")
        return self.artifacts[name]

    # What it may override.

    @classmethod
    def choose_device(cls, asked: str) -> str:
        """What --device means when the script runs alone."""
        if asked != "auto":
            return device_name(asked)
        if cls.served:
            return asked
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_available():
            return "cuda:0"
        return "mps" if torch and torch.backends.mps.is_available() else "cpu"

    @classmethod
    def complete(cls, spec: Spec, script_args: list[str]) -> Spec:
        """Fill in what the planner would have, when the script runs alone."""
        if script_args:
            raise UsageError(f"unrecognized arguments: {' '.join(script_args)}")
        return spec

    def prepare(self) -> dict[str, Any]:
        """Work done once for the cell, in another process. Rounds find it in `self.prepared`."""
        return {}

    def transform(self, model: Any, inputs: Any) -> Any:
        """Compile or quantize, timed apart as `compile_s`. Returns the model to run, or None for no change."""
        return None

    def profile(self, model: Any, inputs: Any, trace: Path | None) -> Profile:
        """An untimed pass, which saves its trace at `trace`."""
        return self.runtime.profile(inputs, lambda: self.sample(model, inputs)[1], trace)

    def close(self) -> None:
        """Release what outlives the process, such as a model loaded in a server."""

    def headline(self) -> Headline:
        return Headline()

    def figures(self) -> dict[str, Figure]:
        return {"throughput": figure_for("throughput", self.batch_size)}

    def workload(self, inputs: Any) -> Any:
        """What must be equal for two figures to be comparable, besides the batch size."""
        return shapes(inputs)

    def timed_inputs(self, inputs: Any) -> list[TimedInput]:
        """The shapes that the reports show."""
        return [TimedInput(shape=shape, shape_from="user") for shape in shapes(inputs)]

    def parity_bound(self) -> float:
        return self.spec.parity_bound or meaning(self.spec.precision_computed).parity_bound

    def energy_units(self) -> dict[str, float]:
        """What one step makes, for `joules_per_<unit>`."""
        return {"sample": self.batch_size}

    def foreign_gpu_gb(self) -> float | None:
        """What a server that we did not start says that it holds on a GPU, which may not be the card that we watch."""
        return None

    def make_clock(self) -> Clock:
        return self.runtime.clock(self.device_events)

    def sample(self, model: Any, inputs: Any) -> Sample:
        clock = self.clock
        started = clock.start()
        output = self.run_step(model, inputs)
        return clock.stop(started), output, None

    def calls_per_sample(self, series: str) -> int | None:
        return None

    def observe(self, model: Any, inputs: Any) -> Ran:
        return self.runtime.observe(model, lambda: self.run_step(model, inputs))

    def check(self, model: Any, inputs: Any, output: Any, v: Validator, final: bool) -> None:
        self.validate_result(model, inputs, output, v)

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        return {"peak_host_memory_gb": host_growth_gb} | self.runtime.memory()


class InferenceHarness(Harness):
    """Times `run_step` in inference mode, under autocast where the precision asks for it."""
