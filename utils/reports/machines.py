"""Machines side by side: how they differ, and the same cells on each."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from veribench.core.analysis.metrics.readings import figure_of, read
from veribench.core.analysis.ranking.gaps import between_rounds, signed_logs
from veribench.core.schema import Result, Run, System
from veribench.utils.reports.charts import cell_label
from veribench.utils.reports.tables import STATISTIC, Table, noise_warning, run_name, table_of
from veribench.utils.reports.text import number, speed_up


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


def _differing(facts: Sequence[dict[str, object]]) -> dict[str, list[str]]:
    values = {name: [str(each.get(name) or "none") for each in facts] for one in facts for name in one}
    return {name: found for name, found in values.items() if len(set(found)) > 1}


def mismatch(baseline: Run, candidate: Run) -> str:
    """Why the gate will not compare two runs."""
    runs = (baseline, candidate)
    where = "; ".join(f"{run_name(run)} ran on {run.system.title}" for run in runs)
    if any(run.config.get("server") for run in runs):
        return f"the runs come from different servers: {where}."
    facts = _differing([_hardware(run.system) for run in runs]) or {"machine": [str(r.system.machine) for r in runs]}
    differences = ", ".join(f"{name} {before} -> {after}" for name, (before, after) in facts.items())
    return f"the runs come from different hardware ({differences}): {where}."


def differences_table(systems: Mapping[str, System]) -> Table:
    facts = _differing([_hardware(each) | {"hardware id": each.machine} | _software(each) for each in systems.values()])
    return Table("How they differ", ["", *systems], [[name, *values] for name, values in facts.items()], set())


def ratios_table(results: Mapping[str, Sequence[Result]], against: str) -> Table:
    """`results` has each machine's passing cells of one model."""
    lines: defaultdict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for machine, found in results.items():
        for result in found:
            for metric in result.shapes_of(result.headline.name) or [result.headline.name]:
                lines[result.id, metric][machine] = result
    rows = [
        {"Cell": _name(result, metric), "Machine": machine, result.headline.unit: number(figure_of(result, metric))}
        | {"Ratio": "" if machine == against else _ratio(result, on.get(against), metric)}
        for (_, metric), on in sorted(lines.items(), key=lambda line: line[0][0])
        for machine, result in on.items()
    ]
    columns = dict.fromkeys(name for row in rows for name in row)
    legend = f"The ratio is of the speed to that on {against}, with its 95% interval." if len(results) > 1 else None
    notes = [legend, STATISTIC, noise_warning(result for found in results.values() for result in found)]
    return table_of("", [dict.fromkeys(columns, "") | row for row in rows], columns.keys() - {"Cell", "Machine"}, notes)


def _name(result: Result, metric: str) -> str:
    shape = result.shapes_of(result.headline.name).get(metric)
    return f"{shape.series}, {cell_label(result)}" if shape else cell_label(result)


def _ratio(result: Result, against: Result | None, metric: str) -> str:
    if not against:
        return ""
    if result.workload != against.workload:
        return "other work"
    gap = between_rounds(signed_logs(read(result, metric)), signed_logs(read(against, metric)))
    ends = " to ".join(speed_up(math.exp(end)) for end in gap.interval or ())
    return f"{speed_up(math.exp(gap.change))} ({ends or 'one round'})"
