"""A run as tables and notes, which the terminal and the Markdown report both show."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from veribench.core.cell_id import options
from veribench.core.schema import Result, Run, Spec, System
from veribench.utils.reports.text import number

LEVELS = {"known_answer": "known answer", "parity": "parity", "finite": "finite only", None: ""}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: set[str]


def table_of(title: str, rows: list[dict[str, str]], numeric: set[str]) -> Table:
    """Without the columns that are empty in every row."""
    header = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows], numeric)


def labels_of(result: Result) -> dict[str, str]:
    return {name: show(result) for name, show in _NAMES.items() if name != "Status"}


def model_label(cell_id: str, model: str, spec: Spec) -> str:
    """The model with its variant and options, so that random weights show beside every figure."""
    details = [spec.variant] * (spec.variant != "eager") + options(spec)
    suffix = cell_id.rpartition("#")[2]
    name = f"{model} #{suffix}" if suffix.isdecimal() else model
    return f"{name} ({', '.join(details)})" if details else name


def short_name(result: Result) -> str:
    batch = f"b{result.batch_size}" if result.batch_size else ""
    training = "training" if result.mode == "training" else ""
    parts = [result.framework, model_label(result.id, result.model, result.spec), training, result.precision]
    return " ".join(filter(None, [*parts, result.device, batch]))


def _really(asked: str, ran: str | None, result: Result) -> str:
    if ran is None and result.status == "PASS" and asked not in ("fp32", "cpu", "native", "auto"):
        return f"{asked} (unverified)"
    if ran is None or ran in (asked, asked.partition(":")[0]):
        return asked
    return ran if asked in ("auto", "native") or ran == f"amp_{asked}" else f"{ran} (asked {asked})"


def _metric(name: str, scale: float = 1) -> Callable[[Result], str]:
    def show(result: Result) -> str:
        if result.status != "PASS" or name not in result.metrics:
            return ""
        return number(result.metrics[name] * scale) + "*" * (name in result.unsupported)

    return show


_NAMES: dict[str, Callable[[Result], str]] = {
    "Status": lambda result: result.status,
    "Model": lambda result: model_label(result.id, result.model, result.spec),
    "Framework": lambda result: result.framework,
    "Precision": lambda result: _really(result.precision, result.ran.precision, result),
    "Device": lambda result: _really(result.device, result.ran.device, result),
}
_FIGURES = {
    "TTFT ms": _metric("ttft_ms"),
    "prefill tokens/s": _metric("prefill_tokens_per_sec"),
    "p50 ms": _metric("latency_p50_ms"),
    "p95 ms": _metric("latency_p95_ms"),
    "CV %": _metric("cv_percent"),
    "Host MB": _metric("peak_host_memory_gb", 1000),
    "Allocator MB": _metric("peak_allocator_memory_gb", 1000),
    "Device MB": _metric("peak_device_memory_gb", 1000),
    "Server MB": _metric("server_memory_gb", 1000),
    "Watts": _metric("mean_power_w"),
    "J/sample": _metric("joules_per_sample"),
    "J/token": _metric("joules_per_token"),
}


def result_tables(results: Iterable[Result]) -> list[Table]:
    """One table for each workload and headline, so that unlike figures never share a column."""
    groups: defaultdict[tuple[str, str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.use_case, result.mode, result.headline.name, result.headline.unit].append(result)
    tables = []
    for (use_case, mode, headline, unit), members in groups.items():
        figures = {"Batch": lambda result: str(result.batch_size or ""), unit: _metric(headline)} | _FIGURES
        figures |= {name: _metric(name) for result in members for name in result.spec.rates}
        if by_shape := _shapes_table(members, headline, unit):  # a sum of unlike shapes has no useful latency
            figures = {
                f"best {name}" if name == unit else name: show for name, show in figures.items() if "ms" not in name
            }
        if use_case == "text_generation":  # the whole request's latency says less than its two parts
            del figures["p50 ms"], figures["p95 ms"]
        checked = {"Checked by": lambda result: LEVELS[result.check_level] * (result.status == "PASS")}
        rows = [{name: show(result) for name, show in (_NAMES | figures | checked).items()} for result in members]
        tables.append(table_of(f"{use_case} ({mode})", rows, set(figures)))
        tables += [by_shape] if by_shape else []
    return tables


def _shapes_table(results: Sequence[Result], headline: str, unit: str) -> Table | None:
    names = ["Model", "Precision", "Device"]
    rows = [
        [*(_NAMES[name](result) for name in names), figure.series or "", number(result.metrics.get(metric))]
        for result in results
        for metric, figure in result.figures.items()
        if result.status == "PASS" and metric.startswith(f"{headline}[")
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
            if (result.id, warning.partition(":")[0]) not in explained:
                stories["warning", warning].append(result)
    return [(kind, _which(members), text) for (kind, text), members in stories.items()]


def _which(results: Sequence[Result]) -> str:
    if len(results) == 1:
        return short_name(results[0])
    models = list(dict.fromkeys(result.model for result in results))
    return f"{', '.join(models[:5])}{', ...' * (len(models) > 5)} ({len(results)} cells)"


def footnote(results: Iterable[Result]) -> str | None:
    if any(cell.endswith("*") for table in result_tables(results) for row in table.rows for cell in row[1:]):
        return "* From under 59 samples, too few to support a p95. Raise --min-time or --iterations."
    return None


def tally(run: Run) -> str:
    counts = Counter(result.status for result in run.results)
    left = f", {len(run.pending)} not measured" if run.pending else ""
    return f"{counts['PASS']} PASS, {counts['FAIL']} FAIL, {counts['SKIP']} SKIP{left}"


def system_line(system: System) -> str:
    runtimes = [f"{n} {v}" for n, v in system.libraries.items() if n == "torch" or n.startswith("onnxruntime")]
    return "; ".join(filter(None, [system.machine_name, system.driver, ", ".join(runtimes)]))


def system_rows(system: System) -> list[tuple[str, str]]:
    rows = {
        "Machine": system.machine_name,
        "Instruction sets": " ".join(system.cpu.instruction_sets),
        "Driver": ", ".join(filter(None, [system.driver, system.gpu_toolkit])),
        "OS": system.os,
        "Python": system.python,
        "Libraries": ", ".join(f"{name} {version}" for name, version in system.libraries.items()),
        "Environment": " ".join(f"{name}={value}" for name, value in system.environment.items()),
    }
    return [(name, value) for name, value in rows.items() if value]
