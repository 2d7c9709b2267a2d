"""Saves a run as a baseline: a small file to commit, which holds only what the gate reads."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.common.files import write_atomically
from veribench.core.schema import Result, Run
from veribench.utils.reports.private_paths import map_strings, without_folders
from veribench.utils.results import read_run
from veribench.utils.store.history_lines import without_samples

KEPT_RUN_FIELDS = {"run_id", "started_at", "tag", "commit", "has_local_changes", "paired_with"}
DROPPED_SYSTEM_FIELDS = {"warnings", "unused_gpus", "missing_tools", "providers"}
DROPPED_RESULT_FIELDS = {
    **dict.fromkeys(["log", "log_tail", "artifacts", "model_file", "work", "ceilings", "preparation", "checks"], True),
    **dict.fromkeys(["warnings", "warning_kinds"], True),
    "rounds": {"__all__": {"pid", "started_at", "clock", "wall_s", "warmup_settled"}},
}


def save_baseline(run: Run, path: Path) -> None:
    """Write the run to `path` as a baseline.

    Raise UsageError if the run is unfinished, if no cell passed, or if `path` is some other kind of file.
    """
    if run.pending:
        raise UsageError(f"run {run.run_id} is not finished, so it makes no baseline. Use --resume {run.run_id}.")
    if not any(result.status == "PASS" for result in run.results):
        raise UsageError(f"no cell of run {run.run_id} passed, so it could gate nothing.")
    if os.path.lexists(path) and not _is_replaceable(path):
        raise UsageError(f"{path} exists, and is not a saved baseline. Choose another name, or delete it first.")
    fields = {"format": run.format, "is_baseline": True} | run.model_dump(include=KEPT_RUN_FIELDS, exclude_none=True)
    fields["system"] = run.system.model_dump(mode="json", exclude=DROPPED_SYSTEM_FIELDS, exclude_defaults=True)
    if server := run.config.get("server"):
        fields["config"] = {"server": server}
    fields["results"] = list(map(_baseline_fields, run.results))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), json.dumps(fields, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from error


def _is_replaceable(path: Path) -> bool:
    """Return whether the path is an empty file or an earlier baseline."""
    with contextlib.suppress(UsageError, OSError):
        return path.is_file() and (not path.stat().st_size or bool(read_run(path).is_baseline))
    return False


def _baseline_fields(result: Result) -> dict[str, Any]:
    """Return what a baseline keeps of a result.

    Folders are removed from every path, except in the id and the inputs, which the gate matches exactly.
    """
    summary = without_samples(result, with_every_statistic=True)
    fields = summary.model_dump(mode="json", exclude=DROPPED_RESULT_FIELDS, exclude_defaults=True)  # type: ignore[arg-type]
    compared = {name: fields[name] for name in ("id", "inputs") if name in fields}
    return map_strings(fields, without_folders) | compared
