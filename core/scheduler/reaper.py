"""Ends what a run started, even after the parent was killed.

Every child carries a mark in its environment, which its own children inherit. That finds them even
when they have left their process group and lost their parent.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

MARK = "VERIBENCH_PROCESS"


def family(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _marked(mark: str) -> list[int]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, SystemError):  # macOS gives the last for a protected process
            if psutil.Process(pid).environ().get(MARK, "").startswith(mark):
                found.append(pid)
    return found


def end(mark: str, leader: int | None = None) -> None:
    """Kill `leader`, everything whose mark starts with `mark`, and all their groups and children."""
    deadline = time.monotonic() + 10  # freeing a large model takes a moment
    while time.monotonic() < deadline:
        roots = _marked(mark) + ([leader] if leader else [])
        victims = [process for pid in roots for process in family(pid) if is_running(process)]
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


def end_strays(mark: str, root: int) -> None:
    """Kill what carries `mark` but no longer descends from `root`.

    A process that only forks shows its template's environment, and so its template's mark.
    """
    for pid in set(_marked(mark)) - {process.pid for process in family(root)}:
        for process in family(pid):
            with contextlib.suppress(psutil.Error):
                process.kill()


def main() -> None:
    """The watchdog: reads the run's mark, and acts when the pipe from the parent closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals the whole tree at once
    if mark := sys.stdin.read().strip():
        end(mark)
