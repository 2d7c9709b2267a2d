"""The words by which every report names cells, runs and systems, and describes a speed."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Protocol

from veribench.core.analysis.metrics.readings import reported_headline, reported_value, typical_latency_ms
from veribench.core.analysis.ranking.gaps import SpeedGap
from veribench.core.analysis.ranking.rankings import is_load_test
from veribench.core.schema import Cell, Result, Run, Spec, System
from veribench.core.schema.axes import AXES, OPTIONAL_AXES, kind_of_device
from veribench.core.schema.cell_id import option_labels
from veribench.utils.config import registry
from veribench.utils.reports.input_shapes import GUESS_NOTE, has_guessed_input
from veribench.utils.reports.text import format_number, format_speed_up
from veribench.utils.store.run_lookup import SHORT_COMMIT

WEAK_EVIDENCE = {
    "configured": "it is the runtime's setting, since what really ran cannot be observed",
    "unverified": "it is only what was asked for, since nothing could be read back",
}


def label_columns(result: Result) -> dict[str, str]:
    """Return the columns that identify a cell, such as Model, Framework, Precision and Device."""
    return {name: formatter(result) for name, formatter in _LABEL_COLUMNS.items()}


def label_rows(results: Sequence[Result]) -> list[dict[str, str]]:
    """Return each result's `label_columns`, with the options in columns of their own.

    Options holds those that differ between the results, and Settings those that all of them have.
    """
    options = [_options(_spec_as_run(result)) for result in results]
    common = [option for option in options[0] if all(option in each for each in options)] if options else []
    return [
        {"Model": "", "Settings": ", ".join(common), "Options": ", ".join(each for each in own if each not in common)}
        | label_columns(result)
        | {"Model": _numbered(result.model, result.ordinal)}
        for result, own in zip(results, options, strict=True)
    ]


def model_with_options(model: str, ordinal: int | None, spec: Spec) -> str:
    """Return the model's name with its variant and options, so that random weights show beside every figure."""
    name, options = _numbered(model, ordinal), _options(spec)
    return f"{name} ({', '.join(options)})" if options else name


def _numbered(model: str, ordinal: int | None) -> str:
    return f"{model} #{ordinal}" if ordinal else model


def _options(spec: Spec) -> list[str]:
    return option_labels(spec) if spec.variant == "eager" else [spec.variant, *option_labels(spec)]


def _spec_as_run(result: Result) -> Spec:
    """Return a spec for labels. If the runtime used other threads or another micro-batch than asked, it gives both."""
    spec = result.spec
    for name in ("threads", "micro_batch"):
        asked, used = getattr(spec, name), getattr(result.ran, name)
        if asked and used and used != asked:
            spec = spec.model_copy(update={name: f"{used}, asked {asked}"})
    return spec


def _model_label(result: Result) -> str:
    return model_with_options(result.model, result.ordinal, _spec_as_run(result))


def _name_in_words(spec: Spec, framework: str, model: str, precision: str, device: str, batch_size: int | None) -> str:
    parts = [framework, model, "training" if spec.mode == "training" else "", precision, device]
    parts = [part for part in parts if not spec.is_load_test or part not in ("native", "auto")]
    return " ".join(filter(None, [*parts, f"b{batch_size}" if batch_size else ""]))


def short_name(result: Result) -> str:
    """Return a cell's name for use in a sentence: its framework, model, precision, device and batch size."""
    precision, device = _actual_label(result, "precision"), _actual_label(result, "device")
    return _name_in_words(result.spec, result.framework, _model_label(result), precision, device, result.batch_size)


def distinct_names(results: Iterable[Result]) -> dict[str, str]:
    """Map each cell id to its short name, or to itself where two cells would share a name."""
    names = {result.id: short_name(result) for result in results}
    counts = Counter(names.values())
    return {cell_id: cell_id if counts[name] > 1 else name for cell_id, name in names.items()}


def planned_name(cell: Cell) -> str:
    """Return the name of a cell that has no result yet, in the words of `short_name`."""
    spec = cell.spec
    model = model_with_options(spec.model, cell.ordinal, spec)
    return _name_in_words(spec, spec.framework, model, spec.precision, spec.device, spec.batch_size)


def cell_label(result: Result, with_batch: bool = True, without: Container[str] = (), with_model: bool = False) -> str:
    """Return a label that tells a cell from the other cells of its model, or with `with_model` from any cell.

    `without` names the workload's parameters to leave out, and may include "rate".
    """
    params = {name: value for name, value in result.spec.params.items() if name not in without}
    spec = result.spec.model_copy(update={"params": params} | ({"rate": None} if "rate" in without else {}))
    result = result.model_copy(update={"spec": spec})
    if with_model or spec.reference:
        return short_name(result) if with_batch else name_without_batch(result)
    labels = label_columns(result)
    details = labels["Model"].removeprefix(result.model).strip()
    batch = f"b{result.batch_size}" if with_batch and result.batch_size else ""
    return " ".join(filter(None, [labels["Framework"], labels["Precision"], labels["Device"], details, batch]))


def labeller_for(results: Sequence[Result], *without: str) -> Callable[..., str]:
    """Return a `cell_label` for these results, which names their models if they differ and omits shared parameters."""
    first = results[0].spec.params
    shared = [name for name, value in first.items() if all(result.spec.params.get(name) == value for result in results)]
    has_several_models = len({result.model for result in results}) > 1
    return partial(cell_label, without=[*shared, *without], with_model=has_several_models)


def describe_speed(result: Result) -> str:
    """Return a cell's headline figure and its latency as a phrase."""
    if result.spec.is_paced:
        missed = format_number(result.metrics.get("missed_deadlines_percent"))
        return f"a median latency of {format_number(typical_latency_ms(result))} ms, and {missed}% of deadlines missed"
    rate = f"{format_number(reported_headline(result))} {result.headline.unit}"
    if result.figures_by_shape(result.headline.name):
        return f"{rate} at its best shape"
    if first_token_ms := reported_value(result, "ttft_ms"):
        return f"{rate}, and the first token after {format_number(first_token_ms)} ms"
    return f"{rate}, at a median of {format_number(typical_latency_ms(result))} ms"


def format_gap_interval(gap: SpeedGap) -> str:
    """Return a gap's confidence interval as speed-ups, such as "1.90x to 2.10x", or "" if it has none."""
    return " to ".join(format_speed_up(math.exp(bound)) for bound in gap.interval or ())


def describe_gap(gap: SpeedGap, rival: str, source: str = "") -> str:
    """Return the end of a sentence that gives a speed relative to `rival`, with its interval and any `source`."""
    interval = format_gap_interval(gap)
    evidence = f"95% confidence interval {interval}" if interval else "one round gives no interval"
    if source:
        evidence += f"; from {source}"
    return f"{format_speed_up(math.exp(gap.change))} as fast as {rival} ({evidence})."


def evidence_for(result: Result, axis: str) -> str | None:
    """Return how a cell's "precision" or "device" label is known: observed, configured or unverified.

    Return None if the cell makes no claim about it.
    """
    ran = result.ran
    if getattr(ran, axis) is None:
        is_a_claim = result.status == "PASS" and getattr(result, axis) not in ("native", "auto")
        return "unverified" if is_a_claim else None
    # The device can be observed even where the precision cannot.
    return "observed" if axis == "device" and ran.precision and ran.evidence else ran.evidence


def _actual_label(result: Result, axis: str) -> str:
    """Return the "precision" or "device" that really ran, noting a different request and weak evidence."""
    asked, ran = getattr(result, axis), getattr(result.ran, axis)
    label, remarks = asked, []
    if ran not in (None, asked, kind_of_device(asked)):
        label = ran
        if asked not in ("auto", "native") and ran != f"amp_{asked}":
            remarks.append(f"asked {asked}")
    if axis == "precision" and result.ran.weights:
        remarks.append(f"{result.ran.weights} weights")
    if axis == "precision" and result.recipe and result.recipe.exclude_operators and label == asked:
        remarks += [
            f"{share:.0%} of multiply-adds"
            for name, share in (result.ran.precision_shares or {}).items()
            if name == "int8"
        ]
    if axis == "precision" and result.ran.converted_weights:
        remarks.append(f"{result.ran.converted_weights:.0%} of weights")
        computed_in = next(iter(result.ran.precision_shares or ()), label)
        remarks += [] if computed_in == label else [f"computes in {computed_in}"]
    if (evidence := evidence_for(result, axis)) in WEAK_EVIDENCE:
        remarks.append(evidence)
    return f"{label} ({', '.join(remarks)})" if remarks else label


def _axis_formatter(name: str) -> Callable[[Result], str]:
    """Return a function that formats one axis of a result."""

    def formatter(result: Result) -> str:
        if name in ("precision", "device"):
            return _actual_label(result, name)
        value = getattr(result.spec if name in OPTIONAL_AXES else result, name)
        return "" if value is None else str(value)

    return formatter


_LABEL_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Model": _model_label,
    **{axis.column: _axis_formatter(name) for name, axis in AXES.items() if axis.column},
}


def name_without_batch(result: Result) -> str:
    """Return a cell's short name without its batch size."""
    return short_name(result.model_copy(update={"batch_size": None}))


def evidence_notes(results: Sequence[Result]) -> list[str]:
    """Return the notes that explain the marks and device names which the results' labels use."""
    shown = {evidence_for(result, axis) for result in results for axis in ("precision", "device")}
    notes = [f"({word}) beside a label: {meaning}." for word, meaning in WEAK_EVIDENCE.items() if word in shown]
    notes += dict.fromkeys(f"{r.device} is {r.ran.device_name}." for r in results if r.ran.device_name)
    return (
        [*notes, GUESS_NOTE] if has_guessed_input([result for result in results if not is_load_test(result)]) else notes
    )


def status_summary(run: Run) -> str:
    """Return how many cells passed, failed, were skipped and are still to be measured."""
    if run.tuning and not run.results:
        return "The search is unfinished" if run.pending else "The search confirmed no candidate"
    counts = Counter(result.status for result in run.results)
    left = f", {len(run.pending)} not measured" if run.pending else ""
    if run.pending and run.tuning:
        left = ", and the search is unfinished"
    return f"{counts['PASS']} PASS, {counts['FAIL']} FAIL, {counts['SKIP']} SKIP{left}"


class RunIdentity(Protocol):
    """Anything that identifies a run: the run itself, a history entry or a step."""

    run_id: str
    tag: str | None
    commit: str | None
    has_local_changes: bool | None


def commit_label(run: RunIdentity) -> str:
    """Return the run's short commit hash, noting local changes, or "" if it has none."""
    return f"{run.commit[:SHORT_COMMIT]}{' with local changes' if run.has_local_changes else ''}" if run.commit else ""


def build_label(run: RunIdentity) -> str:
    """Return the run's tag and commit, or whichever of them it has."""
    return " at ".join(filter(None, [run.tag, commit_label(run)]))


def run_name(run: RunIdentity) -> str:
    """Return the run's id, followed by its tag and commit if it has them."""
    return f"{run.run_id} ({build})" if (build := build_label(run)) else run.run_id


def system_line(system: System) -> str:
    """Return the machine, its driver and its runtimes' versions on one line."""
    backends = registry().backends.values()
    runtimes = [
        f"{name} {version}"
        for name, version in system.libraries.items()
        if any(backend.is_runtime(name) for backend in backends)
    ]
    return "; ".join(filter(None, [system.title, system.driver, ", ".join(runtimes)]))


def system_rows(system: System) -> list[tuple[str, str]]:
    """Return a name and a value for everything that is known about the system."""
    rows = {
        "Machine": system.title,
        "Instruction sets": " ".join(system.cpu.instruction_sets),
        "Driver": ", ".join(filter(None, [system.driver, system.gpu_toolkit])),
        "OS": system.os,
        "Python": system.python,
        "Libraries": ", ".join(f"{name} {version}" for name, version in system.libraries.items()),
        "Environment": " ".join(f"{name}={value}" for name, value in system.environment.items()),
    }
    return [(name, value) for name, value in rows.items() if value]
