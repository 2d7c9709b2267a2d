"""Compare machines: how their hardware and software differ, and how fast the same cells run on each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from veribench.core.analysis.metrics.readings import read_metric, reported_value
from veribench.core.analysis.ranking.gaps import SpeedGap, gap_from_rounds, log_speeds
from veribench.core.common.formatting import pluralize
from veribench.core.schema import Result, Run, System
from veribench.core.schema.cell_id import option_labels
from veribench.utils.reports.charts import BARS_NOTE, headline_axis, median_mark
from veribench.utils.reports.document import ANSWER, Chart, Charts, Decision, Footnote, Mark, Section, Table
from veribench.utils.reports.labels import cell_label, describe_gap, format_gap_interval, run_name
from veribench.utils.reports.serving import describe_budget
from veribench.utils.reports.tables import make_table, noise_warning
from veribench.utils.reports.text import format_number, format_speed_up, format_speed_up_range


def _hardware(system: System) -> dict[str, object]:
    return {
        "CPU": system.cpu.name,
        "CPU generation": system.cpu.generation,
        "cores": system.cpu.cores,
        "logical cores": system.cpu.logical_cores,
        "instruction sets": " ".join(system.cpu.instruction_sets),
        "memory": system.memory_gb and f"{system.memory_gb:.0f} GB",
        "GPU": ", ".join(gpu.name for gpu in system.gpus),
    }


def _software(system: System) -> dict[str, object]:
    versions = {"driver": system.driver, "GPU toolkit": system.gpu_toolkit, "OS": system.os, "Python": system.python}
    return {**versions, **system.libraries, **system.environment}


def _differing(systems: Sequence[Mapping[str, object]]) -> dict[str, list[str]]:
    """Return the facts that are not the same on every system, with each system's value."""
    names = dict.fromkeys(name for facts in systems for name in facts)
    by_name = {name: [str(facts.get(name) or "none") for facts in systems] for name in names}
    return {name: values for name, values in by_name.items() if len(set(values)) > 1}


def hardware_mismatch(baseline: Run, candidate: Run) -> str:
    """Return why the gate refuses to compare two runs that come from different hardware or servers."""
    runs = (baseline, candidate)
    where = "; ".join(f"{run_name(run)} ran on {run.system.title}" for run in runs)
    if any(run.config.get("server") for run in runs):
        return f"the runs come from different servers: {where}."
    facts = _differing([_hardware(run.system) for run in runs]) or {"machine": [str(r.system.machine) for r in runs]}
    differences = ", ".join(f"{name} {before} -> {after}" for name, (before, after) in facts.items())
    return f"the runs come from different hardware ({differences}): {where}."


def differences_table(systems: Mapping[str, System]) -> Table:
    """Return a table of the hardware and software that differ between the named machines."""
    facts = _differing(
        [_hardware(system) | {"hardware id": system.machine} | _software(system) for system in systems.values()]
    )
    return Table("", ["What", *systems], [[name, *values] for name, values in facts.items()], set())


def machine_sections(results: Mapping[str, Sequence[Result]], against: str) -> list[Section]:
    """Return the answer, the charts and the table that compare machines with the one named `against`.

    `results` maps each machine's name to its measured cells of one model.
    """
    decisions = [_decision(name, results, against) for name in results if name != against]
    charts = list(_charts(results))
    return [
        Section(ANSWER, [*decisions]),
        Section("Speeds", [_ratios_table(results, against)]),
        Section("Charts", [Charts("", charts), Footnote(BARS_NOTE)] if charts else []),
    ]


def is_measured(result: Result) -> bool:
    """Return whether a cell has a figure to compare: it passed, or it found a capacity, which may be 0 users."""
    return "capacity_users" in result.metrics if result.spec.find_capacity else result.status == "PASS"


def _metrics(result: Result) -> list[str]:
    """Return the metrics that a cell is compared by. Two capacities have their speeds at different loads."""
    if result.spec.find_capacity:
        return ["capacity_users"]
    return list(result.figures_by_shape(result.headline.name)) or [result.headline.name]


def _why_not_comparable(result: Result, other: Result) -> str | None:
    """Return why two results of one cell cannot be compared, or None if they can."""
    if result.spec.find_capacity and result.spec.budget != other.spec.budget:
        return "different budget"
    return None if result.workload == other.workload else "different workload"


def _gap(result: Result, other: Result, metric: str) -> SpeedGap:
    return gap_from_rounds(log_speeds(read_metric(result, metric)), log_speeds(read_metric(other, metric)))


def _decision(name: str, results: Mapping[str, Sequence[Result]], against: str) -> Decision:
    """Return how one machine compares with the one named `against`, or why they cannot be compared."""
    others = {other.id: other for other in results[against]}
    same_cells = [(result, others[result.id]) for result in results[name] if result.id in others]
    pairs = [pair for pair in same_cells if not _why_not_comparable(*pair)]
    if not pairs:
        headline = f"{name} and {against} ran no cell of this model in common, so their speeds are not compared."
        sides = {machine: results[machine] for machine in (name, against)}
        return Decision(
            "warning", [headline], [*_differences_in_cells(sides), "Run one command on both to compare them."]
        )
    headlines = [
        f"{name} holds {_users(result)} and {against} {_users(other)}, within {describe_budget(result)}."
        for result, other in pairs
        if result.spec.find_capacity
    ]
    gaps = [
        _gap(result, other, metric)
        for result, other in pairs
        if not result.spec.find_capacity
        for metric in _metrics(result)
    ]
    if len(gaps) == 1:
        headlines.append(f"{name} is {describe_gap(gaps[0], against)}")
    elif gaps:
        ratios = format_speed_up_range([math.exp(gap.change) for gap in gaps])
        headlines.append(f"{name} is {ratios} as fast as {against}, over the {len(gaps)} figures that both measured.")
    too_close = sum(gap.outcome == "too_close" for gap in gaps)
    which = f"For {too_close} of them, the" if len(gaps) > 1 else "The"
    details = [f"{which} difference is too close to call. More --rounds may decide it."] if too_close else []
    if left_out := len({result.id for result in results[name]} | others.keys()) - len(pairs):
        details.append(f"That leaves out {pluralize(left_out, 'cell')} that they did not both run alike.")
    return Decision("warning" if too_close else "neutral", headlines, details)


def _users(result: Result) -> str:
    """Return a capacity in words. A search that never broke a limit gives only a lower bound."""
    users = pluralize(round(result.metrics["capacity_users"]), "user")
    return f"at least {users}" if result.capacity and not result.capacity.next_probe else users


def _differences_in_cells(sides: Mapping[str, Sequence[Result]]) -> list[str]:
    """Return a sentence for each axis or setting whose values are not the same in the cells of the machines."""
    settings = [[_settings(result) for result in results] for results in sides.values()]
    values = [
        {name: " or ".join(dict.fromkeys(sorted(each[name] or "none" for each in side))) for name in side[0]}
        for side in settings
    ]
    first, second = sides
    sentences = [
        f"They differ in {name}: {on_first} on {first}, and {on_second} on {second}."
        for name, (on_first, on_second) in _differing(values).items()
    ]
    return sentences or ["They differ in how those settings are combined, or in the inputs that were timed."]


def _settings(result: Result) -> dict[str, str]:
    return {
        **{name: getattr(result, name) for name in ("framework", "variant", "precision", "device")},
        "batch size": str(result.batch_size or ""),
        "options": ", ".join(option_labels(result.spec)),
        "budget": describe_budget(result) if result.spec.find_capacity else "",
    }


def _charts(results: Mapping[str, Sequence[Result]]) -> Iterator[Chart]:
    """Yield a chart for each unit of the cells that several machines ran alike, and then those of the other cells."""
    cells = sorted(((result, name) for name, own in results.items() for result in own), key=lambda each: each[0].id)
    marks: defaultdict[tuple[bool, str], list[Mark]] = defaultdict(list)
    for result, machine in cells:
        rivals = (other for other, name in cells if name != machine and other.id == result.id)
        is_alone = all(_why_not_comparable(result, other) for other in rivals)
        is_capacity = result.spec.find_capacity
        metric, axis = (
            ("capacity_users", "users within the budget")
            if is_capacity
            else (result.headline.name, headline_axis(result))
        )
        if mark := median_mark(result, metric, f"{_label(result)} on {machine}"):
            marks[is_alone, axis].append(replace(mark, group=machine, label=_users(result) if is_capacity else ""))
    for is_alone, axis in sorted(marks):
        title = "Cells that ran on one machine only" if is_alone else "The same cells on each machine"
        yield Chart("bars", title, axis, marks[is_alone, axis])


def _ratios_table(results: Mapping[str, Sequence[Result]], against: str) -> Table:
    """Return a table of each cell's speed or capacity on each machine, relative to the machine named `against`."""
    by_cell: defaultdict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for machine, machine_results in results.items():
        for result in machine_results:
            for metric in _metrics(result):
                by_cell[result.id, metric][machine] = result
    rows = [
        {"Cell": _row_name(result, metric), "Machine": machine}
        | (
            {"Capacity": _users(result), "Budget": describe_budget(result)}
            if result.spec.find_capacity
            else {result.headline.unit: format_number(reported_value(result, metric))}
        )
        | {"Ratio": "" if machine == against else _ratio(result, by_machine.get(against), metric)}
        for (_, metric), by_machine in sorted(by_cell.items(), key=lambda item: item[0][0])
        for machine, result in by_machine.items()
    ]
    columns = dict.fromkeys(name for row in rows for name in row)
    notes = [
        f"Ratio is the speed relative to {against}, with its 95% interval."
        if any(row["Ratio"] for row in rows)
        else None,
        noise_warning(result for machine_results in results.values() for result in machine_results),
    ]
    numeric = columns.keys() - {"Cell", "Machine", "Budget"}
    return make_table("", [dict.fromkeys(columns, "") | row for row in rows], numeric, notes)


def _label(result: Result) -> str:
    """Return a cell's label without its model, whether or not the run on this machine had a --reference."""
    return cell_label(result.model_copy(update={"spec": result.spec.model_copy(update={"reference": None})}))


def _row_name(result: Result, metric: str) -> str:
    shape = result.figures_by_shape(result.headline.name).get(metric)
    return f"{shape.series}, {_label(result)}" if shape else _label(result)


def _ratio(result: Result, against: Result | None, metric: str) -> str:
    """Return the speed of `result` relative to `against` with its interval, if they did the same work."""
    if not against:
        return ""
    if (reason := _why_not_comparable(result, against)) or result.spec.find_capacity:
        return reason or ""
    gap = _gap(result, against, metric)
    return f"{format_speed_up(math.exp(gap.change))} ({format_gap_interval(gap) or 'one round'})"
