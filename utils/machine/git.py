"""The commit that the working folder is at."""

import subprocess

PATIENCE_S = 10


def working_commit() -> tuple[str | None, bool | None]:
    """The commit, and whether tracked files differ from it. Neither outside a repository, or without git."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, timeout=PATIENCE_S, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None, None
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid ")), "")
    return (commit, any(not line.startswith(b"#") for line in lines) or None) if commit.isalnum() else (None, None)
