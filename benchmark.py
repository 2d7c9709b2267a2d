"""Measure a matrix of models, precisions and batch sizes. See `python benchmark.py --help`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from veribench.benchmarks.backends import BACKENDS
from veribench.core.errors import UsageError
from veribench.core.schema import FORMAT, Run
from veribench.core.signals import uninterrupted
from veribench.utils.history.runs import find_run
from veribench.utils.options import flags
from veribench.utils.planning.outlook import learn_from_the_history
from veribench.utils.planning.plan import Plan, make_plan
from veribench.utils.reports import listings, plots, terminal
from veribench.utils.results import read_run
from veribench.utils.running.command import INTERRUPTED, leave, run_command
from veribench.utils.running.export_folder import check_folder

from rich.console import Console

# The flags that do something other than start a run, each with the settings that it takes.
ALLOWED_BESIDE = {
    "list_benchmarks": (),
    "doctor": ("python", "llama_server", "comfyui", "server"),
    "dashboard": (),
    "report": ("max_latency_ms", "export"),
    "resume": ("settle", "export"),
    "list_runs": (),
    "delete_run": ("yes",),
    "cache": (),
    "clean_cache": ("yes", "model"),
}
HOUSEKEEPING = ("list_runs", "delete_run", "cache", "clean_cache")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _benchmark(flags.build_parser().parse_args(argv)))


def _benchmark(args: argparse.Namespace) -> int:
    # Most imports wait until they are needed, which keeps --help and --dry-run quick.
    if _chosen_command(args) in HOUSEKEEPING:
        return _keep_house(args)
    if args.list_benchmarks:
        listings.print_catalogue(terminal.make_console())
        return 0
    if args.doctor:
        from veribench.utils.running.doctor import doctor

        doctor(BACKENDS, flags.given(args), args.json)
        return 0
    if args.dashboard:
        from veribench.utils.dashboard.launch import launch

        return launch([args.output_dir])
    if args.plots:
        plots.check_installed()
    if args.report:
        return _report(args)
    plans, resumed = _plans(args)
    for plan in plans:
        learn_from_the_history(plan.cells, plan.system.machine, resumed.parent if resumed else args.output_dir)
    if args.dry_run:
        for plan in plans:
            _show_plan(plan, args.json, bool(args.config or args.set))
        return 0
    if args.prepare_only:
        from veribench.utils.running.execute import prepare_only

        return max(prepare_only(plan, terminal.make_console()) for plan in plans)
    return _measure(args, plans, resumed)


def _chosen_command(args: argparse.Namespace) -> str | None:
    if not (chosen := [name for name in ALLOWED_BESIDE if getattr(args, name)]):
        if args.yes:
            raise UsageError("--yes applies only to --delete-run and --clean-cache.")
        return None
    others = ("config", "set", "prepare_only", "yes", *(("dry_run", "plots") if chosen[0] in HOUSEKEEPING else ()))
    settings = [*flags.given(args), *(name for name in others if getattr(args, name))]
    if extra := [*chosen[1:], *(name for name in settings if name not in ALLOWED_BESIDE[chosen[0]])]:
        raise UsageError(f"--{extra[0]} does not apply beside --{chosen[0]}.".replace("_", "-"))
    return chosen[0]


def _keep_house(args: argparse.Namespace) -> int:
    from veribench.utils.housekeeping import cache, runs

    if args.list_runs:
        runs.list_runs(args.output_dir, args.json)
    elif args.cache:
        cache.show_cache(args.json)
    elif args.json:
        raise UsageError("--json does not apply to deleting.")
    elif args.delete_run:
        runs.delete_runs(args.delete_run, args.output_dir, args.yes)
    else:
        cache.clean_cache(args.model or [], args.yes)
    return 0


def _plans(args: argparse.Namespace) -> tuple[list[Plan], Path | None]:
    """One plan for each kind of hardware, and the run file if it is one that is resumed."""
    if args.resume:
        from veribench.utils.running.execute import plan_to_resume

        if args.export:
            check_folder(args.export)
        path = find_run(args.resume, args.output_dir)
        return [plan_to_resume(read_run(path), path, args.dry_run, flags.given(args))], path
    request = flags.request_from(args)
    if request.export:
        if request.executor != "local" or args.prepare_only:
            raise UsageError(
                "--export needs a run on this machine. Afterwards, use --report RUN --export DIR where it ran."
            )
        check_folder(request.export)
    if request.executor == "local":
        return [make_plan(request, BACKENDS, dry_run=args.dry_run)], None
    from veribench.utils.slurm.planning import plan_on_nodes

    return plan_on_nodes(request, BACKENDS, args.output_dir, args.prepare_only), None


def _measure(args: argparse.Namespace, plans: list[Plan], resumed: Path | None) -> int:
    from veribench.utils.running.execute import check_budgets_applied, execute, exit_code
    from veribench.utils.running.recorder import RunStore

    progress, console = terminal.make_console(stderr=True), terminal.make_console(stderr=args.json)
    stores = []
    try:
        with uninterrupted():
            stores = (
                [RunStore.reopen(resumed)] if resumed else [RunStore.create(args.output_dir, each) for each in plans]
            )
        for store, plan in zip(stores, plans, strict=True):
            store.run.config = plan.config
            if plan.cells or not plan.config.get("settle"):
                listings.print_outlook(progress, plan)
        if plans[0].config.get("executor") == "slurm":
            from veribench.utils.slurm.submitter import execute_on_slurm

            execute_on_slurm(stores, progress)
        else:
            execute(stores[0], progress)
        code = exit_code([result.status for store in stores for result in store.run.results])
    except KeyboardInterrupt:
        code = INTERRUPTED
    for store in stores:
        store.close()  # an interrupt may have come before it was entered, or as it was left
        folder = plots.write_plots(store.run, store.path, args.plots) if args.plots else None
        terminal.print_run(console, store.run, store.path, folder)
        if store.run.pending:
            terminal.say(progress, f"Interrupted. To measure the rest: --resume {store.path}")
        elif code == INTERRUPTED and store.run.config.get("settle"):
            unexported = " Nothing was exported." if store.run.config.get("export") else ""
            terminal.say(progress, f"Interrupted. The live pairs so far are kept.{unexported}")
        if args.json:
            print(store.run.to_json())
        check_budgets_applied(store.run)
        if (target := store.run.config.get("export")) and code != INTERRUPTED:
            _export(store.run, target, store.output_dir, console, may_be_none=code != 0)
    return code


def _export(run: Run, folder: str, output_dir: Path, console: Console, may_be_none: bool = False) -> None:
    from veribench.utils.running.export import export_winners, winners

    if may_be_none and not winners(run):  # the exit code already tells of that
        terminal.say(console, "Nothing was exported, since no cell passed.")
    else:
        export_winners(run, folder, output_dir, BACKENDS, console)


def _report(args: argparse.Namespace) -> int:
    from veribench.core.analysis.findings import findings
    from veribench.utils.reports.files import write_reports

    run = read_run(path := find_run(args.report, args.output_dir))
    run.findings = findings(run.results)
    run.config |= flags.given(args)
    console = terminal.make_console(stderr=args.json)
    try:
        write_reports(run, path)
        folder = plots.write_plots(run, path, args.plots or "png") if args.plots or plots.is_installed() else None
    except OSError as error:
        raise UsageError(f"cannot write beside {path}: {error.strerror}.") from error
    terminal.print_run(console, run, path, folder)
    if args.json:
        print(run.to_json())
    if args.export:
        _export(run, args.export, path.parent, console)
    return 0


def _show_plan(plan: Plan, as_json: bool, with_config: bool) -> None:
    if not as_json:
        listings.print_plan(terminal.make_console(), plan, with_config)
        return
    cells = [
        {
            "id": cell.id,
            **cell.spec.axes(),
            "status": "SKIP" if cell.skip else "RUN",
            "reason": cell.skip or "",
        }
        | {"warnings": cell.warnings, "spec": cell.spec.to_dict()}
        for cell in plan.cells
    ]
    downloads = [download.to_dict() for download in plan.downloads]
    outlook = {"config": plan.config, "downloads": downloads, "estimate_s": round(plan.estimate_s)}
    print(json.dumps({"format": FORMAT, "system": plan.system.to_dict(), "cells": cells} | outlook))


if __name__ == "__main__":
    leave(main())
