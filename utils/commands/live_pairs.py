"""Runs a live comparison: plans the baseline and the candidate, measures them in pairs, and stores each as a run."""

import argparse
import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from veribench.core.analysis.gate.stored_runs import GateSettings
from veribench.core.analysis.gate.verdicts import Comparison, system_differences
from veribench.core.analysis.sequential import DEFAULT_MAX_PAIRS, DEFAULT_MIN_PAIRS, SequentialTest
from veribench.core.common.errors import UsageError
from veribench.core.common.formatting import pluralize
from veribench.core.scheduler.cell_runner import CellRunner, log_dir
from veribench.core.scheduler.launcher import Launcher
from veribench.core.scheduler.pairs import Side, run_pairs
from veribench.utils.commands.recorder import RunStore
from veribench.utils.options import flags
from veribench.utils.options.request import Request
from veribench.utils.options.script_args import join_words, split_words
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.plan import Plan, make_plan
from veribench.utils.reports.labels import planned_name
from veribench.utils.reports.serving import describe_planned_traffic
from veribench.utils.reports.terminal import make_console, print_line, print_note, print_unused_gpus

# A side may give any setting of a request except these.
REFUSED_SETTINGS = ("profile", "executor", "slurm", "export", "budget", "find_capacity", "settle", "tune")
OTHER_ACCEPTED_FLAGS = ("output_dir", "config", "set")


@dataclass(frozen=True)
class _PlannedSide:
    plan: Plan
    args: argparse.Namespace


def _plan_side(name: str, text: str, output_dir: Path, backends: Mapping[str, Backend]) -> _PlannedSide:
    """Plan the side `name` from its benchmark.py flags. A bare URL stands for `--server URL`."""
    if re.fullmatch(r"https?://\S+", text.strip()):
        text = join_words(["--server", text.strip()])
    parser = flags.build_parser(f"compare.py --{name}")
    parser.set_defaults(output_dir=output_dir, tag=f"live-{name}")
    args = parser.parse_args(split_words(text, f"--{name}"))
    for flag, value in vars(args).items():
        if value and (flag in REFUSED_SETTINGS or flag not in (*Request.model_fields, *OTHER_ACCEPTED_FLAGS)):
            advice = " Give it to compare.py itself." if flag == "profile" else ""
            raise UsageError(f"--{flag.replace('_', '-')} does not apply inside --{name}.{advice}")
    try:
        request = flags.request_from_args(args)
        if request.executor != "local":
            raise UsageError("live pairs run on this machine, not on Slurm.")
        if request.tune:
            raise UsageError("live pairs compare given cells, so they take no `tune`. Give the search's tuned.yaml.")
        if request.find_capacity or request.budget or any(entry.budget for entry in request.models):
            raise UsageError("live pairs judge one side by the other, so they take no budget.")
        return _PlannedSide(make_plan(request, backends), args)
    except UsageError as error:
        raise UsageError(f"in --{name}: {error}") from error


def compare_live(
    sides: Mapping[str, str],
    gate: GateSettings,
    output_dir: Path,
    backends: Mapping[str, Backend],
    max_pairs: int | None = None,
    whole_rounds: bool = False,
    profile: bool = False,
) -> Comparison:
    """Measure the two sides in alternation, and return a verdict for each pair of cells.

    `sides` maps `baseline` and `candidate` to their benchmark.py flags. Their cells are matched by position.
    `whole_rounds` keeps only one side in memory at a time. `profile` compares the layers of the cells that changed.
    """
    old, new = [_plan_side(name, text, output_dir, backends) for name, text in sides.items()]
    if len(old.plan.cells) != len(new.plan.cells):
        raise UsageError(
            f"cells pair up by position, but --baseline has {len(old.plan.cells)} and --candidate has "
            f"{len(new.plan.cells)}. Give both the same --framework, --precision and --batch_size."
        )
    fewest = max(DEFAULT_MIN_PAIRS, old.args.rounds or 0, new.args.rounds or 0)
    if max_pairs and max_pairs < fewest:
        raise UsageError(f"--max-pairs must be at least {fewest}.")
    cell_pairs = list(zip(old.plan.cells, new.plan.cells, strict=True))
    measured = sum(not before.skip and not after.skip for before, after in cell_pairs)
    schedule = SequentialTest(fewest, max_pairs or max(fewest, DEFAULT_MAX_PAIRS), max(1, measured))
    total = f"{fewest}" if schedule.max_pairs == fewest else f"at most {schedule.max_pairs}"
    console, verdicts = make_console(stderr=True), []
    print_unused_gpus(console, new.plan.system)
    for line in describe_planned_traffic([*old.plan.cells, *new.plan.cells], rounds=schedule.max_pairs):
        print_line(console, line)
    with contextlib.ExitStack() as stack:
        created = RunStore.create_pair([(side.args.output_dir, side.plan) for side in (old, new)])
        stores = [stack.enter_context(store) for store in created]
        launcher = stack.enter_context(Launcher(log_dir(stores[0].output_dir, stores[0].run.run_id)))
        benches = [CellRunner(launcher, store.output_dir, store.run.run_id, store.run.system) for store in stores]
        for cells in cell_pairs:
            launcher.keep_only(cells)
            baseline, candidate = (Side(*parts) for parts in zip(cells, benches, stores, strict=True))

            name = planned_name(cells[1])

            def show_progress(number: int, name: str = name) -> None:
                print_line(console, f"     pair {number} of {total}: {name}")

            verdict = run_pairs(baseline, candidate, gate, schedule, whole_rounds, show_progress, profile)
            verdicts.append(verdict)
            print_note(console, verdict.verdict, f"after {pluralize(verdict.pairs or 0, 'pair')}: {name}")
            for store, cell in zip(stores, cells, strict=True):
                for line in next(result for result in store.run.results if result.id == cell.id).server_quotes:
                    print_line(console, f"     {line}")
    return Comparison(
        baseline=stores[0].run.run_id,
        candidate=stores[1].run.run_id,
        threshold_percent=gate.threshold,
        cells=verdicts,
        runs=(stores[0].run, stores[1].run),
        system_differences=system_differences(old.plan.system, new.plan.system),
        notes=[
            f"Both sides are stored: {stores[0].path} and {stores[1].path}.",
            *(f"GPU not used. {gpu}" for gpu in new.plan.system.unused_gpus),
        ],
    )
