"""Measures a matrix of models, precisions and batch sizes. See `python benchmark.py --help`.

Most imports are inside the functions that need them, which keeps --help and --dry-run quick.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from veribench.core.common.errors import NothingToExport, UsageError
from veribench.core.schema import FORMAT
from veribench.utils.commands.exit_handling import exit_quickly, run_command
from veribench.utils.options import flags
from veribench.utils.planning.backend import installed_backends
from veribench.utils.planning.durations import update_estimates_from_history
from veribench.utils.planning.plan import Plan
from veribench.utils.reports import listings, plots, terminal
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

from rich.console import Console

if TYPE_CHECKING:
    from veribench.utils.commands.recorder import RunStore

# The flags that do something other than start a new run, each with the settings that it accepts.
COMMANDS = {
    "list_benchmarks": (),
    "doctor": ("python", "llama_server", "comfyui", "server"),
    "dashboard": (),
    "report": ("max_latency_ms", "export"),
    "resume": ("settle", "export", "tune"),
    "list_runs": (),
    "delete_run": ("yes",),
    "cache": (),
    "clean_cache": ("yes", "model"),
}
HOUSEKEEPING = ("list_runs", "delete_run", "cache", "clean_cache")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    return run_command(lambda: _dispatch(flags.build_parser().parse_args(argv)))


def _dispatch(args: argparse.Namespace) -> int:
    if _chosen_command(args) in HOUSEKEEPING:
        return _housekeeping(args)
    if args.list_benchmarks:
        listings.print_catalogue(terminal.make_console())
        return 0
    if args.doctor:
        from veribench.utils.commands.doctor import run_doctor

        run_doctor(installed_backends(), flags.given_settings(args), args.json)
        return 0
    if args.dashboard:
        from veribench.utils.dashboard.launch import launch

        return launch([args.output_dir])
    if args.plots:
        plots.check_installed()
    if args.report:
        return _report(args)
    plans, resumed = _make_plans(args)
    if args.dry_run:
        for plan in plans:
            update_estimates_from_history(
                plan.cells, plan.system.machine, resumed.parent if resumed else args.output_dir
            )
            _print_plan(plan, args.json, bool(args.config or args.set))
        return 0
    if args.prepare_only:
        from veribench.utils.commands.execute import prepare_only

        return max(prepare_only(plan, terminal.make_console()) for plan in plans)
    return _run(args, plans, resumed)


def _chosen_command(args: argparse.Namespace) -> str | None:
    """Return which of COMMANDS was given, or None for a new run. Raise UsageError for a flag that it would ignore."""
    commands = [name for name in COMMANDS if getattr(args, name)]
    if not commands:
        if args.yes:
            raise UsageError("--yes applies only to --delete-run and --clean-cache.")
        return None
    command, *other_commands = commands
    restricted = ["config", "set", "prepare_only", "yes"]
    if command in HOUSEKEEPING:
        restricted += ["dry_run", "plots"]
    elif command in ("doctor", "dashboard"):  # They start programs that write caches, which a dry run must not.
        restricted.append("dry_run")
    given = [*flags.given_settings(args), *(name for name in restricted if getattr(args, name))]
    ignored = other_commands + [name for name in given if name not in COMMANDS[command]]
    if ignored:
        raise UsageError(f"--{ignored[0]} does not apply beside --{command}.".replace("_", "-"))
    return command


def _housekeeping(args: argparse.Namespace) -> int:
    from veribench.utils.commands import manage_cache, manage_runs

    if args.list_runs:
        manage_runs.list_runs(args.output_dir, args.json)
    elif args.cache:
        manage_cache.show_cache(args.json)
    elif args.json:
        raise UsageError("--json does not apply to deleting.")
    elif args.delete_run:
        manage_runs.delete_runs(args.delete_run, args.output_dir, args.yes)
    else:
        manage_cache.clean_cache(args.model or [], args.yes)
    return 0


def _make_plans(args: argparse.Namespace) -> tuple[list[Plan], Path | None]:
    """Return one plan for each kind of hardware, and the run file if a run is being resumed."""
    if args.resume:
        from veribench.utils.commands.resume import plan_resume

        plan, path = plan_resume(find_run(args.resume, args.output_dir), flags.given_settings(args), args.dry_run)
        return [plan], path
    request = flags.request_from_args(args)
    if request.export and (request.executor != "local" or args.prepare_only):
        raise UsageError(
            "--export needs a run on this machine. Afterwards, use --report RUN --export DIR where it ran."
        )
    if request.tune and args.prepare_only:
        raise UsageError("--tune decides what to convert as it measures, so --prepare-only does not apply beside it.")
    if request.executor == "local":
        from veribench.utils.commands.export_folder import plan_local_run

        return [plan_local_run(request, installed_backends(), args.output_dir, args.dry_run)], None
    from veribench.utils.slurm.planning import plan_on_nodes

    return plan_on_nodes(request, installed_backends(), args.output_dir, args.prepare_only, args.dry_run), None


def _run(args: argparse.Namespace, plans: list[Plan], resumed: Path | None) -> int:
    from veribench.utils.commands.execute import execute
    from veribench.utils.commands.run import run_and_export

    progress, results = terminal.make_console(stderr=True), terminal.make_console(stderr=args.json)
    executor = execute
    if plans[0].config.get("executor") == "slurm":
        from veribench.utils.slurm.submitter import execute_on_slurm

        executor = execute_on_slurm
    outcome = run_and_export(
        plans,
        args.output_dir,
        installed_backends(),
        progress=progress,
        results=results,
        on_start=partial(_print_plan_summary, progress),
        on_saved=partial(_print_run, args, progress, results),
        resumed=resumed,
        executor=executor,
    )
    if outcome.export_refusal:
        _print_refusal(results, outcome.export_refusal)
    return outcome.exit_code


def _print_plan_summary(console: Console, plan: Plan) -> None:
    only_settles_or_exports = not plan.cells and (plan.config.get("settle") or plan.config.get("export"))
    if not only_settles_or_exports:
        listings.print_plan_summary(console, plan)


def _print_run(
    args: argparse.Namespace, progress: Console, results: Console, store: "RunStore", was_interrupted: bool
) -> None:
    """Print a saved run's tables, and how to resume it if it is not finished."""
    folder = plots.write_plots(store.run, store.path, args.plots) if args.plots else None
    terminal.print_run(results, store.run, store.path, folder)
    if store.run.pending and (was_interrupted or not store.run.tuning):
        terminal.print_line(progress, f"Interrupted. To measure the rest: --resume {store.path}")
    elif was_interrupted and store.run.config.get("settle"):
        unexported = " Nothing was exported." if store.run.export_pending else ""
        advice = f"To go on: --resume {store.path}"
        terminal.print_line(progress, f"Interrupted. The live pairs so far are kept.{unexported} {advice}")
    if args.json:
        print(store.run.to_json())


def _print_refusal(console: Console, refusal: NothingToExport) -> None:
    for sentence in refusal.sentences:
        terminal.print_line(console, sentence)


def _report(args: argparse.Namespace) -> int:
    """Write and print a stored run's reports again, and export its winners if --export is given."""
    from veribench.core.analysis.ranking.findings import findings
    from veribench.utils.reports.files import write_reports

    path = find_run(args.report, args.output_dir)
    run = read_run(path)
    run.findings = findings(run.results)
    run.config |= flags.given_settings(args)
    console = terminal.make_console(stderr=args.json)
    folder = None
    if not args.dry_run:
        try:
            write_reports(run, path)
            if args.plots or plots.is_installed():
                folder = plots.write_plots(run, path, args.plots or "png")
        except OSError as error:
            raise UsageError(f"cannot write beside {path}: {error.strerror}.") from error
    terminal.print_run(console, run, path, folder)
    if args.json:
        print(run.to_json())
    if not args.export:
        return 0
    from veribench.utils.commands.export import export_winners, print_export_plan

    try:
        if args.dry_run:
            print_export_plan(run, args.export, path.parent, console)
        else:
            export_winners(run, args.export, path.parent, installed_backends(), console)
    except NothingToExport as refusal:
        _print_refusal(console, refusal)
        return 1
    return 0


def _print_plan(plan: Plan, as_json: bool, with_config: bool) -> None:
    if not as_json:
        listings.print_plan(terminal.make_console(), plan, with_config)
        return
    cells = [
        {
            "id": cell.id,
            **cell.spec.axes(),
            "status": "SKIP" if cell.skip else "RUN",
            "reason": cell.skip or "",
            "warnings": cell.warnings,
            "data_notes": cell.data_notes,
            "spec": cell.spec.to_dict(),
        }
        for cell in plan.cells
    ]
    downloads = [download.to_dict() for download in plan.downloads]
    outlook: dict[str, object] = {
        "config": plan.config,
        "downloads": downloads,
        "estimate_s": plan.estimate_s and round(plan.estimate_s),
    }
    if plan.tuning:
        outlook["notes"] = plan.tuning.notes
    print(json.dumps({"format": FORMAT, "system": plan.system.to_dict(), "cells": cells} | outlook))


if __name__ == "__main__":
    exit_quickly(main())
