"""What a Slurm job does on its node: measures one model's cells, and leaves the results in a spool file."""

import json
import platform
import time
from collections.abc import Sequence
from pathlib import Path

from veribench.core.analysis.gate.verdicts import SystemDifference, hardware_differences, system_differences
from veribench.core.common.errors import MachineError
from veribench.core.common.files import append_line
from veribench.core.common.notices import Fault
from veribench.core.scheduler.cell_runner import CellRunner, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.orchestrator import Orchestrator, Progress
from veribench.core.schema import Cell, Report, Result, System
from veribench.utils.machine.system import fingerprint
from veribench.utils.planning.workers import gpu_locator


class _Spool:
    """Takes the place of the run store on a node, and appends results to a file that the submitter reads."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add_round(self, cell: Cell, report: Report) -> None:
        """Discard the round. A retry may land on another node, and all the rounds of a cell must run on one."""

    def add_result(self, result: Result) -> None:
        """Append the result, with this node's name."""
        if result.fault == Fault.TERMINATED:
            # If the job is being cancelled, this process is about to get the signal too, and must record no failure.
            time.sleep(2)
        append_line(self._path, f'{{"node": {json.dumps(platform.node())}, "result": {result.to_json()}}}')


def _hardware_mismatch(planned: System, actual: System) -> list[SystemDifference]:
    """Return how the node differs from the planned hardware. Unlike in the gate, a missing GPU counts."""
    differences = hardware_differences(planned, actual)
    return differences or [
        difference for difference in system_differences(planned, actual) if difference.name in ("GPU", "machine")
    ]


def measure(
    cells: Sequence[Cell], earlier: Sequence[Result], planned: System, output_dir: Path, run_id: str, spool: Path
) -> None:
    """Measure the cells and append their results to `spool`. On the wrong kind of node, every cell is skipped.

    `earlier` holds the run's out-of-memory results, so that larger batches are not tried.
    """
    actual = fingerprint(cells[0].spec.python)
    differences = ", ".join(map(str, _hardware_mismatch(planned, actual)))
    for cell in cells:
        cell.gpu_locator = gpu_locator(cell.spec, actual)
        if differences:
            cell.skip = f"the job's node is not of the planned kind ({differences}); give --slurm constraint=..."
    with Launcher(log_dir(output_dir, run_id)) as launcher:
        try:
            runner = CellRunner(launcher, output_dir, run_id, actual)
            Orchestrator(runner, _Spool(spool), Progress()).run(cells, {}, earlier)
        except MachineError as error:
            append_line(spool, json.dumps({"machine_error": f"on {platform.node()}, {error}"}))
