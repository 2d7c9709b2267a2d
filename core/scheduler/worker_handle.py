"""The parent's handle on one worker: it requests a step, sleeps until the reply, and names any failure."""

import contextlib
import math
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import MachineError, OutOfTime
from veribench.core.common.files import check_disk_space
from veribench.core.common.notices import Fault, WarningKind, kind_of, notice
from veribench.core.process.channel import Message, poll, receive, send
from veribench.core.process.environment import kernel_oom_kills
from veribench.core.scheduler import logs, reaper
from veribench.core.scheduler.launcher import CannotFork, Launcher
from veribench.core.schema import Cell, Report, Status

import psutil
from pydantic import ValidationError

TICK_S = 0.25
CLOSE_TIMEOUT_S = 10
PAUSE_S = 2  # a tick that ends this late was spent suspended or asleep


class CellEnded(Exception):
    """The cell cannot go on.

    `status` is FAIL or SKIP, and `whole_model` means that the model's other cells cannot either.
    """

    def __init__(self, status: Status, reason: str, whole_model: bool = False, fault: str | None = None) -> None:
        super().__init__(reason)
        self.whole_model = whole_model
        self.status = status
        self.fault = fault or kind_of(reason)
        self.reason = notice(self.fault, reason) if self.fault else reason


class Worker:
    """A context manager for one worker process. Its timeout counts only the time spent waiting for this worker."""

    def __init__(
        self, launcher: Launcher, cell: Cell, log: Path, timeout_s: float, timeout_flag: str, deadline: float = math.inf
    ) -> None:
        self._cell = cell
        self._log = log
        self._disks = [log.parent, cache_dir(), Path(tempfile.gettempdir())]
        self._timeout_s = timeout_s
        self._timeout_flag = timeout_flag
        self._waited_s = 0.0
        self._log_start = logs.size(log)
        self._oom_kills = kernel_oom_kills()
        self.was_paused = False
        self.deadline = deadline  # on the monotonic clock; past it, a step is cut short
        self.on_progress: Callable[[int, int], None] | None = None
        self._idle = False
        self._suspended: list[psutil.Process] = []
        try:
            self._child = launcher.start(cell, log)
        except CannotFork as error:
            raise CellEnded("SKIP", str(error)) from error

    def __enter__(self) -> Self:
        try:
            self._exchange(self._cell.to_dict(), "starting")
        except BaseException:
            self._child.end()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._idle:
                self.resume()
                self._timeout_s, self.deadline = self._waited_s + CLOSE_TIMEOUT_S, math.inf
                with contextlib.suppress(CellEnded, MachineError):
                    self.ask("close")
        finally:
            self._child.end()

    def ask(self, step: str, **arguments: Any) -> Any:
        """Have the worker run a step, and return its value. Raise CellEnded if it fails, skips, dies or times out."""
        return self._exchange({"step": step, **arguments}, step.replace("_", "-"))

    def finish(self, profile: bool = False) -> Report:
        """End the round, and return its report."""
        try:
            report = Report.model_validate(self.ask("finish", profile=profile))
        except ValidationError as error:
            self._fail(Fault.NO_RESULT, f"the worker sent a result that is not valid: {error.errors()[0]['msg']}")
        if self.was_paused:
            report.warn(
                WarningKind.PAUSED.message(
                    "this process was suspended, or the machine slept, in several rounds in a row"
                )
            )
        report.round.isolation = self._child.isolation
        return report

    def suspend(self) -> None:
        """Suspend the worker's whole process tree, since an idle OpenMP or ONNX Runtime pool would go on spinning."""
        self._suspended = reaper.process_tree(self._child.pid)
        for process in self._suspended:
            with contextlib.suppress(psutil.Error):
                process.suspend()
                deadline = time.monotonic() + 1  # the signal takes hold only when the process is next scheduled
                while (
                    process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.0005)

    def resident_bytes(self) -> int:
        """Return the resident memory of the worker's whole process tree."""
        total = 0
        for process in reaper.process_tree(self._child.pid):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def resume(self) -> None:
        """Resume the processes that `suspend` stopped."""
        while self._suspended:
            with contextlib.suppress(psutil.Error):
                self._suspended.pop().resume()

    def _exchange(self, message: Message, step: str) -> Any:
        """Send a message, pass on any progress, and return the reply's value or raise the failure that it reports."""
        self._idle = False
        with contextlib.suppress(OSError):  # a dead worker is noticed, and named, below
            send(self._child.connection, message)
        while "progress" in (reply := self._next_message(step)):
            if self.on_progress:
                self.on_progress(*reply["progress"])
        self._idle = True
        if "machine_error" in reply:
            check_disk_space(self._disks)  # this raises first if a disk is full, and names it
            raise MachineError(reply["machine_error"])
        if "status" in reply:
            check_disk_space(self._disks)
            raise CellEnded(**reply)
        return reply.get("value")

    def _next_message(self, step: str) -> Message:
        self._wait(step)
        try:
            return receive(self._child.connection)
        except EOFError:
            self._fail_for_exit()
        except ValueError:
            self._fail(Fault.NO_RESULT, "the worker sent a message that is not valid JSON")

    def _tick(self) -> bool:
        """Wait briefly, and return whether a message has come. Time spent suspended does not count as waiting."""
        started, started_wall_clock = time.monotonic(), time.time()
        answered = poll(self._child.connection, max(0, min(TICK_S, self._timeout_s - self._waited_s)))
        elapsed = time.monotonic() - started
        # On Linux and macOS the monotonic clock stands still while the machine sleeps.
        if max(elapsed, time.time() - started_wall_clock) > TICK_S + PAUSE_S:
            self.was_paused = True
        self._waited_s += min(elapsed, 2 * TICK_S)
        return answered

    def _wait(self, step: str) -> None:
        """Wait for a message. Raise CellEnded if the worker floods its log, dies or times out."""
        while True:
            answered = self._tick()
            if logs.size(self._log) - self._log_start > logs.FLOOD_BYTES:
                self._child.end()
                logs.truncate(self._log)
                self._fail(Fault.LOG_FLOOD, f"the worker flooded its output with over {logs.FLOOD_BYTES // 10**6} MB")
            if answered:
                return
            # A child of the worker may hold the pipe open after the worker itself has died.
            if not self._child.is_running() and not poll(self._child.connection):
                self._fail_for_exit()
            if time.monotonic() > self.deadline:
                self._child.end()
                raise OutOfTime
            if self._waited_s >= self._timeout_s:
                self._fail(
                    Fault.TIMEOUT,
                    f"no result after {self._timeout_s:g} s, in step '{step}'. "
                    f"Raise {self._timeout_flag} if it needs longer",
                )

    def _fail_for_exit(self) -> NoReturn:
        """Raise CellEnded with the reason why the worker died: its exit code, a signal, or a lack of memory."""
        deadline = time.monotonic() + 2  # the pipe closes a moment before the exit code is final
        while self._child.is_running() and time.monotonic() < deadline:
            time.sleep(0.005)
        code = self._child.end()
        if code is None or code >= 0:
            self._fail(
                Fault.NO_RESULT, f"the worker exited with no result{'' if code is None else f' (exit code {code})'}"
            )
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        if name == "SIGKILL" and kernel_oom_kills() > self._oom_kills:
            self._fail(Fault.OUT_OF_MEMORY, "the system ran out of memory and killed the worker")
        kind = Fault.TERMINATED if name == "SIGTERM" else Fault.CRASH
        self._fail(kind, f"the worker crashed with {name} ({signal.strsignal(-code)})")

    def _fail(self, kind: Fault, detail: str) -> NoReturn:
        """Kill the worker and raise a FAIL, unless a full disk is to blame."""
        self._idle = False
        self._child.end()
        check_disk_space(self._disks)
        raise CellEnded("FAIL", kind.message(detail))
