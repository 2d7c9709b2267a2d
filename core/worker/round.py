"""One round of a cell, as separate steps that the parent can pace."""

import contextlib
import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from veribench.core.analysis.metrics.assemble import merge_checks
from veribench.core.analysis.metrics.budgets import samples_per_round
from veribench.core.analysis.metrics.definitions import EACH_PASS, PACED_HEADLINE
from veribench.core.analysis.metrics.statistics import outliers
from veribench.core.common.errors import Skip
from veribench.core.common.files import digest
from veribench.core.common.formatting import format_size
from veribench.core.common.notices import Fault, WarningKind, kind_of, kinds_of
from veribench.core.common.precision import label_that_ran
from veribench.core.schema import Check, CustomMetricInfo, Figure, Profile, Ran, Report, Round, Series
from veribench.core.schema.profile import Work
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.checks import Validator
from veribench.core.worker.faults import status_and_reason
from veribench.core.worker.kernel_harness import KernelHarness
from veribench.core.worker.loop import TRIAL_WARMUP_CAP_MS, WARMUP_CAP_MS, Sample, TimedSamples, warm_up
from veribench.core.worker.memory import HostMemory, warm_up_allocator
from veribench.core.worker.monitor import Monitor
from veribench.core.worker.pacing import Pacer, paced_figures
from veribench.core.worker.passes import Passes
from veribench.core.worker.sensors import Sensor, sensor_for

# Before a slice, an untimed call refills the caches that the other worker emptied. Slow steps hardly notice.
LEAD_IN_BELOW_MS = 250
# A server is on our GPU only if that has this share in use of the memory that the server reports, often an estimate.
MIN_SERVER_MEMORY_SHARE = 0.6
MAX_DESCRIBED_INPUTS = 200
# After a step has worked, these come from an operator that fails only while it is being observed.
NOT_OBSERVABLE = (RuntimeError, TypeError, AssertionError)


class RoundInProgress:
    """One round that is being measured.

    Call `load`, `warm_up`, then `time` once or `time_slice` many times, then `finish`.
    """

    def __init__(self, harness: Harness, output_dir: Path | None = None, gpu_locator: str | None = None) -> None:
        self._harness = harness
        self._output_dir = output_dir
        self._round = Round(pid=os.getpid(), started_at=datetime.now(UTC).isoformat(timespec="milliseconds"))
        self._recording = TimedSamples()
        spec = harness.spec
        self._monitor = Monitor(
            sensor_for(gpu_locator, on_cpu=spec.power and spec.device in ("cpu", "auto")), spec.power
        )
        self._has_gpu_sensor = gpu_locator is not None
        self._is_live_pair = False  # if so, the driver's memory reading includes the other side's
        self._checks: list[Check] = []
        self._work: list[Work] = []
        self._pacer: Pacer | None = None
        self._passes: Passes | None = None  # set if batches of the user's data are timed
        self._recorded: dict[str, CustomMetricInfo] = {}

    def load(self) -> None:
        """Load the model, make the first call, check its output, and read back what really runs."""
        harness = self._harness
        clock = harness.runtime.clock(events=False)  # making the runtime also sets threads and TF32
        self._host_memory = HostMemory()
        started = clock.start()
        self._model = harness.load_model()
        self._round.load_s = clock.stop(started) / 1000
        self._inputs = harness.prepare_inputs()
        self._runtime = harness.runtime
        harness.clock = harness.make_clock()
        self._round.clock = harness.clock.name
        started = clock.start()
        transformed = harness.transform(self._model, self._inputs)
        if transformed is not None:
            self._model, self._round.compile_s = transformed, clock.stop(started) / 1000
        if transformed is not None or harness.quantizes_while_loading:
            self._host_memory.reset_peak()
        sample = partial(harness.sample, self._model, self._inputs)
        self._untimed_sample: Callable[[], Sample] = sample
        self._timed_sample: Callable[[], Sample] = sample
        if batches := harness.data_batches(self._model):
            self._passes = Passes(batches, partial(harness.sample, self._model))
            self._untimed_sample, self._timed_sample = self._passes.sample_typical, self._passes.sample_next
        if harness.spec.rate and harness.spec.is_paced:
            if isinstance(harness, KernelHarness):
                raise Skip("a kernel is timed over many calls in a row, so --rate does not apply")
            self._pacer = Pacer(self._timed_sample, harness.spec.rate)
        with self._runtime.context():
            # The built-in inputs may be larger than any of the user's.
            with self._host_memory.excluded() if self._passes else contextlib.nullcontext():
                self._round.first_call_ms, output, _ = sample()
            with self._host_memory.excluded():
                self._check(output, final=False)
                del output
                self._ran = self._review(self._observe())
            if self._passes:
                self._passes.visit_shapes()
            if harness.round_number <= 1:
                with self._host_memory.excluded(), contextlib.suppress(*NOT_OBSERVABLE):
                    self._work = harness.count_work(self._model, self._typical_inputs())
        self._runtime.reset_peak()
        if self._passes and not harness.spec.is_trial:
            with self._runtime.context():
                self._passes.visit_largest()
        warm_up_allocator()

    def warm_up(self) -> None:
        """Call the step until its timings settle, or as many times as the spec says."""
        spec = self._harness.spec
        cap_ms = TRIAL_WARMUP_CAP_MS if spec.is_trial else WARMUP_CAP_MS
        with self._runtime.context():
            samples, self._round.warmup_settled = warm_up(self._untimed_sample, spec.warmup, cap_ms)
        self._round.warmup_ms = samples

    def time(self) -> None:
        """Run the whole timed loop: the spec's iterations, or else enough samples and at least its minimum time.

        On batches of the user's data, it goes on to the end of a pass.
        """
        spec, pass_length = self._harness.spec, self._passes.length if self._passes else 1
        if spec.iterations:
            self._record(spec.iterations, 0, pass_length)
        else:
            fewest = 1 if self._passes or spec.is_trial else self._harness.min_samples
            self._record(max(fewest, self._samples_for_budget()), spec.min_time_s, pass_length)

    def _samples_for_budget(self) -> int:
        """Return how many samples the budget's percentiles need, limited to what fits in half the round's timeout."""
        spec, step_ms = self._harness.spec, (self._round.warmup_ms or [self._round.first_call_ms or 0])[-1]
        step_ms = max(step_ms, 1000 / spec.rate if spec.rate else 0)
        return min(samples_per_round(spec), int(1000 * spec.timeout_s / 2 / max(step_ms, 0.001)))

    def time_slice(self, turn: int, turns: int) -> dict[str, float]:
        """Run one of `turns` slices of the timed loop for live pairs, and return the median of each series in it.

        The median of the round's main samples has the key "". A slice of the user's batches gives no medians, since it
        holds only some of them. The round is then whole only after the last turn.
        """
        spec, recording, self._is_live_pair = self._harness.spec, self._recording, True
        before = {name: len(samples) for name, samples in {**recording.series, "": recording.samples_ms}.items()}
        latest_ms = (recording.samples_ms or self._round.warmup_ms or [self._round.first_call_ms or 0])[-1]
        calls, seconds = (spec.iterations, 0.0) if spec.iterations else (0, spec.min_time_s)
        if self._passes:
            calls = self._passes.calls_in_live_pair(calls, seconds)
        share = (calls + turn) // turns
        if self._passes and not share:
            return {}
        if latest_ms < LEAD_IN_BELOW_MS:
            with self._runtime.context():
                self._untimed_sample()
        if self._passes:
            self._record(share, 0)
            return {}
        self._record(max(1, share), seconds / turns)
        all_series = {**recording.series, "": recording.samples_ms}
        new_samples = {name: samples[before.get(name, 0) :] for name, samples in all_series.items()}
        return {name: median(samples) for name, samples in new_samples.items() if samples}

    def finish(self, profile: bool = False) -> Report:
        """Check the last timed output, profile the step if asked to, and return the round's report."""
        harness, recording, round_ = self._harness, self._recording, self._round
        on_device = {} if self._is_live_pair else self._monitor.memory()
        round_.memory = on_device | harness.memory(self._host_memory.growth_gb())
        round_.drafting = harness.drafting_metrics()
        round_.device_state = self._monitor.state or None
        with self._runtime.context():
            self._check_last_output()
        round_.samples_ms = recording.samples_ms
        if recording.samples_ms and not (harness.served or isinstance(harness, KernelHarness)):
            round_.cpu_time_ms = 1000 * recording.cpu_s / len(recording.samples_ms)
        round_.series = {
            name: Series(samples_ms=samples, calls_per_sample=harness.calls_per_sample(name))
            for name, samples in recording.series.items()
        } or None
        if self._passes:
            round_.recompiling = self._passes.recompile_metrics()
            round_.series = {
                EACH_PASS: Series(samples_ms=recording.series[EACH_PASS], calls_per_sample=self._passes.length)
            }
        else:
            round_.outliers = outliers(recording.samples_ms) or None
        spec, series = harness.spec, EACH_PASS if self._passes else None
        rates = {
            name: Figure(kind="rate", amount=rate.per_sample * harness.batch_size, unit=rate.unit, series=series)
            for name, rate in spec.rates.items()
        }
        headline, figures = harness.headline(), rates | harness.figures()
        if self._pacer:
            headline, figures = PACED_HEADLINE, paced_figures(figures)
            round_.pacing = self._pacer.metrics()
        profiled = self.profile(harness.artifact("trace", self._runtime.trace_suffix)) if profile else None
        warnings = harness.warnings + self._monitor.warnings(harness.uses_external_server)
        return Report(
            profile=profiled,
            work=self._work or None,
            model_file=str(harness.model_file) if harness.model_file else None,
            recipe=harness.int8_recipe,
            use_case=harness.use_case,
            round=round_,
            workload=digest(
                harness.use_case, spec.mode, harness.version, spec.batch_size, harness.workload(self._inputs)
            ),
            inputs=harness.timed_inputs(self._inputs)[:MAX_DESCRIBED_INPUTS] or None,
            batches=self._passes.batches.count if self._passes else None,
            weights_digest=harness.weights_digest,
            headline=headline,
            figures=figures,
            ran=self._ran,
            checks=merge_checks(self._checks),
            metrics=self._runtime.size(self._model) | harness.metrics,
            recorded=self._recorded,
            warnings=warnings,
            warning_kinds=kinds_of(warnings),
            artifacts={
                name: Path(os.path.relpath(path, self._output_dir)).as_posix()
                for name, path in harness.artifacts.items()
            },
        )

    def _observe(self) -> Ran:
        """Return what really runs, or an empty `Ran` with a warning if observing the step fails."""
        try:
            return self._harness.observe(self._model, self._inputs)
        except NOT_OBSERVABLE as error:
            if kind_of(status_and_reason(error)[1]) == Fault.OUT_OF_MEMORY:
                raise
            self._harness.warnings.append(
                WarningKind.NOT_OBSERVED.message(
                    f"reading back the precision and device raised {type(error).__name__}; see the log"
                )
            )
            return Ran()

    def profile(self, trace: Path | None = None) -> Profile:
        """Return a profile of the step, with the time that preparing a batch of the user's data takes."""
        with self._runtime.context():
            profile = self._harness.profile(self._model, self._typical_inputs(), trace)
        return profile.model_copy(update=self._harness.time_input_pipeline())

    def _typical_inputs(self) -> Any:
        return self._passes.batches.feed(self._passes.batches.typical) if self._passes else self._inputs

    def _record(self, at_least: int, seconds: float, multiple_of: int = 1) -> None:
        """Take timed samples under the monitor, and store the energy that they used."""
        count_before = len(self._recording.samples_ms)
        with self._runtime.context(), self._monitor.watching():
            sample = self._pacer.schedule() if self._pacer else self._timed_sample
            self._recording.record(sample, at_least, seconds, multiple_of=multiple_of)
        taken = len(self._recording.samples_ms) - count_before
        self._round.energy = self._monitor.energy({unit: n * taken for unit, n in self._harness.energy_units().items()})

    def _check_last_output(self) -> None:
        """Check the last timed output. If that is for the user's data, check the built-in inputs once more too."""
        output = self._recording.last_output
        if self._passes:
            v = Validator(self._harness.parity_bound())
            self._passes.batches.check_last(output, v)
            self._checks += v.checks
            output = self._harness.run_step(self._model, self._inputs)
        self._check(output, final=True)

    def _check(self, output: Any, final: bool) -> None:
        """Run the harness's checks on an output, and keep the checks and the metrics that they record."""
        v = Validator(self._harness.parity_bound())
        self._harness.check(self._model, self._inputs, output, v, final)
        for check in v.checks:
            if final and not check.passed:
                check.detail = f"on the last timed output: {check.detail}"
        self._checks += v.checks
        self._harness.metrics |= v.metrics
        self._recorded |= v.recorded

    def _review(self, ran: Ran) -> Ran:
        """Compare what ran with what was requested, and return it with its precision filled in.

        Differences become warnings, or a Skip. A sensor that would measure the wrong device is dropped.
        """
        self._review_labels(ran)
        self._choose_sensor(ran)
        self._review_device(ran)
        return ran

    def _review_labels(self, ran: Ran) -> None:
        """Label the precision, and warn of settings that were not applied or could not be verified."""
        spec, warnings = self._harness.spec, self._harness.warnings
        if ran.precision_shares and not ran.precision:
            ran.precision, warning = label_that_ran(spec.precision, spec.mode, ran.precision_shares)
            if warning:
                warnings.append(warning)
        if ran.threads and ran.threads != self._harness.threads:
            detail = f"the runtime was given {self._harness.threads}, and used {ran.threads}"
            warnings.append(WarningKind.THREAD_COUNT_MISMATCH.message(detail))
        if ran.training_operators:
            detail = f"{' and '.join(ran.training_operators)} ran as in training. Call .eval() before saving the model"
            warnings.append(WarningKind.TRAINING_MODE.message(detail))
        if spec.kernels_from == "hub" and not ran.hub_kernels:
            warnings.append(WarningKind.NO_HUB_KERNELS.message("none was loaded, so the local kernels were measured"))
        unverified = []
        if not ran.precision and spec.precision != "native":
            unverified.append(spec.precision)
        if not ran.device and spec.device != "auto":
            unverified.append(spec.device)
        if unverified:
            detail = f"the runtime reports nothing that confirms {' or '.join(unverified)}"
            warnings.append(WarningKind.UNVERIFIED_LABEL.message(detail))

    def _review_device(self, ran: Ran) -> None:
        """Warn if the model ran mostly on another device than requested. Raise Skip if that one did no work."""
        spec, warnings = self._harness.spec, self._harness.warnings
        if spec.device == "auto":
            return
        requested = (spec.device, spec.device_kind)
        if ran.device_shares:
            if not any(device in requested for device in ran.device_shares):
                raise Skip(f"{spec.device} did none of the work: it ran on {', '.join(ran.device_shares)}")
            if ran.device not in requested:
                detail = f"most of the work ran on {ran.device}, not {spec.device}"
                warnings.append(WarningKind.PARTIAL_OFFLOAD.message(detail))
        elif ran.device and ran.device not in requested:
            detail = f"asked for {spec.device}, but this is a figure for {ran.device}"
            warnings.append(WarningKind.DEVICE_MISMATCH.message(detail))

    def _choose_sensor(self, ran: Ran) -> None:
        """Replace the monitor if its sensor does not belong to the device on which the model ran."""
        spec, warnings = self._harness.spec, self._harness.warnings
        if self._has_gpu_sensor and ran.device == "cpu" and spec.device == "auto":
            warnings.append(WarningKind.CPU_ONLY.message("this machine has a GPU, but the server did not use it"))
            self._monitor = Monitor(sensor_for(None, on_cpu=spec.power), spec.power)
        if self._has_gpu_sensor and self._harness.uses_external_server and ran.device != "cpu":
            self._drop_sensor_of_another_gpu()
        if spec.power and (reason := self._no_power_reason(ran)):
            warnings.append(WarningKind.NO_POWER_SENSOR.message(f"{reason}, so no power is reported"))
            self._drop_sensor()

    def _drop_sensor_of_another_gpu(self) -> None:
        """Stop reading the GPU if the server is not on it, so that its readings do not pass for the server's.

        Raise Skip if the user named that GPU with --device.
        """
        harness, used_gb = self._harness, self._monitor.used_gb()
        if not self._is_server_remote():
            if used_gb is None:
                return
            server_gb = harness.external_server_gpu_gb() or 0
            if used_gb >= MIN_SERVER_MEMORY_SHARE * server_gb:
                return
            sizes = f"the server holds {format_size(server_gb)} on a GPU, and only {format_size(used_gb)} is in use on"
            if harness.spec.device != "auto":
                advice = "Start the server with CUDA_VISIBLE_DEVICES set to that GPU, or leave out --device"
                raise Skip(f"{sizes} {harness.spec.device}, so it is on another GPU. {advice}")
            detail = f"{sizes} the GPU that Veribench sees, so no GPU is monitored"
            harness.warnings.append(WarningKind.DEVICE_MISMATCH.message(detail))
        self._drop_sensor()

    def _no_power_reason(self, ran: Ran) -> str | None:
        """Return why the sensor would not measure the model's energy, or None if it would.

        The CPU's energy must not pass for that of a model that ran elsewhere.
        """
        if self._is_server_remote():
            return "the server is on another machine"
        if self._has_gpu_sensor:
            return None
        if self._harness.spec.device not in ("cpu", "auto"):
            return f"no sensor is known for {self._harness.spec.device}"
        if other_devices := [device for device in ran.device_shares or [ran.device] if device not in ("cpu", None)]:
            return f"the model ran on {other_devices[0]}, whose sensor is found only if --device names it"
        return "the server does not report its device" if self._harness.served and not ran.device else None

    def _is_server_remote(self) -> bool:
        return any(kind_of(warning) == WarningKind.REMOTE_SERVER for warning in self._harness.warnings)

    def _drop_sensor(self) -> None:
        self._monitor = Monitor(Sensor(), power=False)
