"""A run as tables and notes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from veribench.core.analysis.metrics.definitions import METRICS, OF_QUALITY
from veribench.core.analysis.metrics.from_rounds import NOISY_CV_PERCENT
from veribench.core.analysis.metrics.readings import figure_of
from veribench.core.analysis.ranking.rankings import is_a_load, keeps_its_figures
from veribench.core.schema import SERVING, Recorded, Result, Run, Spec, System
from veribench.core.schema.axes import AXES, OPTIONAL_AXES, kind_of_device
from veribench.core.schema.cell_id import options
from veribench.utils.config import registry
from veribench.utils.reports.input_shapes import GUESS_NOTE, has_a_guess, inputs_in_short
from veribench.utils.reports.text import first_few, number
from veribench.utils.store.run_lookup import SHORT_COMMIT

LEVELS = {"known_answer": "known answer", "parity": "parity", "finite": "finite only", None: ""}
# Names of built-in workloads' metrics. In a script's result they are its own.
ONLY_A_BENCHMARK_RECORDS = (
    *(name for name, metric in OF_QUALITY.items() if not metric.column),
    *(name for name, metric in METRICS.items() if SERVING in metric.use_cases),
    *("parity_rows", "audio_seconds", "steps", "image_height", "image_width"),
)
TOO_FEW = "* From under 59 samples, too few to support a p95. Raise --min-time or --iterations."
STATISTIC = (
    "Speeds and times are medians: the geometric mean of each round's median. "
    "The run file, the CSV and budgets use means of all samples."
)
WEAK_EVIDENCE = {
    "configured": "it is what the runtime was set to, since the work itself cannot be watched",
    "unverified": "it is only what was asked for, since nothing could be read back",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[str]
    notes: list[str] = field(default_factory=list)  # that go wherever it goes


def table_of(title: str, rows: list[dict[str, str]], numeric: set[str], notes: Iterable[str | None] = ()) -> Table:
    """Without the columns that are empty in every row."""
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows], numeric, list(filter(None, notes)))


def labels_of(result: Result) -> dict[str, str]:
    return {name: show(result) for name, show in _NAMES.items() if name != "Status"}


def label_of_model(model: str, ordinal: int | None, spec: Spec) -> str:
    """The model with its variant and options, so that random weights show beside every figure."""
    details = options(spec) if spec.variant == "eager" else [spec.variant, *options(spec)]
    name = f"{model} #{ordinal}" if ordinal else model
    return f"{name} ({', '.join(details)})" if details else name


def _model(result: Result) -> str:
    spec, used = result.spec, result.ran.threads
    if spec.threads and used and used != spec.threads:
        spec = spec.model_copy(update={"threads": f"{used}, asked {spec.threads}"})
    return label_of_model(result.model, result.ordinal, spec)


def short_name(result: Result) -> str:
    batch = f"b{result.batch_size}" if result.batch_size else ""
    training = "training" if result.mode == "training" else ""
    parts = [result.framework, _model(result), training, _really(result, "precision"), _really(result, "device")]
    parts = [part for part in parts if not is_a_load(result) or part not in ("native", "auto")]
    return " ".join(filter(None, [*parts, batch]))


def evidence_for(result: Result, axis: str) -> str | None:
    """How the label of `precision` or `device` is known: observed, configured or unverified."""
    ran = result.ran
    if getattr(ran, axis) is None:
        is_a_claim = result.status == "PASS" and getattr(result, axis) not in ("native", "auto")
        return "unverified" if is_a_claim else None
    # Where the precision cannot be watched, the device still can.
    return "observed" if axis == "device" and ran.precision and ran.evidence else ran.evidence


def _really(result: Result, axis: str) -> str:
    """What was asked for, put right by what was read back."""
    asked, ran = getattr(result, axis), getattr(result.ran, axis)
    label, remarks = asked, []
    if ran not in (None, asked, kind_of_device(asked)):
        label = ran
        if asked not in ("auto", "native") and ran != f"amp_{asked}":
            remarks.append(f"asked {asked}")
    if axis == "precision" and result.ran.weights:
        remarks.append(f"{result.ran.weights} weights")
    if (evidence := evidence_for(result, axis)) in WEAK_EVIDENCE:
        remarks.append(evidence)
    return f"{label} ({', '.join(remarks)})" if remarks else label


def _axis(name: str) -> Callable[[Result], str]:
    def show(result: Result) -> str:
        if name in ("precision", "device"):
            return _really(result, name)
        value = getattr(result.spec if name in OPTIONAL_AXES else result, name)
        return "" if value is None else str(value)

    return show


def _metric(name: str, scale: float = 1) -> Callable[[Result], str]:
    def show(result: Result) -> str:
        if not keeps_its_figures(result) or name not in result.metrics:
            return ""
        figure = number((figure_of(result, name) or 0) * scale)
        return f"{figure}*" if name in result.unsupported else figure

    return show


def checked_by(result: Result) -> str:
    if result.status != "PASS":
        return ""
    remarks = dict.fromkeys(check.remark for check in result.checks if check.remark)
    return f"{LEVELS[result.check_level]} ({'; '.join(remarks)})" if remarks else LEVELS[result.check_level]


_NAMES: dict[str, Callable[[Result], str]] = {
    "Status": lambda result: result.status,
    "Model": _model,
    **{axis.column: _axis(name) for name, axis in AXES.items() if axis.column},
}


def result_tables(results: Iterable[Result]) -> list[Table]:
    """One table for each workload and headline, so that unlike figures never share a column."""
    groups: defaultdict[tuple[str, str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.status != "SKIP" and not is_a_load(result):  # a server has a table of its own
            groups[result.use_case, result.mode, result.headline.name, result.headline.unit].append(result)
    tables = []
    for (use_case, mode, headline, unit), members in groups.items():
        by_shape = _shapes_table(members, headline, unit)
        # A sum of unlike shapes has no useful latency, and a whole request's says less than its two parts.
        hidden = ("latency_p50_ms", "latency_p95_ms") if by_shape or use_case == "text_generation" else ()
        figures = {"Batch": _axis("batch_size"), f"best {unit}" if by_shape else unit: _metric(headline)}
        for name, metric in METRICS.items():
            if metric.column and name not in hidden:
                figures[metric.column] = _metric(name, metric.column_scale)
        for name, title in _own_metrics(members).items():
            is_taken = title in (*_NAMES, *figures, "Inputs", "Checked by")
            figures[f"recorded {title}" if is_taken else title] = _metric(name)
        columns = _NAMES | {"Inputs": inputs_in_short} | figures | {"Checked by": checked_by}
        rows = [{name: show(result) for name, show in columns.items()} for result in members]
        too_few = TOO_FEW if any(row[name].endswith("*") for row in rows for name in figures) else None
        tables.append(table_of(f"{use_case} ({mode})", rows, set(figures), [too_few]))
        if by_shape:
            tables.append(by_shape)
    return tables


def _own_metrics(results: Sequence[Result]) -> dict[str, str]:
    """The user's rates and recorded metrics, each with its column's title."""
    titles = {name: name for result in results for name in result.spec.rates}
    for result in results:
        for name in result.metrics:
            is_built_in = name in result.figures or (name in METRICS and name not in result.recorded)
            if not is_built_in or (result.spec.script and name in ONLY_A_BENCHMARK_RECORDS):
                unit = result.recorded.get(name, Recorded()).unit
                titles[name] = f"{name} ({unit})" if unit else titles.get(name, name)
    return titles


def _shapes_table(results: Sequence[Result], headline: str, unit: str) -> Table | None:
    names = ["Model", "Precision", "Device"]
    rows = [
        [*(_NAMES[name](result) for name in names), figure.series or "", number(figure_of(result, metric))]
        for result in results
        for metric, figure in result.shapes_of(headline).items()
        if result.status == "PASS"
    ]
    return Table("by shape", [*names, "Shape", unit], rows, {unit}) if rows else None


def notes(run: Run) -> list[tuple[str, str, str]]:
    """(FAIL, SKIP or warning; which cells; why). Cells with the same story share a note."""
    stories: defaultdict[tuple[str, str], list[Result]] = defaultdict(list)
    results, explained = run.results, {(finding.id, finding.kind) for finding in run.findings}
    for status in ("FAIL", "SKIP"):
        for result in results:
            if result.status == status:
                stories[status, result.reason].append(result)
    for result in results:
        for warning in result.warnings:
            if (result.id, result.kind_of(warning)) not in explained:
                stories["warning", warning].append(result)
    return [(kind, _which(members), text) for (kind, text), members in stories.items()]


def _which(results: Sequence[Result]) -> str:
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
    return short_name(result.model_copy(update={"batch_size": None}))


def noise_warning(results: Iterable[Result]) -> str | None:
    spreads = [result.metrics.get("cv_percent", 0) for result in results if result.status == "PASS"]
    if not (noisy := [cv for cv in spreads if cv > NOISY_CV_PERCENT]):
        return None
    which = f"{len(noisy)} of these {len(spreads)} results" if len(spreads) > 1 else "this result"
    return f"Noisy: the samples of {which} vary by over {NOISY_CV_PERCENT}% (CV up to {max(noisy):.0f}%)."


def evidence_notes(results: Sequence[Result]) -> list[str]:
    shown = {evidence_for(result, axis) for result in results for axis in ("precision", "device")}
    notes = [f"({word}) beside a label: {meaning}." for word, meaning in WEAK_EVIDENCE.items() if word in shown]
    notes += dict.fromkeys(f"{r.device} is {r.ran.device_name}." for r in results if r.ran.device_name)
    return [*notes, GUESS_NOTE] if has_a_guess([result for result in results if not is_a_load(result)]) else notes


def tally(run: Run) -> str:
    counts = Counter(result.status for result in run.results)
    left = f", {len(run.pending)} not measured" if run.pending else ""
    return f"{counts['PASS']} PASS, {counts['FAIL']} FAIL, {counts['SKIP']} SKIP{left}"


class OfARun(Protocol):
    run_id: str
    tag: str | None
    commit: str | None
    has_local_changes: bool | None


def commit_of(run: OfARun) -> str:
    return f"{run.commit[:SHORT_COMMIT]}{' with local changes' if run.has_local_changes else ''}" if run.commit else ""


def build_of(run: OfARun) -> str:
    """Its tag and its commit, as far as it has them."""
    return " at ".join(filter(None, [run.tag, commit_of(run)]))


def run_name(run: OfARun) -> str:
    return f"{run.run_id} ({build})" if (build := build_of(run)) else run.run_id


def system_line(system: System) -> str:
    backends = registry().backends.values()
    runtimes = [
        f"{name} {version}"
        for name, version in system.libraries.items()
        if any(each.is_runtime(name) for each in backends)
    ]
    return "; ".join(filter(None, [system.title, system.driver, ", ".join(runtimes)]))


def system_rows(system: System) -> list[tuple[str, str]]:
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
