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

from veribench.benchmarks.serving.client import Client
from veribench.core.environment import kernel_oom_kills
from veribench.core.errors import Failure
from veribench.core.measure.faults import OUT_OF_MEMORY
from veribench.core.measure.memory import GB, peak_rss
from veribench.core.notices import COLOUR_CODES
from veribench.core.run.logs import tail

import psutil

EXITING_S = 1  # its socket closes a moment before it has gone
LAST_LINES = 40
# The surest first. Warnings that a server survives also say "failed".
CAUSES = (
    OUT_OF_MEMORY,
    re.compile(r"error loading model|error while handling argument|^error:|GGML_ASSERT|what\(\):"),
    re.compile(r"^\w[\w.]*(Error|Exception): |: error: "),
    re.compile(r"error|fail|couldn't", re.IGNORECASE),
)


def cause_in(log: str) -> str:
    """The line that best says why a server ended."""
    lines = [line.strip() for line in COLOUR_CODES.sub("", log).splitlines() if line.strip()][-LAST_LINES:]
    told = [line for line in lines if "pinned memory" not in line]  # it goes on with ordinary memory
    return next((line for cause in CAUSES for line in reversed(told) if cause.search(line)), "".join(lines[-1:]))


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
        cause = cause_in(self.log.read_text(encoding="utf-8", errors="replace"))
        return f"{how}{when}: {cause}" if cause else f"{how}{when}"

    def peak_memory_gb(self) -> float:
        if ending := self._ending():
            raise Failure(f"the server {ending}")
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
