"""Compare machines: how their hardware and software differ, and how fast the same cells run on each."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from veribench.core.analysis.metrics.readings import read_metric, reported_value
from veribench.core.analysis.ranking.gaps import gap_from_rounds, log_speeds
from veribench.core.schema import Result, Run, System
from veribench.utils.reports.charts import cell_label
from veribench.utils.reports.tables import MEDIANS_NOTE, Table, make_table, noise_warning, run_name
from veribench.utils.reports.text import format_number, format_speed_up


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


def _differing(systems: Sequence[dict[str, object]]) -> dict[str, list[str]]:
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
    return Table("How they differ", ["", *systems], [[name, *values] for name, values in facts.items()], set())


def ratios_table(results: Mapping[str, Sequence[Result]], against: str) -> Table:
    """Return a table of each cell's speed on each machine, relative to the machine named `against`.

    `results` maps each machine's name to its passing cells of one model.
    """
    by_cell: defaultdict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for machine, machine_results in results.items():
        for result in machine_results:
            for metric in result.figures_by_shape(result.headline.name) or [result.headline.name]:
                by_cell[result.id, metric][machine] = result
    rows = [
        {
            "Cell": _row_name(result, metric),
            "Machine": machine,
            result.headline.unit: format_number(reported_value(result, metric)),
        }
        | {"Ratio": "" if machine == against else _ratio(result, by_machine.get(against), metric)}
        for (_, metric), by_machine in sorted(by_cell.items(), key=lambda item: item[0][0])
        for machine, result in by_machine.items()
    ]
    columns = dict.fromkeys(name for row in rows for name in row)
    legend = f"Ratio is the speed relative to {against}, with its 95% interval." if len(results) > 1 else None
    notes = [
        legend,
        MEDIANS_NOTE,
        noise_warning(result for machine_results in results.values() for result in machine_results),
    ]
    return make_table(
        "", [dict.fromkeys(columns, "") | row for row in rows], columns.keys() - {"Cell", "Machine"}, notes
    )


def _row_name(result: Result, metric: str) -> str:
    shape = result.figures_by_shape(result.headline.name).get(metric)
    return f"{shape.series}, {cell_label(result)}" if shape else cell_label(result)


def _ratio(result: Result, against: Result | None, metric: str) -> str:
    """Return the speed of `result` relative to `against` with its interval, if they did the same work."""
    if not against:
        return ""
    if result.workload != against.workload:
        return "different workload"
    gap = gap_from_rounds(log_speeds(read_metric(result, metric)), log_speeds(read_metric(against, metric)))
    interval = " to ".join(format_speed_up(math.exp(bound)) for bound in gap.interval or ())
    return f"{format_speed_up(math.exp(gap.change))} ({interval or 'one round'})"
