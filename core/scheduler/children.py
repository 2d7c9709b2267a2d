"""Child processes: fresh interpreters, and forks of a template."""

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

BOOT = str(Path(__file__).parent.parent / "process" / "boot.py")
TEMPLATE_PATIENCE_S = 300


@dataclass
class Child:
    pid: int
    connection: Connection
    mark: str
    isolation: Literal["fork", "spawn"]
    reap: Callable[[], int | None]

    def __post_init__(self) -> None:
        self._process = psutil.Process(self.pid)
        self._ended = False
        self._code: int | None = None

    def is_running(self) -> bool:
        return reaper.is_running(self._process)

    def end(self) -> int | None:
        """Kill its whole tree. Gives its exit code, which is negative for a signal."""
        if not self._ended:
            reaper.end(self.mark, self.pid)
            self._ended = True
            self.connection.close()
            self._code = self.reap()
        return self._code


def detached() -> dict[str, Any]:
    """Popen arguments for a process group of its own, which Ctrl-C in the terminal does not reach."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def spawn(python: str, module: str, environment: dict[str, str], mark: str, log: Path) -> Child:
    ours, theirs = multiprocessing.Pipe()
    options = detached()
    if sys.platform == "win32":
        os.set_handle_inheritable(theirs.fileno(), True)
        options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]})
    else:
        options["pass_fds"] = [theirs.fileno()]
    with theirs, log.open("ab") as output:
        process = subprocess.Popen(
            [python, BOOT, module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | environment | {reaper.MARK: mark},
            **options,
        )
    return Child(process.pid, cast(Any, ours), mark, "spawn", process.wait)


class Template:
    """Any method raises OSError, EOFError or ValueError once the template is of no more use."""

    def __init__(self, child: Child) -> None:
        self._child = child

    def load(self, imports: list[str]) -> None:
        send(self._child.connection, {"imports": imports})
        if self._answer()["threads"] > 1:
            raise ValueError("a library started a thread on import")

    def fork(self, mark: str, log: Path, prove: str | None = None) -> Child:
        if sys.platform == "win32":
            raise OSError("Windows cannot fork")
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            send(self._child.connection, {"environment": {reaper.MARK: mark}, "log": str(log), "prove": prove})
            reduction.send_handle(self._child.connection, theirs.fileno(), self._child.pid)
            pid = self._answer()["pid"]
        return Child(pid, ours, mark, "fork", lambda: self._reap(pid))

    def end(self) -> None:
        self._child.end()

    def _reap(self, pid: int) -> int | None:
        if self._child.is_running():
            reaper.end_strays(self._child.mark, self._child.pid)
        with contextlib.suppress(OSError, EOFError):
            send(self._child.connection, {"reap": pid})
            return self._answer().get("code")
        return None

    def _answer(self) -> Message:
        if not poll(self._child.connection, TEMPLATE_PATIENCE_S):
            raise TimeoutError("the template does not answer")
        return receive(self._child.connection)
