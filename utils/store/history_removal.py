"""Removes a run from the history, safely even while other runs are appending to it."""

import os
import shutil
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import atomic_replace
from veribench.core.schema import HistoryEntry, Run
from veribench.utils.results import HISTORY_FILE, history_lock_path, read_history_lines
from veribench.utils.store.partial_types import partial_type

import msgspec
from filelock import FileLock

_LineOwner = partial_type(HistoryEntry, "run_id", "id", "machine", "given_name")


def _belongs_to_run(line: bytes, run_id: str, run: Run | None, cell_id: str | None) -> bool:
    """Return whether a history line is from the run, and from the cell if one is given.

    In merged histories, another machine may have a run with the same id, so the machine is compared if it is known.
    """
    if run_id.encode() not in line:
        return False
    try:
        owner = msgspec.json.decode(line, type=_LineOwner)
    except (ValueError, RecursionError):
        return False
    is_same_machine = not run or (owner.machine, owner.given_name) == (run.system.machine, run.system.given_name)
    return owner.run_id == run_id and is_same_machine and cell_id in (None, owner.id)


def remove_from_history(output_dir: Path, run_id: str, run: Run | None, cell_id: str | None = None) -> int:
    """Remove the lines of a run, or of one of its cells, and return how many were removed.

    All other lines stay, even those that cannot be read. `run` is None if the run file is missing or damaged.
    """
    history = (output_dir / HISTORY_FILE).resolve()
    if not os.path.isfile(history):
        return 0
    removed = 0
    try:
        history_lock_path(output_dir).parent.mkdir(exist_ok=True)
        with FileLock(history_lock_path(output_dir)), atomic_replace(history) as new_history:
            shutil.copymode(history, new_history.name)
            for _, _, line in read_history_lines(history):
                if _belongs_to_run(line, run_id, run, cell_id):
                    removed += 1
                else:
                    new_history.write(line)
    except OSError as error:
        raise UsageError(f"cannot rewrite {history}: {error.strerror}. It was left unchanged.") from error
    return removed
