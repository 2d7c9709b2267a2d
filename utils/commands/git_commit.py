"""Finds the git commit that a run is recorded with."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from veribench.core.schema import Cell

GIT_TIMEOUT_S = 10


class Commit(NamedTuple):
    """The state of a repository. Both fields are None outside a repository, or without git."""

    sha: str | None = None
    has_local_changes: bool | None = None  # True if tracked files differ from the commit, and otherwise None


def working_commit(folder: Path | None = None) -> Commit:
    """Return the commit that a folder is at. The default is the working folder."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(command, cwd=folder, capture_output=True, timeout=GIT_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return Commit()
    lines = status.stdout.splitlines()
    sha = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")), "")
    if not sha.isalnum():  # A repository without commits gives `(initial)`.
        return Commit()
    return Commit(sha, any(not line.startswith(b"#") for line in lines) or None)


def commit_of_cells(cells: Iterable[Cell]) -> Commit:
    """Return the commit that the cells' script and model files are all at. It is empty if they differ."""
    sources = {cell.spec.script or cell.spec.source for cell in cells}
    files = {Path(name if os.path.exists(name) else name.rpartition(":")[0]) for name in sources if os.path.isabs(name)}
    commits = {_commit_of_file(file.resolve()) for file in files}
    return commits.pop() if len(commits) == 1 else Commit()


def _commit_of_file(file: Path) -> Commit:
    """Return the commit of the repository that tracks a file or folder. It is empty for an untracked one."""
    command = ["git", "--literal-pathspecs", "ls-files", "--error-unmatch", "--", file.name]
    try:
        subprocess.run(command, cwd=file.parent, capture_output=True, timeout=GIT_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return Commit()
    return working_commit(file if file.is_dir() else file.parent)
