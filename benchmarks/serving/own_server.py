"""Starting a model server of our own."""

import contextlib
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from veribench.benchmarks.serving.client import Client, with_its_kind
from veribench.core.common.errors import Failure, ServerError
from veribench.core.common.notices import COLOUR_CODES
from veribench.core.process.environment import kernel_oom_kills
from veribench.core.scheduler.logs import tail
from veribench.core.worker.faults import OUT_OF_MEMORY
from veribench.core.worker.memory import GB, peak_rss

import psutil

EXITING_S = 1  # its socket closes a moment before it has gone
LAST_LINES = 40
CRASH_CODES = (-signal.SIGSEGV, 128 + signal.SIGSEGV, 0xC0000005)  # its own, through a shell, and on Windows
# The surest first.
CAUSES = (
    OUT_OF_MEMORY,
    re.compile(r"invalid value for main_gpu"),
    re.compile(r"error loading model|error while handling argument|^error:|GGML_ASSERT|what\(\):"),
    re.compile(r"^\w[\w.]*(Error|Exception): |: error: "),
)
# Warnings that a server survives also say "failed", so these come last.
CLUES = (re.compile(r"error|fail|couldn't", re.IGNORECASE),)


class UnexplainedCrash(Failure):
    """A server crashed while starting, and its log does not say why."""


def last_match(lines: list[str], patterns: Sequence[re.Pattern[str]]) -> str | None:
    return next((line for pattern in patterns for line in reversed(lines) if pattern.search(line)), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class OwnServer:
    """A child of the worker, so whatever ends the worker ends the server too."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self._folder.name) / "server.log"
        self._oom_kills = kernel_oom_kills()
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    def wait_until_ready(self, client: Client, path: str, patience_s: float) -> None:
        """From then on too, the client's errors tell why the server ended."""
        deadline = time.monotonic() + patience_s
        while True:
            try:
                client.request(path)
                client.why_it_ended = partial(self._ending, EXITING_S)
                return
            except Failure:
                if ending := self._ending(when=" while starting"):
                    if self._process.returncode in CRASH_CODES and not last_match(self._last_lines(), CAUSES):
                        raise UnexplainedCrash(f"{client.name} {ending}") from None
                    raise Failure(f"{client.name} {ending}") from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _ending(self, patience_s: float = 0, when: str = "") -> str | None:
        try:
            code = self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            return None
        if code < 0 and kernel_oom_kills() > self._oom_kills:
            return f"was killed{when}, as the system ran out of memory"
        how = f"exited with code {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"
        lines = self._last_lines()
        if cause := last_match(lines, CAUSES + CLUES):
            return f"{how}{when}: {cause}"
        return f"{how}{when}; its last line was: {lines[-1]}" if lines else f"{how}{when}"

    def _last_lines(self) -> list[str]:
        log = COLOUR_CODES.sub("", self.log.read_text(encoding="utf-8", errors="replace"))
        lines = [line.strip() for line in log.splitlines() if line.strip()][-LAST_LINES:]
        return [line for line in lines if "pinned memory" not in line]  # it goes on with ordinary memory

    def peak_memory_gb(self) -> float:
        if ending := self._ending():  # after a load, its log may quote the user's prompts
            raise ServerError(with_its_kind(f"the server {re.split('[:;]', ending)[0]}", ending), ending)
        largest = 0  # a sum would count the pages that they share again
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):  # a helper that has just ended
                largest = max(largest, peak_rss(process))
        return largest / GB

    def _processes(self) -> list[psutil.Process]:
        """What we started may be only a launcher, such as a shell script or the python.exe of an environment."""
        if self._process.poll() is not None:
            return []
        started = psutil.Process(self._process.pid)
        return [started, *started.children(recursive=True)]

    def stop(self) -> None:
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # it holds nothing worth saving
        self._process.wait()
        print(tail(self.log), file=sys.stderr)
        self._folder.cleanup()
