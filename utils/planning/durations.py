"""Estimates how long cells take: from their work at first, and from the history if they ran on this machine before."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from veribench.core.analysis.metrics.budgets import samples_per_round
from veribench.core.analysis.metrics.load import load_size
from veribench.core.common.cache import cache_dir
from veribench.core.common.formatting import format_duration
from veribench.core.process.environment import thread_count
from veribench.core.scheduler.ceilings import ceilings_file, load_ceilings
from veribench.core.scheduler.orchestrator import group_by_model
from veribench.core.schema import SERVING, Cell, Spec
from veribench.core.schema.cell_id import cell_id
from veribench.core.schema.profile import Ceilings
from veribench.utils.config import ModelInfo, Variant, Workload, registry
from veribench.utils.datasets.batching import timed_batch_count
from veribench.utils.results import HISTORY_FILE

if TYPE_CHECKING:
    from veribench.utils.store.history_queries import PastDuration

# These are billions of multiply-adds a second, for a modest machine.
GMACS_PER_CORE = 25
GMACS_ON_A_GPU = {"fp32": 5_000, "half": 25_000}
MAX_PRESET_CPU_ROUND_S = 120
SHARE_OF_CEILING = 0.45  # that a model reaches in fp32; eager PyTorch gets about 0.3, and ONNX Runtime about 0.8
MAX_UNMEASURED_STEP_S = 1  # A shorter call fits the usual length of a round, even if its guessed speed is far off.
EXPORTER_START_S = 7  # whatever the model
RUNTIME_IMPORT_S = 4  # in the template that workers fork from
MIN_SAMPLES = 5  # in a round of most harnesses
SCRIPT_STEP_S = 0.03  # a guess, until the script has run
LOSSY_CELL_CALLS = 150  # to calibrate a lossy cell and to check it, counting the reference's calls


class DurationEstimator:
    """Estimates the cells of one plan, with the ceilings that were measured on its machine if the cache has them."""

    def __init__(self, machine: str | None) -> None:
        self._machine = machine
        self._ceilings: dict[int, Ceilings | None] = {}

    def estimate(self, cell: Cell, model: ModelInfo, workload: Workload) -> None:
        """Set the cell's estimates, and whether they are good enough to show.

        They are only for an eager model on a CPU whose multiply-adds are known. Compiling, emulated half precision, a
        server's load and a user's model can each take ten times as long as any guess.
        """
        spec, ceilings = cell.spec, self._cpu_ceilings(cell.spec)
        step_s = _step_seconds(spec, model, workload, ceilings)
        cell.round_estimate_s = _round_seconds(spec, model, workload, step_s)
        cell.prepare_estimate_s = _build_seconds(spec, model, workload, step_s)
        has_usual_inputs = workload.optimisable and not (spec.inputs or spec.params or spec.batching)
        is_plain = has_usual_inputs and spec.variant == "eager" and not (spec.provider or spec.profile)
        is_work_known = bool(model.gmacs) and is_plain and (spec.precision == "fp32" or spec.is_int8)
        speed_hardly_matters = step_s <= MAX_UNMEASURED_STEP_S and not (spec.data or spec.iterations or spec.budget)
        cell.has_estimate = spec.device == "cpu" and is_work_known and bool(ceilings or speed_hardly_matters)

    def _cpu_ceilings(self, spec: Spec) -> Ceilings | None:
        if spec.device != "cpu":
            return None
        threads = thread_count(spec.threads)
        if threads not in self._ceilings:
            self._ceilings[threads] = load_ceilings(ceilings_file(self._machine, "cpu", threads))
        return self._ceilings[threads]


def _round_seconds(spec: Spec, model: ModelInfo, workload: Workload, step_s: float) -> float:
    """Return a rough estimate of one round, including the loading of the model."""
    if spec.use_case == SERVING:  # This assumes 50 tokens a second for each user.
        size = load_size(spec)
        reply_s = (workload.params | spec.params)["max_tokens"] / 50
        return 2 * reply_s + (size.steady / spec.rate if spec.rate else reply_s * size.steady / (spec.concurrency or 1))
    return 0.5 + (model.parameters_m or 0) / 300 + (model.working_gb or 0) / 2 + _loop_seconds(spec, step_s)


def estimate_script_round_s(spec: Spec) -> float:
    """Return a guess at one round of a user's script, whose work is not known."""
    return 0.5 + _loop_seconds(spec, SCRIPT_STEP_S)


def _build_seconds(spec: Spec, model: ModelInfo, workload: Workload, step_s: float) -> float:
    """Return a rough estimate of converting, compiling and scoring the model when the cache is empty."""
    loader, millions = registry().loaders[model.loader], model.parameters_m or 0
    if not loader.prepares or not workload.optimisable:
        return 0
    row_s = step_s / (spec.batch_size or 1)
    seconds = 0.5 + registry().variants.get(spec.variant, Variant()).building_s
    if spec.framework != loader.native_backend:
        seconds += EXPORTER_START_S + millions / 10 if loader.is_torch else 1 + millions / 100
    if spec.precision != (model.precision or "fp32"):
        seconds += 2 + millions / 5 + LOSSY_CELL_CALLS * row_s
    return seconds + (spec.data.samples * (row_s + 0.002) if spec.data else 0)


def slow_rate_refusal(spec: Spec) -> str | None:
    """Return a message if the pauses between a paced cell's calls would alone use up a round's timeout."""
    calls = spec.iterations or MIN_SAMPLES
    if not spec.rate or not spec.is_paced or calls / spec.rate < spec.timeout_s:
        return None
    return (
        f"at this rate, a round's {calls:,} calls take {format_duration(calls / spec.rate)}, past the timeout. "
        "Raise --timeout, or lower --iterations"
    )


def slow_cpu_refusal(spec: Spec, model: ModelInfo, workload: Workload) -> str | None:
    """Return why a preset's model is too slow to run on the CPU, or None if it is not.

    A long loop that the user asked for does not count against it.
    """
    if spec.device != "cpu":
        return None
    default_loop = spec.model_copy(update={"warmup": None, "iterations": None, "min_time_s": 1})
    seconds = _round_seconds(default_loop, model, workload, _step_seconds(spec, model, workload))
    if seconds <= MAX_PRESET_CPU_ROUND_S and not workload.presets_need_gpu:
        return None
    return (
        f"no GPU, and a round would take about {format_duration(seconds)} on this CPU; "
        "name it with --model to run it anyway"
    )


def _loop_seconds(spec: Spec, step_s: float) -> float:
    """Return the time of all the calls in a round, each of which takes `step_s`."""
    warmup_s = step_s * spec.warmup if spec.warmup is not None else max(step_s, min(2, 6 * step_s))
    period_s, fewest = max(step_s, 1 / spec.rate if spec.rate else 0), max(MIN_SAMPLES, samples_per_round(spec))
    if spec.is_trial:
        warmup_s, fewest = step_s, max(1, samples_per_round(spec))
    timed_s = period_s * spec.iterations if spec.iterations else max(spec.min_time_s, fewest * period_s)
    if spec.batching and spec.data:  # One pass meets every shape, and at least one more is timed.
        timed_samples, available = (
            registry().workloads[spec.use_case].timed_samples,
            math.ceil(spec.data.samples / (spec.batch_size or 1)),
        )
        batches = timed_batch_count(spec, timed_samples, available)
        warmup_s, timed_s = warmup_s + batches * step_s, max(timed_s, batches * period_s)
    return 2 * step_s + warmup_s + timed_s


def _step_seconds(spec: Spec, model: ModelInfo, workload: Workload, ceilings: Ceilings | None = None) -> float:
    """Return the time of one call, from the model's multiply-adds and the device's ceilings, or else a modest speed."""
    gmacs = model.gmacs or (model.parameters_m or 0) * workload.gmacs_per_million_parameters
    if "max_tokens" in workload.params:  # Decoding a token costs about as much as prefilling ten.
        tokens = workload.params | spec.params
        gmacs = (model.parameters_m or 0) / 1000 * (tokens["prompt_tokens"] + 10 * tokens["max_tokens"])
    gmacs *= (spec.batch_size or 1) * (3 if spec.mode == "training" else 1)
    if ceilings and (gflops := ceilings.gflops.get("fp32")):
        return 2 * gmacs / (SHARE_OF_CEILING * gflops)
    if spec.device == "cpu":
        return gmacs / (GMACS_PER_CORE * min(thread_count(spec.threads), 16))
    return gmacs / GMACS_ON_A_GPU["fp32" if spec.precision == "fp32" else "half"]


def count_shared_work_once(cells: Sequence[Cell]) -> None:
    """Correct each cell's `prepare_estimate_s` for the work that cells share.

    A model is built once for all its batch sizes, and libraries are imported once for each fork template. A reference
    that is no cell of the run is scored once too.
    """
    built = set()
    accounted_for = {_build_key(cell.spec) for cell in cells if not cell.skip}
    templates: set[tuple[object, ...]] = set()
    for group in group_by_model(cells):
        previous_templates, templates = templates, set()
        for cell in group:
            spec = cell.spec
            if _build_key(spec) in built:
                cell.prepare_estimate_s = 0
            built.add(_build_key(spec))
            if cell.reference and _build_key(cell.reference.spec) not in accounted_for:
                accounted_for.add(_build_key(cell.reference.spec))
                cell.prepare_estimate_s += cell.reference.prepare_estimate_s
                cell.has_estimate &= cell.reference.has_estimate
            template = (spec.device, spec.threads, *cell.imports)
            imports_a_runtime = any(name.startswith(("torch", "veribench")) for name in cell.imports)
            if imports_a_runtime and template not in templates | previous_templates:
                cell.prepare_estimate_s += RUNTIME_IMPORT_S
            templates.add(template)


def _build_key(spec: Spec) -> tuple[str, ...]:
    return spec.source, spec.mode, spec.framework, spec.precision, spec.variant


def update_estimates_from_history(cells: Sequence[Cell], machine: str | None, output_dir: Path) -> None:
    """Replace each cell's estimates by what it took on this machine before, at the same or another batch size."""
    from veribench.utils.store.history_queries import recent_results

    models = {cell.spec.model for cell in cells}
    history: defaultdict[str, list[tuple[Spec, PastDuration]]] = defaultdict(list)
    for past in recent_results(output_dir / HISTORY_FILE, machine):
        with contextlib.suppress(ValueError):
            if past.spec.get("model") in models:
                spec = Spec.model_validate(past.spec)
                history[_id_without_batch(spec)].append((spec, past))
    if not history:
        return
    for cell in cells:
        similar = None if cell.skip else history.get(_id_without_batch(cell.spec))
        if similar:
            same = [(spec, past) for spec, past in similar if past.id == cell.id]
            _update_round_estimate(cell, *(same or similar)[-1])
            is_preparing_known = _update_prepare_estimate(cell, [past for _, past in same])
            # Scoring takes as long as its samples do.
            has_same_data = (same or similar)[-1][0].data == cell.spec.data
            cell.has_estimate |= cell.has_run_before and has_same_data and (is_preparing_known or not cell.prepares)


def _id_without_batch(spec: Spec) -> str:
    return cell_id(spec.model_copy(update={"batch_size": None}))


def _update_round_estimate(cell: Cell, past_spec: Spec, past: "PastDuration") -> None:
    step_s = median(round_.median_ms or 0 for round_ in past.rounds) / 1000
    wall_times = [round_.wall_s for round_ in past.rounds if round_.wall_s]
    if past_spec.is_load_test:
        if wall_times and (past_spec.iterations, past_spec.min_time_s) == (cell.spec.iterations, cell.spec.min_time_s):
            cell.round_estimate_s, cell.has_run_before = median(wall_times), not past_spec.find_capacity
        return
    loading_s = 0.5 + median((round_.load_s or 0) + (round_.compile_s or 0) for round_ in past.rounds)
    wall_s = median(wall_times) if wall_times else loading_s + _loop_seconds(past_spec, step_s)
    cell.round_estimate_s, cell.has_run_before = scaled_round_s(past_spec, step_s, wall_s, cell.spec), True


def scaled_round_s(measured: Spec, step_s: float, wall_s: float, spec: Spec) -> float:
    """Return how long a round of `spec` takes, if one of `measured` took `wall_s` with calls of `step_s`."""
    outside_loop_s = max(0, wall_s - _loop_seconds(measured, step_s))
    return outside_loop_s + _loop_seconds(spec, step_s * (spec.batch_size or 1) / (measured.batch_size or 1))


def _update_prepare_estimate(cell: Cell, earlier: list["PastDuration"]) -> bool:
    """Set the time to prepare a cell from what that took before, and return whether the history showed it."""
    preparations = [past.preparation for past in earlier if past.preparation]
    if not preparations:
        return False
    latest = preparations[-1]
    warm_cache_s = latest.seconds - latest.building_s
    is_cached = all((cache_dir() / name).is_dir() for name in latest.folders)
    building_s = 0 if is_cached else max(preparation.building_s for preparation in preparations)
    if is_cached or building_s:
        cell.prepare_estimate_s = warm_cache_s + building_s
    return bool(is_cached or building_s)
