"""Takes a run out of the history, while other runs may be adding to it."""

import contextlib
import os
import shutil
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import replacing
from veribench.core.schema import Run
from veribench.utils.results import HISTORY, history_lines, history_lock

import msgspec
from filelock import FileLock


class _Owner(msgspec.Struct):
    run_id: str
    id: str
    machine: str | None = None
    given_name: str | None = None


def _is_of(line: bytes, run_id: str, run: Run | None, cell_id: str | None) -> bool:
    """In joined histories, another machine may have a run of the same id."""
    with contextlib.suppress(ValueError, RecursionError):
        if run_id.encode() in line and (owner := msgspec.json.decode(line, type=_Owner)).run_id == run_id:
            is_here = not run or (owner.machine, owner.given_name) == (run.system.machine, run.system.given_name)
            return is_here and cell_id in (None, owner.id)
    return False


def remove_from_the_history(output_dir: Path, run_id: str, run: Run | None, cell_id: str | None = None) -> int:
    """Returns how many lines went. All others stay, even those that cannot be read."""
    if not os.path.isfile(history := (output_dir / HISTORY).resolve()):
        return 0
    removed = 0
    try:
        history_lock(output_dir).parent.mkdir(exist_ok=True)
        with FileLock(history_lock(output_dir)), replacing(history) as rest:
            shutil.copymode(history, rest.name)
            for _, _, line in history_lines(history):
                if _is_of(line, run_id, run, cell_id):
                    removed += 1
                else:
                    rest.write(line)
    except OSError as error:
        raise UsageError(f"cannot rewrite {history}: {error.strerror}. It is as it was.") from error
    return removed
