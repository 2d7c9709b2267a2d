"""A server under load, as a table and sentences, and what will be sent to it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from veribench.core.analysis.metrics.load import MOST_USERS, load_size
from veribench.core.analysis.metrics.readings import figure_of, headline_of
from veribench.core.analysis.ranking.rankings import is_a_load, keeps_its_figures
from veribench.core.common.formatting import counted
from veribench.core.schema import SERVING, Cell, Result, Spec
from veribench.core.schema.axes import LOAD_AXES
from veribench.utils.config import registry
from veribench.utils.reports import tables
from veribench.utils.reports.text import number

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
    "Watts": "mean_power_w",
}
LEGEND = "Times are in ms. TTFT is the time to the first token, and TPOT the time for each later one."
TOO_FEW = "* From under 59 requests, too few to support a p95. Raise --rounds or --iterations."


@dataclass(frozen=True)
class Point:
    """One load, from a cell of its own or from a search."""

    load: str
    status: str
    metrics: dict[str, float]
    unsupported: list[str]
    result: Result


def curves(results: Iterable[Result]) -> list[list[Point]]:
    """The loads of each model and way of running it, in ascending order."""
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in (each for each in results if is_a_load(each) and each.status != "SKIP"):
        groups[result.spec.model_dump_json(include={"framework", "model", "device", "threads", "params"})].append(
            result
        )
    ordered = (sorted(each, key=lambda r: (r.spec.rate or 0, r.spec.concurrency or 0)) for each in groups.values())
    return [[point for result in members for point in _points(result)] for members in ordered]


def _points(result: Result) -> Iterator[Point]:
    spec = result.spec
    if not result.capacity:
        load = f"{spec.rate:g}/s" if spec.rate else counted(spec.concurrency, "user") if spec.concurrency else "search"
        yield Point(load, result.status, _figures(result), result.unsupported, result)
        return
    for probe in result.capacity.probes:
        is_the_answer = probe.concurrency == max(1, result.capacity.users)
        status = result.status if is_the_answer else "past" if probe.broke else "within"
        figures = (is_the_answer and _figures(result)) or probe.metrics
        yield Point(counted(probe.concurrency, "user"), status, figures, probe.unsupported, result)


def _figures(result: Result) -> dict[str, float]:
    return {name: figure_of(result, name) or 0 for name in result.metrics} if keeps_its_figures(result) else {}


def name_of(result: Result) -> str:
    spec = result.spec.model_copy(update=dict.fromkeys([*LOAD_AXES, "find_capacity"]))
    return tables.label_of_model(result.model, None, spec)


def _figure(point: Point, metric: str) -> str:
    return number(point.metrics.get(metric)) + ("*" if metric in point.unsupported and metric in point.metrics else "")


def table(curve: Sequence[Point]) -> tables.Table:
    budgeted = {
        name: name for point in curve for name in point.result.spec.budget or () if name not in COLUMNS.values()
    }
    columns = COLUMNS | budgeted
    rows = [
        {"Status": point.status, "Load": point.load}
        | {title: _figure(point, metric) for title, metric in columns.items()}
        | {"Checked by": tables.checked_by(point.result) if point.status == "PASS" else ""}
        for point in curve
    ]
    first = curve[0].result
    too_few = TOO_FEW if any(row[title].endswith("*") for row in rows for title in columns) else None
    return tables.table_of(
        f"serving: {first.framework} {name_of(first)}", rows, {"Load", *columns}, [*asides(curve), too_few]
    )


def asides(curve: Sequence[Point]) -> list[str]:
    """What the server is and what it was sent, and how to read the table."""
    if not (result := next((point.result for point in curve if "prompt_tokens" in point.result.metrics), None)):
        return []
    ran, metrics, prompt = result.ran, result.metrics, next(iter(result.inputs or ()), None)
    labels = tables.labels_of(result)
    precision, device = (labels[name.title()] if getattr(ran, name) else "unknown" for name in ("precision", "device"))
    source = f" from {result.spec.data.name}" if result.spec.data else ""
    sizes = f"{prompt and prompt.name}s{source} of {metrics['prompt_tokens']:.0f} tokens"
    reuse = f", {metrics['cached_prompt_percent']:.0f}% cached" if "cached_prompt_percent" in metrics else ""
    served = f"; it answered as {ran.model}" if ran.model else ""
    told = f"Server {ran.server or 'unknown'}{served}; precision {precision}; device {device}"
    return [f"{told}; {sizes}{reuse}; replies of {metrics['generated_tokens']:.0f}.", LEGEND]


def best_loads(results: Iterable[Result]) -> Iterator[str]:
    for curve in curves(result for result in results if result.status == "PASS" and not result.capacity):
        best = max(curve, key=lambda point: point.metrics.get("output_tokens_per_sec", 0))
        rate, first_token = (number(best.metrics.get(name)) for name in ("output_tokens_per_sec", "ttft_p50_ms"))
        most = ", the most of the loads that passed" if len(curve) > 1 else ""
        waits = f" The median first token takes {first_token} ms there." if first_token else ""
        yield f"{name_of(best.result)} gives {rate} tokens/s at {best.load}{most}.{waits}"


def answers(results: Iterable[Result]) -> Iterator[str]:
    for result in results:
        if not (capacity := result.capacity):
            continue
        budget = " ".join(f"{name}={limit:g}" for name, limit in (result.spec.budget or {}).items())
        rate = f", at {number(headline_of(result))} tokens/s" if capacity.users else ""
        holds = f"{name_of(result)} holds {counted(capacity.users, 'user')} within {budget}{rate}"
        if "capacity_users" not in result.metrics:
            yield f"The capacity of {name_of(result)} is undecided: {result.reason}."
        elif probe := capacity.next_probe:
            yield f"{holds}. With {probe.concurrency}, {probe.broke}."
        else:
            yield f"{holds}, which is the most that was tried. --concurrency raises that."


def traffic_outlook(cells: Sequence[Cell], rounds: int | None = None) -> Iterator[str]:
    """An endpoint may charge for it."""
    specs = [cell.spec for cell in cells if cell.spec.is_a_load and not cell.skip]
    if fixed := [(spec, rounds or spec.rounds) for spec in specs if not spec.find_capacity]:
        goes_on = ", and more for as long as --min-time lasts" if any(load_size(s).seconds for s, _ in fixed) else ""
        yield f"It will send {_amount(fixed)}{goes_on}."
    for spec in (spec for spec in specs if spec.find_capacity):
        most = spec.most_users or MOST_USERS
        least, largest = (_amount([(spec.model_copy(update={"concurrency": n}), 1)]) for n in (1, most))
        yield f"The search takes rounds until a limit breaks. One of 1 user sends {least}; one of {most}, {largest}."


def _amount(rounds: Sequence[tuple[Spec, int]]) -> str:
    defaults = registry().workloads[SERVING].params
    sent = [(load_size(spec).most * count, defaults | spec.params) for spec, count in rounds]
    prompt, reply = (sum(n * params[name] for n, params in sent) for name in ("prompt_tokens", "max_tokens"))
    prompts = "a prompt from your data in each" if any(spec.data for spec, _ in rounds) else f"{prompt:,} prompt tokens"
    return f"up to {sum(n for n, _ in sent):,} requests, with {prompts} and {reply:,} output tokens"
