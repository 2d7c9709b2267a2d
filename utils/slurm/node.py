"""What a job does: measures one model's cells, and leaves the results in a spool file for the submitter."""

import json
import platform
import time
from collections.abc import Sequence
from pathlib import Path

from veribench.core.analysis.gate.verdicts import Difference, hardware_differences, system_differences
from veribench.core.common.errors import MachineTrouble
from veribench.core.common.files import append_line
from veribench.core.common.notices import Fault
from veribench.core.scheduler.cell_runner import Bench, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.orchestrator import Orchestrator, Progress
from veribench.core.schema import Cell, Report, Result, System
from veribench.utils.machine.system import fingerprint
from veribench.utils.planning.workers import gpu_locator


class _Spool:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add_round(self, cell: Cell, report: Report) -> None:
        """Not kept: a retry may land on another node, and one cell's rounds must share theirs."""

    def add_result(self, result: Result) -> None:
        if result.fault == Fault.TERMINATED:
            time.sleep(2)  # if the job is being cancelled, our own signal is about to come, and this is no result
        append_line(self._path, f'{{"node": {json.dumps(platform.node())}, "result": {result.to_json()}}}')


def _other_hardware(planned: System, here: System) -> list[Difference]:
    """Unlike the gate, this does not excuse a node for lacking its GPU."""
    found = hardware_differences(planned, here)
    return found or [each for each in system_differences(planned, here) if each.name in ("GPU", "machine")]


def measure(
    cells: Sequence[Cell], earlier: Sequence[Result], planned: System, output_dir: Path, run_id: str, spool: Path
) -> None:
    here = fingerprint(cells[0].spec.python)
    differences = ", ".join(map(str, _other_hardware(planned, here)))
    for cell in cells:
        cell.gpu_locator = gpu_locator(cell.spec, here)
        if differences:
            cell.skip = f"the job's node is not of the planned kind ({differences}); give --slurm constraint=..."
    with Launcher(log_dir(output_dir, run_id)) as launcher:
        try:
            Orchestrator(Bench(launcher, output_dir, run_id), _Spool(spool), Progress()).run(cells, {}, earlier)
        except MachineTrouble as trouble:
            append_line(spool, json.dumps({"trouble": f"on {platform.node()}, {trouble}"}))
