"""Report a server under load as tables, charts and decisions, and announce the traffic that a run will send to it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from veribench.core.analysis.metrics.definitions import metric_definition
from veribench.core.analysis.metrics.load import DEFAULT_MAX_USERS, load_size
from veribench.core.analysis.metrics.readings import reported_headline, reported_value
from veribench.core.analysis.ranking.rankings import has_valid_timings, is_load_test
from veribench.core.common.formatting import pluralize
from veribench.core.schema import SERVING, Cell, Result, Spec
from veribench.core.schema.axes import LOAD_AXES, OPTIONAL_AXES
from veribench.core.schema.serving import Capacity
from veribench.utils.config import registry
from veribench.utils.reports import labels, tables
from veribench.utils.reports.document import Chart, Decision, Mark, Table
from veribench.utils.reports.text import format_number

COLUMNS = {
    "tokens/s": "output_tokens_per_sec",
    "requests/s": "requests_per_sec",
    "good/s": "goodput_per_sec",
    "TTFT p50": "ttft_p50_ms",
    "TTFT p95": "ttft_p95_ms",
    "TPOT p50": "tpot_p50_ms",
    "TPOT p95": "tpot_p95_ms",
    "Latency p95": "latency_p95_ms",
    "Errors %": "error_percent",
    "Drafts accepted %": "draft_acceptance_percent",
    "Watts": "mean_power_w",
}
# The loads of one curve agree in these fields of their specs. A load's status means nothing beside another budget's.
CURVE_FIELDS = {
    *("framework", "model", "precision", "device", "params", "data", "budget", "find_capacity", "most_users"),
    *OPTIONAL_AXES,
} - set(LOAD_AXES)
LEGEND = "Times are in ms. TTFT is the time to the first token, and TPOT the time for each later one."
PERCENTILES_NOTE = (
    "A p50 is the median request, and 95% of requests are within a p95. Percentiles cover the requests of all the "
    "rounds, and are the figures that a budget limits."
)
GOODPUT_NOTE = (
    "good/s is the goodput: the requests a second that had no error and each met every time limit of the budget."
)
TOO_FEW_REQUESTS_NOTE = "* From under 59 requests, too few to support a p95. Raise --rounds or --iterations."


@dataclass(frozen=True)
class LoadPoint:
    """The figures at one load, which come from a cell or from one probe of a capacity search."""

    load: str  # such as "4 users" or "10/s"
    status: str  # the cell's status, or "within" or "past" the budget for a probe
    metrics: dict[str, float]
    unsupported: list[str]  # the percentiles that rest on too few requests
    result: Result


def load_curves(results: Iterable[Result]) -> list[list[LoadPoint]]:
    """Return a load curve for each model and configuration. Its cells are in order of rising load."""
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        if is_load_test(result) and result.status != "SKIP":
            groups[result.spec.model_dump_json(include=CURVE_FIELDS)].append(result)
    ordered = (sorted(group, key=lambda r: (r.spec.rate or 0, r.spec.concurrency or 0)) for group in groups.values())
    return [[point for result in group for point in _points(result)] for group in ordered]


def _points(result: Result) -> Iterator[LoadPoint]:
    """Yield the cell's one point, or a point for each probe if it is a capacity search."""
    if not result.capacity:
        yield LoadPoint(_load_name(result.spec), result.status, _valid_figures(result), result.unsupported, result)
        return
    status: str
    for probe in result.capacity.probes:
        if probe.concurrency == max(1, result.capacity.users):  # the load that the search ended on
            status, figures = result.status, _valid_figures(result) or probe.metrics
        else:
            status, figures = "past" if probe.broke else "within", probe.metrics
        yield LoadPoint(pluralize(probe.concurrency, "user"), status, figures, probe.unsupported, result)


def _load_name(spec: Spec) -> str:
    if spec.rate:
        return f"{spec.rate:g}/s"
    return pluralize(spec.concurrency, "user") if spec.concurrency else "search"


def _valid_figures(result: Result) -> dict[str, float]:
    """Return a load's figures. Its percentiles are those that its budget was judged on, as a probe's are."""
    if not has_valid_timings(result):
        return {}
    return {
        name: value if metric_definition(name).is_per_request else reported_value(result, name) or 0
        for name, value in result.metrics.items()
    }


def served_model_name(result: Result) -> str:
    """Return the served model's name and options, without the load."""
    spec = result.spec.model_copy(update=dict.fromkeys([*LOAD_AXES, "find_capacity"]))
    name = labels.model_with_options(result.model, None, spec)
    return f"{name} {spec.precision}" if spec.precision_info.is_gguf else name


def describe_budget(result: Result) -> str:
    """Return a cell's budget as the user wrote it, or "" if it has none."""
    return " ".join(f"{name}={limit:g}" for name, limit in (result.spec.budget or {}).items())


def _within_budget(result: Result) -> str:
    return f", with the budget {describe_budget(result)}" if result.spec.budget else ""


def _format_figure(point: LoadPoint, metric: str) -> str:
    return format_number(point.metrics.get(metric)) + (
        "*" if metric in point.unsupported and metric in point.metrics else ""
    )


def load_table(curve: Sequence[LoadPoint]) -> Table:
    """Return the table of a load curve. Every metric that a budget limits gets a column."""
    budgeted = {
        name: name for point in curve for name in point.result.spec.budget or () if name not in COLUMNS.values()
    }
    columns = COLUMNS | budgeted
    rows = [
        {"Status": point.status, "Load": point.load}
        | {title: _format_figure(point, metric) for title, metric in columns.items()}
        | {"Checked by": tables.check_level_label(point.result) if point.status == "PASS" else ""}
        for point in curve
    ]
    first = curve[0].result
    kind = "capacity search" if first.spec.find_capacity else "serving"
    too_few = TOO_FEW_REQUESTS_NOTE if any(row[title].endswith("*") for row in rows for title in columns) else None
    return tables.make_table(
        f"{kind}: {first.framework} {served_model_name(first)}{_within_budget(first)}",
        rows,
        {"Load", *columns},
        [_describe_server(curve), too_few],
    )


def column_notes(load_tables: Sequence[Table]) -> list[str]:
    """Return the notes that say how to read the columns of the load tables."""
    columns = {name for table in load_tables for name in table.header}
    notes = {"TTFT p50": LEGEND, "Latency p95": PERCENTILES_NOTE, "good/s": GOODPUT_NOTE}
    return [note for column, note in notes.items() if column in columns]


def _describe_server(curve: Sequence[LoadPoint]) -> str | None:
    """Return the note under a load table, which says what the server is and what it was sent."""
    result = next((point.result for point in curve if "prompt_tokens" in point.result.metrics), None)
    if not result:
        return None
    ran, metrics, prompt = result.ran, result.metrics, next(iter(result.inputs or ()), None)
    shown = labels.label_columns(result)
    precision, device = (shown[name.title()] if getattr(ran, name) else "unknown" for name in ("precision", "device"))
    source = f" from {result.spec.data.name}" if result.spec.data else ""
    prompts = f"{prompt and prompt.name}s{source} of {metrics['prompt_tokens']:.0f} tokens"
    cached = f", {metrics['cached_prompt_percent']:.0f}% cached" if "cached_prompt_percent" in metrics else ""
    served = f"; it answered as {ran.model}" if ran.model else ""
    server = f"Server {ran.server or 'unknown'}{served}; precision {precision}; device {device}"
    server += "".join(f"; {name} {used}" for name, used in tables.server_setting_columns(result).items() if used)
    return f"{server}; {prompts}{cached}; replies of {metrics['generated_tokens']:.0f} tokens."


def load_charts(results: Iterable[Result]) -> list[Chart]:
    """Return the charts of latency against throughput. Each budget has charts of its own, with its limits as lines."""
    by_budget: defaultdict[str, list[LoadPoint]] = defaultdict(list)
    for point in (point for curve in load_curves(results) for point in curve):
        if "output_tokens_per_sec" in point.metrics:
            by_budget[describe_budget(point.result)].append(point)
    titles = {"latency": "Latency", "ttft": "Time to first token", "tpot": "Time per output token"}
    charts = (_load_chart(points, *title) for points in by_budget.values() for title in titles.items())
    return [chart for chart in charts if chart.marks]


def _load_chart(points: Sequence[LoadPoint], prefix: str, title: str) -> Chart:
    first = points[0].result
    budget = first.spec.budget or {}
    percent = next((percentile for percentile in (95, 99, 50) if f"{prefix}_p{percentile}_ms" in budget), 95)
    metric = f"{prefix}_p{percent}_ms"
    marks = [
        Mark(_curve_name(p.result), p.metrics["output_tokens_per_sec"], p.metrics[metric], label=p.load.split()[0])
        for p in points
        if metric in p.metrics
    ]
    axis, note = f"p{percent} ms (lower is better)", f"Each point is labelled with its load{_within_budget(first)}."
    title = f"{title} against throughput"
    return Chart("lines", title, axis, marks, "output tokens/s", limit=budget.get(metric), note=note)


def _curve_name(result: Result) -> str:
    kind = "capacity search" if result.spec.find_capacity else "by rate" if result.spec.rate else "by number of users"
    return f"{result.framework} {served_model_name(result)}, {kind}"


def serving_decisions(results: Sequence[Result]) -> Iterator[Decision]:
    """Yield the outcome of each capacity search, and for each other curve the passing load with most throughput."""
    yield from (_capacity_decision(result, result.capacity) for result in results if result.capacity)
    for curve in load_curves(result for result in results if result.status == "PASS" and not result.capacity):
        best = max(curve, key=lambda point: point.metrics.get("output_tokens_per_sec", 0))
        rate = format_number(best.metrics.get("output_tokens_per_sec"))
        among_loads = ", the highest among the loads that passed" if len(curve) > 1 else ""
        headline = f"{served_model_name(best.result)} gives {rate} tokens/s at {best.load}{among_loads}."
        yield Decision("good", [headline], _median_times(best.result))


def _capacity_decision(result: Result, capacity: Capacity) -> Decision:
    """Return how many users the server holds, and what broke beyond that."""
    name = served_model_name(result)
    if "capacity_users" not in result.metrics:
        return Decision("warning", [f"The capacity of {name} is undecided: {result.reason}."])
    rate = f", at {format_number(reported_headline(result))} tokens/s" if capacity.users else ""
    holds = f"{name} holds {pluralize(capacity.users, 'user')} within {describe_budget(result)}{rate}"
    if probe := capacity.next_probe:
        headline = f"{holds}. With {probe.concurrency}, {probe.broke}."
    else:
        headline = f"{holds}, which is the most that was tried. Raise --concurrency to try more."
    return Decision("good", [headline], _median_times(result)) if capacity.users else Decision("bad", [headline])


def _median_times(result: Result) -> list[str]:
    first_token, later_token = (format_number(result.metrics.get(name)) for name in ("ttft_p50_ms", "tpot_p50_ms"))
    later = f", and each later token {later_token} ms (TPOT)" if later_token else ""
    return [f"At that load the median first token takes {first_token} ms (TTFT){later}."] if first_token else []


def describe_planned_traffic(cells: Sequence[Cell], rounds: int | None = None) -> Iterator[str]:
    """Yield sentences about the requests and tokens that the cells will send, since an endpoint may charge.

    `rounds` overrides each cell's number of rounds.
    """
    specs = [cell.spec for cell in cells if cell.spec.is_load_test and not cell.skip]
    fixed_loads = [(spec, rounds or spec.rounds) for spec in specs if not spec.find_capacity]
    if fixed_loads:
        and_more = (
            ", and more for as long as --min-time lasts" if any(load_size(s).seconds for s, _ in fixed_loads) else ""
        )
        yield f"It will send {_describe_traffic(fixed_loads)}{and_more}."
    for spec in (spec for spec in specs if spec.find_capacity):
        max_users = spec.most_users or DEFAULT_MAX_USERS
        smallest, largest = (
            _describe_traffic([(spec.model_copy(update={"concurrency": n}), 1)]) for n in (1, max_users)
        )
        yield (
            f"The search runs rounds until a limit is exceeded. A round with 1 user sends {smallest}. "
            f"A round with {max_users} sends {largest}."
        )


def _describe_traffic(rounds: Sequence[tuple[Spec, int]]) -> str:
    """Describe the most requests and tokens that are sent, given each spec and its number of rounds."""
    defaults = registry().workloads[SERVING].params
    sent = [(load_size(spec).max_requests * count, defaults | spec.params) for spec, count in rounds]
    prompt_tokens, output_tokens = (
        sum(n * params[name] for n, params in sent) for name in ("prompt_tokens", "max_tokens")
    )
    prompts = (
        "a prompt from your data in each"
        if any(spec.data for spec, _ in rounds)
        else f"{prompt_tokens:,} prompt tokens"
    )
    return f"up to {sum(n for n, _ in sent):,} requests, with {prompts} and {output_tokens:,} output tokens"
