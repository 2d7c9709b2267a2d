"""Starts a model server as a child process, and explains from its log why it ended."""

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

from veribench.benchmarks.serving.client import Client, server_error
from veribench.core.common.errors import Failure
from veribench.core.common.notices import COLOUR_CODES
from veribench.core.process.environment import kernel_oom_kills
from veribench.core.scheduler.logs import tail
from veribench.core.worker.faults import OUT_OF_MEMORY
from veribench.core.worker.memory import GB, peak_rss

import psutil

EXIT_TIMEOUT_S = 1  # A server's socket closes a moment before its process ends.
LAST_LINES = 40
CRASH_CODES = (-signal.SIGSEGV, 128 + signal.SIGSEGV, 0xC0000005)  # Directly, through a shell, on Windows.
# How llama-server says that a model cannot have the requested key-value cache.
UNSUPPORTED_CACHE = re.compile(
    r"(V cache quantization requires|quantized V cache|[KV] cache type \S+ with block size).*"
)
# Log lines that explain an exit, with the most reliable first.
EXIT_CAUSE_PATTERNS = (
    OUT_OF_MEMORY,
    re.compile(r"invalid value for main_gpu"),
    UNSUPPORTED_CACHE,
    re.compile(r"error loading model|error while handling argument|^error:|GGML_ASSERT|what\(\):"),
    re.compile(r"^\w[\w.]*(Error|Exception): |: error: "),
)
# Warnings that a server survives also say "failed", so these come last.
WEAK_ERROR_PATTERNS = (re.compile(r"error|fail|couldn't", re.IGNORECASE),)


class UnexplainedCrash(Failure):
    """A server crashed while starting, and its log does not say why."""


def last_match(lines: list[str], patterns: Sequence[re.Pattern[str]]) -> str | None:
    """Return the last line that matches the first pattern to match any line, or None."""
    return next((line for pattern in patterns for line in reversed(lines) if pattern.search(line)), None)


def free_port() -> int:
    """Return a loopback port that is free at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class ServerProcess:
    """A server that runs as a child of the worker, so that whatever ends the worker ends the server too."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self._folder.name) / "server.log"
        self._oom_kills = kernel_oom_kills()
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    def wait_until_ready(self, client: Client, path: str, timeout_s: float) -> None:
        """Wait until the server answers at `path`. Afterwards the client's errors say why the server ended."""
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                client.request(path)
                client.exit_reason = partial(self._exit_reason, EXIT_TIMEOUT_S)
                return
            except Failure:
                if reason := self._exit_reason(when=" while starting"):
                    if self._process.returncode in CRASH_CODES and not last_match(
                        self._last_lines(), EXIT_CAUSE_PATTERNS
                    ):
                        raise UnexplainedCrash(f"{client.name} {reason}") from None
                    raise Failure(f"{client.name} {reason}") from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _exit_reason(self, timeout_s: float = 0, when: str = "") -> str | None:
        """Return how and why the server ended, or None if it still runs after `timeout_s`."""
        try:
            code = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        if code < 0 and kernel_oom_kills() > self._oom_kills:
            return f"was killed{when}, as the system ran out of memory"
        how = f"exited with code {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"
        lines = self._last_lines()
        if cause := last_match(lines, EXIT_CAUSE_PATTERNS + WEAK_ERROR_PATTERNS):
            return f"{how}{when}: {cause}"
        return f"{how}{when}; its last line was: {lines[-1]}" if lines else f"{how}{when}"

    def _last_lines(self) -> list[str]:
        log = COLOUR_CODES.sub("", self.log.read_text(encoding="utf-8", errors="replace"))
        lines = [line.strip() for line in log.splitlines() if line.strip()][-LAST_LINES:]
        return [line for line in lines if "pinned memory" not in line]  # It falls back to ordinary memory.

    def peak_memory_gb(self) -> float:
        """Return the peak resident memory of the server's largest process. Raise if the server has ended."""
        if reason := self._exit_reason():  # After a load, its log may quote the user's prompts.
            raise server_error(f"the server {re.split('[:;]', reason)[0]}", reason)
        largest = 0  # A sum would count shared pages more than once.
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):  # The process has just ended.
                largest = max(largest, peak_rss(process))
        return largest / GB

    def _processes(self) -> list[psutil.Process]:
        """Return the started process and its descendants, since it may be only a launcher such as a shell script."""
        if self._process.poll() is not None:
            return []
        started = psutil.Process(self._process.pid)
        return [started, *started.children(recursive=True)]

    def stop(self) -> None:
        """Kill the server, and copy the end of its log to the worker's."""
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # It holds nothing worth saving.
        self._process.wait()
        print(tail(self.log), file=sys.stderr)
        self._folder.cleanup()
