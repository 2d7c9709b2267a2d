"""Measure a matrix of models, precisions and batch sizes. See `python benchmark.py --help`."""

import argparse
import json
import sys
from collections.abc import Sequence

from veribench.benchmarks.backends import BACKENDS
from veribench.core.errors import UsageError
from veribench.core.schema import FORMAT
from veribench.utils import flags
from veribench.utils.command import INTERRUPTED, run_command
from veribench.utils.plan import Plan, make_plan
from veribench.utils.reports import terminal


def main(argv: Sequence[str] | None = None) -> int:
    args = flags.build_parser().parse_args(argv)
    return run_command(lambda: _benchmark(args))


def _benchmark(args: argparse.Namespace) -> int:
    if args.list_benchmarks:
        terminal.print_catalogue(terminal.make_console())
        return 0
    # Imported here to keep --help quick.
    from veribench.utils.execute import execute, exit_code, plan_to_resume
    from veribench.utils.results import find_run, read_run
    from veribench.utils.store import RunStore

    if args.resume:
        if extra := [*flags.given(args), *(name for name in ("config", "set") if getattr(args, name))]:
            raise UsageError(f"--resume keeps the run's own settings, so --{extra[0]} does not apply.")
        path = find_run(args.resume, args.output_dir)
        plan = plan_to_resume(read_run(path), path, args.dry_run)
    else:
        plan = make_plan(flags.request_from(args), BACKENDS, dry_run=args.dry_run)
    if args.dry_run:
        _show_plan(plan, args.json, bool(args.config or args.set))
        return 0

    store = RunStore.reopen(path) if args.resume else RunStore.create(args.output_dir, plan)
    progress = terminal.make_console(stderr=True)
    terminal.print_outlook(progress, plan)
    try:
        execute(store, progress)
        code = exit_code(store.run)
    except KeyboardInterrupt:
        code = INTERRUPTED
    terminal.print_run(terminal.make_console(stderr=args.json), store.run, store.path)
    if store.run.pending:
        terminal.say(progress, f"Interrupted. To measure the rest: --resume {store.path}")
    if args.json:
        print(store.run.to_json())
    return code


def _show_plan(plan: Plan, as_json: bool, with_config: bool) -> None:
    if not as_json:
        terminal.print_plan(terminal.make_console(), plan, with_config)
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
    sys.exit(main())
