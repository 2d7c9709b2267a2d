"""One round, as separate steps that the parent can pace."""

import os
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from veribench.core.analysis.metrics.assemble import merge_checks
from veribench.core.analysis.metrics.budgets import samples_a_round
from veribench.core.analysis.metrics.statistics import outliers
from veribench.core.common.errors import Skip
from veribench.core.common.files import digest
from veribench.core.common.formatting import size
from veribench.core.common.notices import Caution, Fault, kind_of, kinds_of
from veribench.core.common.precision import label_that_ran
from veribench.core.schema import Check, Figure, Profile, Ran, Recorded, Report, Round, Series
from veribench.core.worker.base_harness import Harness
from veribench.core.worker.checks import Validator
from veribench.core.worker.faults import explain
from veribench.core.worker.loop import Recording, warm_up
from veribench.core.worker.memory import HostMemory, settle_the_allocator
from veribench.core.worker.monitor import Monitor
from veribench.core.worker.sensors import Sensor, sensor_for

# Before a slice, an untimed call refills the caches that the other worker emptied. Slow steps hardly notice.
LEAD_IN_BELOW_MS = 250
LEAST_SHARE_ON_THE_CARD = 0.6  # of what a server says that it holds, which may be an estimate
MOST_INPUTS = 200  # that a result describes


class RoundInProgress:
    """Call `load`, `warm_up`, then `time` once or `time_slice` many times, then `finish`."""

    def __init__(self, harness: Harness, output_dir: Path | None = None, gpu_locator: str | None = None) -> None:
        self._harness = harness
        self._output_dir = output_dir
        self._round = Round(pid=os.getpid(), started_at=datetime.now(UTC).isoformat(timespec="milliseconds"))
        self._recording = Recording()
        spec = harness.spec
        self._monitor = Monitor(
            sensor_for(gpu_locator, on_cpu=spec.power and spec.device in ("cpu", "auto")), spec.power
        )
        self._watches_a_gpu = gpu_locator is not None
        self._shares_the_device = False  # with the other side of a live pair, whose memory the driver counts too
        self._checks: list[Check] = []
        self._recorded: dict[str, Recorded] = {}

    def load(self) -> None:
        """Load the model, make the first call, check it, and see what executes."""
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
        if (transformed := harness.transform(self._model, self._inputs)) is not None:
            self._model, self._round.compile_s = transformed, clock.stop(started) / 1000
            self._host_memory.forget()
        self._sample = partial(harness.sample, self._model, self._inputs)
        with self._runtime.context():
            self._round.first_call_ms, output, _ = self._sample()
            with self._host_memory.not_counting():
                self._check(output, final=False)
                del output
                self._ran = self._labelled(self._observe())
        self._runtime.reset_peak()
        settle_the_allocator()

    def warm_up(self) -> None:
        with self._runtime.context():
            samples, self._round.warmup_settled = warm_up(self._sample, self._harness.spec.warmup)
        self._round.warmup_ms = samples

    def time(self) -> None:
        spec = self._harness.spec
        if spec.iterations:
            self._record(spec.iterations, 0)
        else:
            self._record(max(self._harness.min_samples, self._samples_for_the_budget()), spec.min_time_s)

    def _samples_for_the_budget(self) -> int:
        """As many as its percentiles need, if they fit well within the time that the round has."""
        spec, step_ms = self._harness.spec, (self._round.warmup_ms or [self._round.first_call_ms or 0])[-1]
        return min(samples_a_round(spec), int(1000 * spec.timeout_s / 2 / max(step_ms, 0.001)))

    def time_slice(self, seconds: float, count: int = 1) -> dict[str, float]:
        """A short stretch of the timed loop. Gives each series' median; the round's own is under ""."""
        recording, self._shares_the_device = self._recording, True
        before = {name: len(samples) for name, samples in {**recording.series, "": recording.samples_ms}.items()}
        latest_ms = (recording.samples_ms or self._round.warmup_ms or [self._round.first_call_ms or 0])[-1]
        if latest_ms < LEAD_IN_BELOW_MS:
            with self._runtime.context():
                self._sample()
        self._record(count, seconds)
        every = {**recording.series, "": recording.samples_ms}
        return {name: median(new) for name, samples in every.items() if (new := samples[before.get(name, 0) :])}

    def finish(self, profile: bool = False) -> Report:
        harness, recording, round_ = self._harness, self._recording, self._round
        on_device = {} if self._shares_the_device else self._monitor.memory()
        round_.memory = on_device | harness.memory(self._host_memory.growth_gb())
        round_.device_state = self._monitor.state or None
        with self._runtime.context():
            self._check(recording.last_output, final=True)
        round_.samples_ms = recording.samples_ms
        round_.outliers = outliers(recording.samples_ms) or None
        round_.series = {
            name: Series(samples_ms=samples, calls_per_sample=harness.calls_per_sample(name))
            for name, samples in recording.series.items()
        } or None
        spec = harness.spec
        rates = {
            name: Figure(kind="rate", amount=rate.per_sample * harness.batch_size, unit=rate.unit)
            for name, rate in spec.rates.items()
        }
        profiled = self._profile() if profile else None
        warnings = harness.warnings + self._monitor.warnings(harness.uses_foreign_server)
        return Report(
            profile=profiled,
            model_file=str(harness.model_file) if harness.model_file else None,
            recipe=harness.int8_recipe,
            use_case=harness.use_case,
            round=round_,
            workload=digest(
                harness.use_case, spec.mode, harness.version, spec.batch_size, harness.workload(self._inputs)
            ),
            inputs=harness.timed_inputs(self._inputs)[:MOST_INPUTS] or None,
            weights_digest=harness.weights_digest,
            headline=harness.headline(),
            figures=rates | harness.figures(),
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
        try:
            return self._harness.observe(self._model, self._inputs)
        except (RuntimeError, TypeError, AssertionError) as error:
            # The step itself has just worked, so it is the watching that some operator cannot bear.
            if kind_of(explain(error)[1]) == Fault.OUT_OF_MEMORY:
                raise
            self._harness.warnings.append(
                Caution.NOT_OBSERVED.saying(f"counting the work raised {type(error).__name__}; see the log")
            )
            return Ran()

    def _profile(self) -> Profile:
        trace = self._harness.artifact("trace", self._runtime.trace_suffix)
        with self._runtime.context():
            return self._harness.profile(self._model, self._inputs, trace)

    def _record(self, at_least: int, seconds: float) -> None:
        earlier = len(self._recording.samples_ms)
        with self._runtime.context(), self._monitor.watching():
            self._recording.record(self._sample, at_least, seconds)
        taken = len(self._recording.samples_ms) - earlier
        self._round.energy = self._monitor.energy({unit: n * taken for unit, n in self._harness.energy_units().items()})

    def _check(self, output: Any, final: bool) -> None:
        v = Validator(self._harness.parity_bound())
        self._harness.check(self._model, self._inputs, output, v, final)
        for check in v.checks:
            if final and not check.passed:
                check.detail = f"on the last timed output: {check.detail}"
        self._checks += v.checks
        self._harness.metrics |= v.metrics
        self._recorded |= v.recorded

    def _why_no_sensor_fits(self, ran: Ran) -> str | None:
        """The CPU's joules must not pass for those of a model that ran elsewhere."""
        if any(kind_of(each) == Caution.REMOTE_SERVER for each in self._harness.warnings):
            return "the server is on another machine"
        if self._watches_a_gpu:
            return None
        if (device := self._harness.spec.device) not in ("cpu", "auto"):
            return f"no sensor is known for {device}"
        if elsewhere := [where for where in ran.device_shares or [ran.device] if where not in ("cpu", None)]:
            return f"the model ran on {elsewhere[0]}, whose sensor is found only if --device names it"
        return "the server does not tell its device" if self._harness.served and not ran.device else None

    def _watch_only_the_servers_card(self) -> None:
        """Another card's power, clocks and memory must not pass for its own."""
        harness, used = self._harness, self._monitor.used_gb()
        if not any(kind_of(each) == Caution.REMOTE_SERVER for each in harness.warnings):
            if used is None or used >= LEAST_SHARE_ON_THE_CARD * (held := harness.foreign_gpu_gb() or 0):
                return
            sizes = f"the server holds {size(held)} on a GPU, and only {size(used)} is in use on"
            if harness.spec.device != "auto":
                advice = "Start the server with CUDA_VISIBLE_DEVICES set to that card, or leave out --device"
                raise Skip(f"{sizes} {harness.spec.device}, so it is on another card. {advice}")
            harness.warnings.append(Caution.OTHER_DEVICE.saying(f"{sizes} the one that we see, so none is watched"))
        self._monitor = Monitor(Sensor(), power=False)

    def _labelled(self, ran: Ran) -> Ran:
        spec, warnings = self._harness.spec, self._harness.warnings
        if ran.precision_shares and not ran.precision:
            ran.precision, warning = label_that_ran(spec.precision, spec.mode, ran.precision_shares)
            if warning:
                warnings.append(warning)
        if ran.threads and ran.threads != (asked := self._harness.threads):
            warnings.append(Caution.OTHER_THREADS.saying(f"the runtime was given {asked}, and used {ran.threads}"))
        if ran.training_operators:
            detail = f"{' and '.join(ran.training_operators)} ran as in training. Call .eval() before saving the model"
            warnings.append(Caution.TRAINING_MODE.saying(detail))
        if spec.kernels_from == "hub" and not ran.hub_kernels:
            warnings.append(Caution.NO_HUB_KERNELS.saying("none was loaded, so this is a figure for the local ones"))
        unseen = []
        if not ran.precision and spec.precision != "native":
            unseen.append(spec.precision)
        if not ran.device and spec.device != "auto":
            unseen.append(spec.device)
        if unseen:
            warnings.append(
                Caution.UNVERIFIED_LABEL.saying(f"nothing could be read back to show {' or '.join(unseen)}")
            )
        if self._watches_a_gpu and ran.device == "cpu" and spec.device == "auto":
            warnings.append(Caution.CPU_ONLY.saying("this machine has a GPU, but the server did not use it"))
            self._monitor = Monitor(sensor_for(None, on_cpu=spec.power), spec.power)
        if self._watches_a_gpu and self._harness.uses_foreign_server and ran.device != "cpu":
            self._watch_only_the_servers_card()
        if spec.power and (why := self._why_no_sensor_fits(ran)):
            warnings.append(Caution.NO_POWER_SENSOR.saying(f"{why}, so no power is reported"))
            self._monitor = Monitor(Sensor(), power=False)
        if ran.device_shares and spec.device != "auto":
            if not any(where in (spec.device, spec.device_kind) for where in ran.device_shares):
                raise Skip(f"{spec.device} did none of the work: it ran on {', '.join(ran.device_shares)}")
            if ran.device not in (spec.device, spec.device_kind):
                warnings.append(
                    Caution.PARTIAL_OFFLOAD.saying(f"most of the work ran on {ran.device}, not {spec.device}")
                )
        elif ran.device and spec.device != "auto" and ran.device not in (spec.device, spec.device_kind):
            warnings.append(
                Caution.OTHER_DEVICE.saying(f"asked for {spec.device}, but this is a figure for {ran.device}")
            )
        return ran
