"""Build a run's result tables and notes, and the names by which every report calls cells, runs and systems."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from veribench.core.analysis.metrics.definitions import METRICS, QUALITY_METRICS
from veribench.core.analysis.metrics.from_rounds import NOISY_CV_PERCENT
from veribench.core.analysis.metrics.readings import reported_value
from veribench.core.analysis.ranking.rankings import has_valid_timings, is_load_test
from veribench.core.schema import SERVING, CustomMetricInfo, Result, Run, Spec, System
from veribench.core.schema.axes import AXES, OPTIONAL_AXES, kind_of_device
from veribench.core.schema.cell_id import option_labels
from veribench.utils.config import registry
from veribench.utils.reports.input_shapes import GUESS_NOTE, has_guessed_input, summarize_inputs
from veribench.utils.reports.text import first_few, format_number
from veribench.utils.store.run_lookup import SHORT_COMMIT

CHECK_LEVEL_NAMES = {"known_answer": "known answer", "parity": "parity", "finite": "finite only", None: ""}
# Built-in workloads record these metrics. If a user's script records one, it is shown as a custom metric.
BUILT_IN_WORKLOAD_METRICS = (
    *(name for name, metric in QUALITY_METRICS.items() if not metric.column),
    *(name for name, metric in METRICS.items() if SERVING in metric.use_cases),
    *("parity_rows", "audio_seconds", "steps", "image_height", "image_width"),
)
TOO_FEW_SAMPLES_NOTE = "* From under 59 samples, too few to support a p95. Raise --min-time or --iterations."
TOO_FEW_BATCHES_NOTE = "* From too few calls or batches to support a p95. --budget latency_p95_ms=LIMIT times more."
BATCHES_NOTE = (
    "Timed on batches of your data, chosen to have the lengths of them all. A speed is total work over total time. "
    "The p95 shows how your requests differ, and the CV how much repeats of one batch vary."
)
MEDIANS_NOTE = (
    "Speeds and times are medians: the geometric mean of each round's median. "
    "In the run file, the CSV and budgets, throughput comes from the mean of all samples."
)
WEAK_EVIDENCE = {
    "configured": "it is the runtime's setting, since what really ran cannot be observed",
    "unverified": "it is only what was asked for, since nothing could be read back",
}


@dataclass(frozen=True)
class Table:
    """A table of formatted text, which the terminal, the pages and the dashboard can all show."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[str]  # the columns that are aligned right
    notes: list[str] = field(default_factory=list)  # shown under the table in every format


def make_table(title: str, rows: list[dict[str, str]], numeric: set[str], notes: Iterable[str | None] = ()) -> Table:
    """Return a table of `rows`, which map column names to text. Empty columns and empty notes are left out."""
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows], numeric, list(filter(None, notes)))


def label_columns(result: Result) -> dict[str, str]:
    """Return the columns that identify a cell, such as Model, Framework, Precision and Device."""
    return {name: formatter(result) for name, formatter in _LABEL_COLUMNS.items() if name != "Status"}


def server_setting_columns(result: Result) -> dict[str, str]:
    """Return the settings that llama-server says it used, whether or not the user chose them."""
    ran = result.ran
    return {
        "KV cache": ran.kv_cache or "",
        "Flash attention": ran.flash_attention or "",
        "Micro-batch": str(ran.micro_batch or ""),
    }


def model_with_options(model: str, ordinal: int | None, spec: Spec) -> str:
    """Return the model's name with its variant and options, so that random weights show beside every figure."""
    details = option_labels(spec) if spec.variant == "eager" else [spec.variant, *option_labels(spec)]
    name = f"{model} #{ordinal}" if ordinal else model
    return f"{name} ({', '.join(details)})" if details else name


def _model_label(result: Result) -> str:
    """Return the model's label. If the runtime used other threads or another micro-batch than asked, it gives both."""
    spec = result.spec
    for name in ("threads", "micro_batch"):
        asked, used = getattr(spec, name), getattr(result.ran, name)
        if asked and used and used != asked:
            spec = spec.model_copy(update={name: f"{used}, asked {asked}"})
    return model_with_options(result.model, result.ordinal, spec)


def short_name(result: Result) -> str:
    """Return a cell's name for use in a sentence: its framework, model, precision, device and batch size."""
    batch = f"b{result.batch_size}" if result.batch_size else ""
    training = "training" if result.mode == "training" else ""
    parts = [
        result.framework,
        _model_label(result),
        training,
        _actual_label(result, "precision"),
        _actual_label(result, "device"),
    ]
    parts = [part for part in parts if not is_load_test(result) or part not in ("native", "auto")]
    return " ".join(filter(None, [*parts, batch]))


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


def _metric_formatter(name: str, scale: float = 1) -> Callable[[Result], str]:
    """Return a function that formats one metric of a result. A * marks a figure from too few samples."""

    def formatter(result: Result) -> str:
        if not has_valid_timings(result) or name not in result.metrics:
            return ""
        figure = format_number((reported_value(result, name) or 0) * scale)
        return f"{figure}*" if name in result.unsupported else figure

    return formatter


def check_level_label(result: Result) -> str:
    """Return the strongest check that a passing cell's answer went through, with any remarks on its checks."""
    if result.status != "PASS":
        return ""
    remarks = dict.fromkeys(check.remark for check in result.checks if check.remark)
    return (
        f"{CHECK_LEVEL_NAMES[result.check_level]} ({'; '.join(remarks)})"
        if remarks
        else CHECK_LEVEL_NAMES[result.check_level]
    )


_LABEL_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Status": lambda result: result.status,
    "Model": _model_label,
    **{axis.column: _axis_formatter(name) for name, axis in AXES.items() if axis.column},
}


def result_tables(results: Iterable[Result]) -> list[Table]:
    """Return a table for each workload and headline metric, so that unlike figures never share a column."""
    groups: defaultdict[tuple[str, str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.status != "SKIP" and not is_load_test(result):  # a server has a table of its own
            groups[result.use_case, result.mode, result.headline.name, result.headline.unit].append(result)
    tables = []
    for (use_case, mode, headline, unit), members in groups.items():
        by_shape = _shapes_table(members, headline, unit)
        # Latency summed over different shapes means nothing. For generation, prefill and decode speeds say more.
        is_paced = members[0].spec.is_paced  # Its headline is the latency, which has a column of its own.
        hides_latency = by_shape or (use_case == "text_generation" and not is_paced)
        hidden = ("latency_p50_ms", "latency_p95_ms") if hides_latency else ()
        figures = {"Batch": _axis_formatter("batch_size"), "Timed batches": _timed_batches}
        if not is_paced:
            figures[f"best {unit}" if by_shape else unit] = _metric_formatter(headline)
        for name, metric in METRICS.items():
            if metric.column and name not in hidden:
                figures[metric.column] = _metric_formatter(name, metric.column_scale)
        if is_paced:  # A runtime may spin between calls.
            figures["CPU ms"] = _metric_formatter("cpu_time_ms")
        for name, title in _custom_metrics(members).items():
            is_taken = title in (*_LABEL_COLUMNS, *figures, "Inputs", "Checked by")
            figures[f"recorded {title}" if is_taken else title] = _metric_formatter(name)
        columns = _LABEL_COLUMNS | {"Inputs": summarize_inputs} | figures | {"Checked by": check_level_label}
        rows = [{name: formatter(result) for name, formatter in columns.items()} for result in members]
        has_too_few = any(row[name].endswith("*") for row in rows for name in figures)
        has_batches = any(result.batches for result in members)
        too_few = TOO_FEW_BATCHES_NOTE if has_batches else TOO_FEW_SAMPLES_NOTE
        notes = [BATCHES_NOTE if has_batches else None, too_few if has_too_few else None]
        tables.append(make_table(f"{use_case} ({mode})", rows, set(figures), notes))
        if by_shape:
            tables.append(by_shape)
    return tables


def _timed_batches(result: Result) -> str:
    return f"{result.batches.timed:,} of {result.batches.available:,}" if result.batches else ""


def _custom_metrics(results: Sequence[Result]) -> dict[str, str]:
    """Return the column title of each rate and metric that the user defined, by the metric's name."""
    titles = {name: name for result in results for name in result.spec.rates}
    for result in results:
        for name in result.metrics:
            is_built_in = name in result.figures or (name in METRICS and name not in result.recorded)
            if not is_built_in or (result.spec.script and name in BUILT_IN_WORKLOAD_METRICS):
                unit = result.recorded.get(name, CustomMetricInfo()).unit
                titles[name] = f"{name} ({unit})" if unit else titles.get(name, name)
    return titles


def _shapes_table(results: Sequence[Result], headline: str, unit: str) -> Table | None:
    """Return a table of the headline figure at each shape, or None if no cell timed several shapes."""
    names = ["Model", "Precision", "Device"]
    rows = [
        [
            *(_LABEL_COLUMNS[name](result) for name in names),
            figure.series or "",
            format_number(reported_value(result, metric)),
        ]
        for result in results
        for metric, figure in result.figures_by_shape(headline).items()
        if result.status == "PASS"
    ]
    return Table("by shape", [*names, "Shape", unit], rows, {unit}) if rows else None


def run_notes(run: Run) -> list[tuple[str, str, str]]:
    """Return the run's notes as (FAIL, SKIP or warning; the cells; the reason).

    Cells with the same reason share a note. A warning that a finding already explains is left out.
    """
    by_reason: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    results, explained = run.results, {(finding.id, finding.kind) for finding in run.findings}
    for status in ("FAIL", "SKIP"):
        for result in results:
            if result.status == status:
                by_reason[status, result.reason].append(result)
    for result in results:
        for warning in result.warnings:
            if (result.id, result.kind_of(warning)) not in explained:
                by_reason["warning", warning].append(result)
    return [(kind, _name_cells(members), text) for (kind, text), members in by_reason.items()]


def _name_cells(results: Sequence[Result]) -> str:
    """Name one cell in full, or several by their models and what they have in common."""
    if len(results) == 1:
        return short_name(results[0])
    models = list(dict.fromkeys(result.model for result in results))
    shared = [
        {getattr(result, axis) for result in results} - {"eager", "native"}
        for axis in ("framework", "variant", "precision")
    ]
    alike = [f"{', '.join(sorted(values))}; " for values in shared if 0 < len(values) <= 2]
    return f"{first_few(models, 5)} ({''.join(alike)}{len(results)} cells)"


def name_without_batch(result: Result) -> str:
    """Return a cell's short name without its batch size."""
    return short_name(result.model_copy(update={"batch_size": None}))


def noise_warning(results: Iterable[Result]) -> str | None:
    """Return a warning if the samples of any passing result vary too much, and None otherwise."""
    spreads = [result.metrics.get("cv_percent", 0) for result in results if result.status == "PASS"]
    noisy = [cv for cv in spreads if cv > NOISY_CV_PERCENT]
    if not noisy:
        return None
    which = f"{len(noisy)} of these {len(spreads)} results" if len(spreads) > 1 else "this result"
    return f"Noisy: the samples of {which} vary by over {NOISY_CV_PERCENT}% (CV up to {max(noisy):.0f}%)."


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
