"""The base class of every benchmark."""

import argparse
import sys
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from veribench.core.analysis.metrics.definitions import figure_for
from veribench.core.common.arguments import device_name
from veribench.core.common.errors import UsageError
from veribench.core.common.precision import precision_named
from veribench.core.process.environment import thread_count
from veribench.core.schema import Figure, Headline, Mode, Profile, Ran, Spec, TimedInput
from veribench.core.schema.profile import Work
from veribench.core.schema.quality import QuantizationRecipe
from veribench.core.worker.arrays import shapes
from veribench.core.worker.checks import Validator
from veribench.core.worker.loop import Sample
from veribench.core.worker.passes import DataBatches
from veribench.core.worker.runtime import Clock, RuntimeAdapter


class Harness:
    """The base class of a benchmark, which holds only the model's logic. Timing, printing and flags are done for it.

    A subclass defines `load_model`, `prepare_inputs`, `run_step` and `validate_result`. The last two are not marked
    abstract, because a scenario that replaces `sample`, `check` or `round_class` never calls them.
    """

    use_case = "custom"
    mode: ClassVar[Mode] = "inference"
    version: ClassVar[int] = 1  # raise it when the work changes, so that old results are not compared with new ones
    device_events: ClassVar[bool] = False  # time with CUDA events; safe only if the step uses just the current stream
    min_samples: ClassVar[int] = 5  # in a round, however slow the step is
    served: ClassVar[bool] = False  # a server holds the model, and chooses its precision and device
    uses_external_server = False  # Veribench did not start the server, so its CPU time is not a sign of a busy machine
    quantizes_while_loading = False  # the memory that loading briefly takes is then not counted as the model's
    round_class: ClassVar[Any] = None  # a subclass of RoundInProgress, for a scenario other than a timed loop
    _observed: tuple[Any, Work | None] | None = None  # the inputs that were last observed, and their work
    round_number = 0  # the position of this round among the cell's rounds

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
        self.artifact_stem: Path | None = None  # the start of every artifact's path
        self.int8_recipe: QuantizationRecipe | None = None

    # A benchmark must define these.

    @abstractmethod
    def load_model(self) -> Any:
        """Return the model, on `self.device` and in the requested precision.

        The time it takes is stored as `load_s`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define load_model()")

    @abstractmethod
    def prepare_inputs(self) -> Any:
        """Return the inputs for `run_step`, already on the device. This is not timed."""
        raise NotImplementedError(f"{type(self).__name__} must define prepare_inputs()")

    def run_step(self, model: Any, inputs: Any) -> Any:
        """Run the model once and return its output. This is the call that is timed."""
        raise NotImplementedError(f"{type(self).__name__} must define run_step(model, inputs)")

    def validate_result(self, model: Any, inputs: Any, output: Any, v: Validator) -> None:
        """Check an output with the methods of `v`. This is called on the first output, and on the last timed one."""
        raise NotImplementedError(f"{type(self).__name__} must define validate_result(model, inputs, output, v)")

    # A benchmark may use these.

    @property
    def device(self) -> Any:
        """Return the device: a `torch.device` once torch is imported, and its name before that."""
        return self.runtime.device

    @property
    def dtype(self) -> Any:
        """Return the `torch.dtype` of weights and inputs, which is float32 under tf32, autocast and training."""
        import torch  # noqa: F401  (importing it makes `self.runtime` PyTorch's)

        return self.runtime.dtype  # type: ignore[attr-defined]

    @property
    def runtime(self) -> RuntimeAdapter:
        """Return the adapter for the library that computes: PyTorch's if torch is imported, or else the generic one."""
        # This is decided on each use, since a script may import torch as late as inside load_model().
        return self._torch_runtime if "torch" in sys.modules else RuntimeAdapter(self.spec)

    @cached_property
    def _torch_runtime(self) -> RuntimeAdapter:
        from veribench.core.worker.torch_runtime import TorchRuntime

        return TorchRuntime(self.spec)

    def artifact(self, name: str, suffix: str) -> Path | None:
        """Register a file to keep with the run, and return the path to write it to.

        Return None if the script was run directly.
        """
        if self.artifact_stem is None:
            return None
        self.artifact_stem.parent.mkdir(parents=True, exist_ok=True)
        self.artifacts[name] = self.artifact_stem.with_name(f"{self.artifact_stem.name}.{name}{suffix}")
        return self.artifacts[name]

    # A benchmark may override these.

    @classmethod
    def choose_device(cls, requested: str) -> str:
        """Return the device that --device stands for, when the script is run directly. `auto` picks the best one."""
        if requested != "auto":
            return device_name(requested)
        if cls.served:
            return requested
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_available():
            return "cuda:0"
        return "mps" if torch and torch.backends.mps.is_available() else "cpu"

    @classmethod
    def complete_spec(cls, spec: Spec, script_args: list[str]) -> Spec:
        """Return the spec with what planning would have filled in, when the script is run directly.

        `script_args` are the arguments that the script's parser did not recognise.
        """
        if script_args:
            raise UsageError(f"unrecognized arguments: {' '.join(script_args)}")
        return spec

    def prepare(self) -> dict[str, Any]:
        """Do the work that a cell needs only once, and return a JSON dict that its rounds find in `self.prepared`.

        Under Veribench, it runs in a separate process before the rounds.
        """
        return {}

    def transform(self, model: Any, inputs: Any) -> Any:
        """Return a compiled or quantized model to run instead, or None to keep it.

        The time that this takes is stored as `compile_s`.
        """
        return None

    def data_batches(self, model: Any) -> DataBatches | None:
        """Return batches of the user's data to time in place of `prepare_inputs`, which then serves only the checks."""
        return None

    def profile(self, model: Any, inputs: Any, trace: Path | None) -> Profile:
        """Return a profile of the step, taken outside the timed loop. Save its trace at `trace` if that is given."""
        return self.runtime.profile(model, inputs, lambda: self.sample(model, inputs)[1], trace)

    def close(self) -> None:
        """Release what would outlive the process, such as a model loaded in a server."""

    def headline(self) -> Headline:
        """Return the main metric, by which the cell is shown and ranked."""
        return Headline()

    def figures(self) -> dict[str, Figure]:
        """Return how each timing metric is computed from the samples, by its name."""
        return {"throughput": figure_for("throughput", self.batch_size)}

    def workload(self, inputs: Any) -> Any:
        """Return a JSON value that describes the timed work, besides the batch size.

        It goes into the workload digest, and two results are comparable only if their digests are equal.
        """
        return shapes(inputs)

    def timed_inputs(self, inputs: Any) -> list[TimedInput]:
        """Return a description of each input that was timed, for the reports."""
        return [TimedInput(shape=shape, shape_from="user") for shape in shapes(inputs)]

    def parity_bound(self) -> float:
        """Return the largest relative error that `Validator.expect_close` accepts by default."""
        return self.spec.parity_bound or precision_named(self.spec.compute_precision).parity_bound

    def energy_units(self) -> dict[str, float]:
        """Return how many of each unit one step produces, for the metrics `joules_per_<unit>`."""
        return {"sample": self.batch_size}

    def external_server_gpu_gb(self) -> float | None:
        """Return the GPU memory that an external server says it uses, or None if that is unknown.

        It shows whether the server is on the GPU whose sensors are being read.
        """
        return None

    def make_clock(self) -> Clock:
        """Return the clock that times each sample."""
        return self.runtime.clock(self.device_events)

    def sample(self, model: Any, inputs: Any) -> Sample:
        """Time one call of `run_step`, and return its milliseconds, its output, and any named timings."""
        clock = self.clock
        started = clock.start()
        output = self.run_step(model, inputs)
        return clock.stop(started), output, None

    def calls_per_sample(self, series: str) -> int | None:
        """Return how many calls each sample of that series averages, or None if each is one call."""
        return None

    def observe(self, model: Any, inputs: Any) -> Ran:
        """Return what really runs, such as the precision and the device. It may run the step once more, untimed."""
        runtime = self.runtime
        ran = runtime.observe(model, lambda: self.run_step(model, inputs))
        self._observed = inputs, runtime.observed_work
        return ran

    def count_work(self, model: Any, inputs: Any) -> list[Work]:
        """Return the FLOPs and bytes of one call on these inputs, or nothing if they cannot be counted.

        It is called once for a cell, after `observe`. By default it is what the runtime counts while it observes.
        """
        if self._observed and self._observed[0] is not inputs:
            self.observe(model, inputs)
        return [self._observed[1]] if self._observed and self._observed[1] else []

    def time_input_pipeline(self) -> dict[str, float]:
        """Return a profile's `decode_ms` and `preprocess_ms` for one batch of the user's data, if there is any."""
        return {}

    def check(self, model: Any, inputs: Any, output: Any, v: Validator, final: bool) -> None:
        """Run all the checks on an output.

        `final` is true for the last timed output, and false for the first output.
        """
        self.validate_result(model, inputs, output, v)

    def drafting_metrics(self) -> dict[str, float] | None:
        """Return the round's metrics of speculative decoding, or None if no token was drafted."""
        return None

    def memory(self, host_growth_gb: float) -> dict[str, float]:
        """Return the round's memory metrics, given how much the process's memory grew at its peak."""
        return {"peak_host_memory_gb": host_growth_gb} | self.runtime.memory()


class InferenceHarness(Harness):
    """A harness that times `run_step` in inference mode, and under autocast if the precision asks for it."""
