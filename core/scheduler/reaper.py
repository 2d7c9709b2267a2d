"""Kills the processes that a run started, even after the parent was killed.

Every child carries a mark in its environment, which its own children inherit. The mark finds them even when they have
left their process group and lost their parent.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

MARK_VARIABLE = "VERIBENCH_PROCESS"


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and all its descendants, or nothing if it is gone."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def is_running(process: psutil.Process) -> bool:
    """Return whether a process is alive, and not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _marked(mark: str) -> list[int]:
    """Return the ids of the processes whose mark starts with `mark`."""
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, SystemError):  # macOS gives the last for a protected process
            if psutil.Process(pid).environ().get(MARK_VARIABLE, "").startswith(mark):
                pids.append(pid)
    return pids


def kill_marked(mark: str, leader: int | None = None) -> None:
    """Kill `leader`, everything whose mark starts with `mark`, and all their groups and children."""
    deadline = time.monotonic() + 10  # freeing a large model takes a moment
    while time.monotonic() < deadline:
        roots = _marked(mark) + ([leader] if leader else [])
        victims = [process for pid in roots for process in process_tree(pid) if is_running(process)]
        if sys.platform != "win32":
            for pid in roots:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
        if not victims:
            return
        for process in victims:
            with contextlib.suppress(psutil.Error):
                process.kill()
        while any(map(is_running, victims)) and time.monotonic() < deadline:
            time.sleep(0.002)


def kill_strays(mark: str, root: int) -> None:
    """Kill what carries `mark` but no longer descends from `root`.

    A process that only forks shows its template's environment, and so its template's mark.
    """
    for pid in set(_marked(mark)) - {process.pid for process in process_tree(root)}:
        for process in process_tree(pid):
            with contextlib.suppress(psutil.Error):
                process.kill()


def main() -> None:
    """Run as the watchdog: read the run's mark, and kill the marked processes when the pipe from the parent closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals the whole tree at once
    if mark := sys.stdin.read().strip():
        kill_marked(mark)
