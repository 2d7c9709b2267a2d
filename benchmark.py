"""Measure a matrix of models, precisions and batch sizes. See `python benchmark.py --help`."""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from veribench.benchmarks.backends import BACKENDS
from veribench.core.common.errors import NotExported, UsageError
from veribench.core.common.files import user_path, working_folder
from veribench.core.process.signals import uninterrupted
from veribench.core.schema import FORMAT
from veribench.utils.commands.exit_handling import INTERRUPTED, leave, run_command
from veribench.utils.options import flags
from veribench.utils.planning.outlook import learn_from_the_history
from veribench.utils.planning.plan import Plan
from veribench.utils.reports import listings, plots, terminal
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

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
        from veribench.utils.commands.doctor import doctor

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
        from veribench.utils.commands.execute import prepare_only

        return max(prepare_only(plan, terminal.make_console()) for plan in plans)
    return _measure(args, plans, resumed)


def _chosen_command(args: argparse.Namespace) -> str | None:
    if not (chosen := [name for name in ALLOWED_BESIDE if getattr(args, name)]):
        if args.yes:
            raise UsageError("--yes applies only to --delete-run and --clean-cache.")
        return None
    others = ["config", "set", "prepare_only", "yes"]
    if chosen[0] in HOUSEKEEPING:
        others += ["dry_run", "plots"]
    elif chosen[0] in ("doctor", "dashboard"):  # they start programs, which write caches
        others.append("dry_run")
    settings = [*flags.given(args), *(name for name in others if getattr(args, name))]
    if extra := [*chosen[1:], *(name for name in settings if name not in ALLOWED_BESIDE[chosen[0]])]:
        raise UsageError(f"--{extra[0]} does not apply beside --{chosen[0]}.".replace("_", "-"))
    return chosen[0]


def _keep_house(args: argparse.Namespace) -> int:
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


def _plans(args: argparse.Namespace) -> tuple[list[Plan], Path | None]:
    """One plan for each kind of hardware, and the run file if it is one that is resumed."""
    if args.resume:
        return _plan_to_resume(args)
    request = flags.request_from(args)
    if request.export and (request.executor != "local" or args.prepare_only):
        raise UsageError(
            "--export needs a run on this machine. Afterwards, use --report RUN --export DIR where it ran."
        )
    if request.executor == "local":
        from veribench.utils.commands.export_folder import plan_with_a_safe_export

        return [plan_with_a_safe_export(request, BACKENDS, args.output_dir, args.dry_run)], None
    from veribench.utils.slurm.planning import plan_on_nodes

    return plan_on_nodes(request, BACKENDS, args.output_dir, args.prepare_only, args.dry_run), None


def _plan_to_resume(args: argparse.Namespace) -> tuple[list[Plan], Path]:
    from veribench.utils.commands.execute import plan_to_resume
    from veribench.utils.commands.export_folder import check_folder, check_inputs_are_outside
    from veribench.utils.commands.recorder import in_its_working_folder

    path, given = find_run(args.resume, args.output_dir), flags.given(args)
    run = read_run(path)
    if run.working_folder != working_folder():  # the rest is measured there, and the paths typed now begin here
        path = path.absolute()
        if args.export:
            given["export"] = str(user_path(args.export).absolute())
    with in_its_working_folder(run):
        plan = plan_to_resume(run, path, args.dry_run, given)
        if folder := plan.config.get("export"):
            check_folder(folder)
            specs = [result.spec for result in run.results] + [cell.spec for cell in run.pending]
            check_inputs_are_outside(folder, specs, path.parent)
    return [plan], path


def _measure(args: argparse.Namespace, plans: list[Plan], resumed: Path | None) -> int:
    from veribench.utils.commands.execute import check_budgets_applied, execute, exit_code
    from veribench.utils.commands.recorder import RunStore, in_its_working_folder

    progress, console = terminal.make_console(stderr=True), terminal.make_console(stderr=args.json)
    stores = []
    try:
        with uninterrupted():
            if resumed:
                stores = [RunStore.reopen(resumed, plans[0].config)]
            else:
                stores = [RunStore.create(args.output_dir, each) for each in plans]
        for plan in plans:
            if plan.cells or not (plan.config.get("settle") or plan.config.get("export")):
                listings.print_outlook(progress, plan)
        with in_its_working_folder(stores[0].run):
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
            unexported = " Nothing was exported." if store.run.export_pending else ""
            then = f"To go on: --resume {store.path}"
            terminal.say(progress, f"Interrupted. The live pairs so far are kept.{unexported} {then}")
        if args.json:
            print(store.run.to_json())
        check_budgets_applied(store.run)
        if store.run.export_pending and code != INTERRUPTED:
            from veribench.utils.commands.export import export_as_planned

            export_code = _exporting(partial(export_as_planned, store, BACKENDS, console), console)
            code = code or export_code
    return code


def _exporting(export: Callable[[], None], console: Console) -> int:
    """Call `export`, and return the exit code: 1 if some model has nothing that may be exported."""
    try:
        export()
    except NotExported as refusal:
        for sentence in refusal.sentences:
            terminal.say(console, sentence)
        return 1
    return 0


def _report(args: argparse.Namespace) -> int:
    from veribench.core.analysis.ranking.findings import findings
    from veribench.utils.reports.files import write_reports

    run = read_run(path := find_run(args.report, args.output_dir))
    run.findings = findings(run.results)
    run.config |= flags.given(args)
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
    from veribench.utils.commands.export import export_winners, print_export_outlook

    if args.dry_run:
        return _exporting(partial(print_export_outlook, run, args.export, path.parent, console), console)
    return _exporting(partial(export_winners, run, args.export, path.parent, BACKENDS, console), console)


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
        | {"warnings": cell.warnings, "data_notes": cell.data_notes, "spec": cell.spec.to_dict()}
        for cell in plan.cells
    ]
    downloads = [download.to_dict() for download in plan.downloads]
    outlook = {"config": plan.config, "downloads": downloads, "estimate_s": round(plan.estimate_s)}
    print(json.dumps({"format": FORMAT, "system": plan.system.to_dict(), "cells": cells} | outlook))


if __name__ == "__main__":
    leave(main())
