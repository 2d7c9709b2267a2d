"""The parent's handle on one worker: asks for a step, sleeps, and names whatever goes wrong."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Self

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import MachineTrouble
from veribench.core.common.files import check_room
from veribench.core.common.notices import Caution, Fault, kind_of, notice
from veribench.core.process.channel import Message, poll, receive, send
from veribench.core.process.environment import kernel_oom_kills
from veribench.core.scheduler import logs, reaper
from veribench.core.scheduler.launcher import CannotFork, Launcher
from veribench.core.schema import Cell, Report, Status

import psutil
from pydantic import ValidationError

TICK_S = 0.25
CLOSING_S = 10
PAUSE_S = 2  # a tick that ends this late was spent suspended or asleep


class CellEnded(Exception):
    """The cell cannot go on. `status` is FAIL or SKIP."""

    def __init__(self, status: Status, reason: str, whole_model: bool = False, fault: str | None = None) -> None:
        super().__init__(reason)
        self.whole_model = whole_model
        self.status = status
        self.fault = fault or kind_of(reason)
        self.reason = notice(self.fault, reason) if self.fault else reason


class Worker:
    """A context manager. The time limit counts only the time spent waiting for this worker."""

    def __init__(self, launcher: Launcher, cell: Cell, log: Path, limit_s: float, limit_flag: str) -> None:
        self._cell = cell
        self._log = log
        self._disks = [log.parent, cache_dir(), Path(tempfile.gettempdir())]
        self._limit_s = limit_s
        self._limit_flag = limit_flag
        self._waited_s = 0.0
        self._log_start = logs.size(log)
        self._oom_kills = kernel_oom_kills()
        self.was_paused = False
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
                self._limit_s = self._waited_s + CLOSING_S
                with contextlib.suppress(CellEnded, MachineTrouble):
                    self.ask("close")
        finally:
            self._child.end()

    def ask(self, step: str, **arguments: Any) -> Any:
        return self._exchange({"step": step, **arguments}, step.replace("_", "-"))

    def finish(self, profile: bool = False) -> Report:
        try:
            report = Report.model_validate(self.ask("finish", profile=profile))
        except ValidationError as error:
            self._fail(Fault.NO_RESULT, f"the worker sent a result that is not valid: {error.errors()[0]['msg']}")
        if self.was_paused:
            report.warn(Caution.PAUSED.saying("the machine stood still during a round, again and again"))
        report.round.isolation = self._child.isolation
        return report

    def suspend(self) -> None:
        """Stop its whole tree: an idle OpenMP or ONNX Runtime pool goes on spinning otherwise."""
        self._suspended = reaper.family(self._child.pid)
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
        total = 0
        for process in reaper.family(self._child.pid):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def resume(self) -> None:
        while self._suspended:
            with contextlib.suppress(psutil.Error):
                self._suspended.pop().resume()

    def _exchange(self, message: Message, step: str) -> Any:
        self._idle = False
        with contextlib.suppress(OSError):  # a dead worker is noticed, and named, below
            send(self._child.connection, message)
        while "progress" in (reply := self._next_message(step)):
            if self.on_progress:
                self.on_progress(*reply["progress"])
        self._idle = True
        if "trouble" in reply:
            check_room(self._disks)  # which knows better where
            raise MachineTrouble(reply["trouble"])
        if "status" in reply:
            check_room(self._disks)
            raise CellEnded(**reply)
        return reply.get("value")

    def _next_message(self, step: str) -> Message:
        self._wait(step)
        try:
            return receive(self._child.connection)
        except EOFError:
            self._died()
        except ValueError:
            self._fail(Fault.NO_RESULT, "the worker sent a message that is not valid JSON")

    def _tick(self) -> bool:
        """Waits a moment for an answer. Time that this process did not see pass is not held against the worker."""
        started, started_on_the_wall = time.monotonic(), time.time()
        answered = poll(self._child.connection, max(0, min(TICK_S, self._limit_s - self._waited_s)))
        elapsed = time.monotonic() - started
        # On Linux and macOS the monotonic clock stands still while the machine sleeps.
        if max(elapsed, time.time() - started_on_the_wall) > TICK_S + PAUSE_S:
            self.was_paused = True
        self._waited_s += min(elapsed, 2 * TICK_S)
        return answered

    def _wait(self, step: str) -> None:
        while True:
            answered = self._tick()
            if logs.size(self._log) - self._log_start > logs.FLOOD_BYTES:
                self._child.end()
                logs.shorten(self._log)
                self._fail(Fault.FLOOD, f"the worker flooded its output with over {logs.FLOOD_BYTES // 10**6} MB")
            if answered:
                return
            # A child of the worker may hold the pipe open after the worker itself has died.
            if not self._child.is_running() and not poll(self._child.connection):
                self._died()
            if self._waited_s >= self._limit_s:
                self._fail(
                    Fault.TIMEOUT,
                    f"no result after {self._limit_s:g} s, in step '{step}'. "
                    f"Raise {self._limit_flag} if it needs longer",
                )

    def _died(self) -> NoReturn:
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
        self._idle = False
        self._child.end()
        check_room(self._disks)
        raise CellEnded("FAIL", kind.saying(detail))
