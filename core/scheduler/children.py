"""Starts child processes, either as fresh interpreters or as forks of a template."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, cast

from veribench.core.process.channel import Message, poll, receive, send
from veribench.core.scheduler import reaper

import psutil

BOOT_SCRIPT = str(Path(__file__).parent.parent / "process" / "boot.py")
TEMPLATE_TIMEOUT_S = 300


@dataclass
class Child:
    """A child process, with the parent's end of the pipe to it."""

    pid: int
    connection: Connection
    mark: str
    isolation: Literal["fork", "spawn"]
    reap: Callable[[], int | None]  # waits for the dead process, and returns its exit code

    def __post_init__(self) -> None:
        self._process = psutil.Process(self.pid)
        self._ended = False
        self._code: int | None = None

    def is_running(self) -> bool:
        """Return whether the process is alive, and not a zombie."""
        return reaper.is_running(self._process)

    def end(self) -> int | None:
        """Kill the child's whole process tree, and return its exit code, which is negative for a signal."""
        if not self._ended:
            reaper.kill_marked(self.mark, self.pid)
            self._ended = True
            self.connection.close()
            self._code = self.reap()
        return self._code


def detached_options() -> dict[str, Any]:
    """Return the Popen arguments for a separate process group, which Ctrl-C in the terminal does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def spawn(python: str, module: str, environment: dict[str, str], mark: str, log: Path) -> Child:
    """Start a fresh interpreter that runs `module` and writes to `log`. `mark` lets the reaper find its processes."""
    parent_end, child_end = multiprocessing.Pipe()
    options = detached_options()
    if sys.platform == "win32":
        os.set_handle_inheritable(child_end.fileno(), True)
        options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [child_end.fileno()]})
    else:
        options["pass_fds"] = [child_end.fileno()]
    with child_end, log.open("ab") as output:
        process = subprocess.Popen(
            [python, BOOT_SCRIPT, module, str(child_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | environment | {reaper.MARK_VARIABLE: mark},
            **options,
        )
    return Child(process.pid, cast(Any, parent_end), mark, "spawn", process.wait)


class ForkTemplate:
    """A process that has imported a runtime, and forks workers so that they need not import it again.

    Its methods raise OSError, EOFError or ValueError once it can no longer be used.
    """

    def __init__(self, child: Child) -> None:
        self._child = child

    def load(self, imports: list[str]) -> None:
        """Import modules in the template. Raise ValueError if that starts a thread, which makes forking unsafe."""
        send(self._child.connection, {"imports": imports})
        if self._receive_reply()["threads"] > 1:
            raise ValueError("a library started a thread on import")

    def fork(self, mark: str, log: Path, test_device: str | None = None) -> Child:
        """Fork a worker. If `test_device` names a device, the child only tests that a forked process can use it."""
        if sys.platform == "win32":
            raise OSError("Windows cannot fork")
        parent_end, child_end = multiprocessing.Pipe()
        with child_end:
            send(
                self._child.connection,
                {"environment": {reaper.MARK_VARIABLE: mark}, "log": str(log), "test_device": test_device},
            )
            reduction.send_handle(self._child.connection, child_end.fileno(), self._child.pid)
            pid = self._receive_reply()["pid"]
        return Child(pid, parent_end, mark, "fork", lambda: self._reap(pid))

    def end(self) -> None:
        """Kill the template and its process tree."""
        self._child.end()

    def _reap(self, pid: int) -> int | None:
        """Kill what a dead worker left behind, and return its exit code, or None if the template cannot report it."""
        if self._child.is_running():
            reaper.kill_strays(self._child.mark, self._child.pid)
        with contextlib.suppress(OSError, EOFError):
            send(self._child.connection, {"reap": pid})
            return self._receive_reply().get("code")
        return None

    def _receive_reply(self) -> Message:
        if not poll(self._child.connection, TEMPLATE_TIMEOUT_S):
            raise TimeoutError("the template does not answer")
        return receive(self._child.connection)
