"""Starting a model server of our own."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veribench.benchmarks.serving.client import Client
from veribench.core.errors import Failure
from veribench.core.measure.memory import GB, peak_rss
from veribench.core.run.logs import tail

import psutil


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class OwnServer:
    """A child of the worker, so whatever ends the worker ends the server too."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log = Path(self._folder.name) / "server.log"
        with self.log.open("wb") as output:
            self._process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)

    def wait_until_ready(self, client: Client, path: str, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while True:
            try:
                client.request(path)
                return
            except Failure:
                if self._process.poll() is not None:
                    lines = tail(self.log).splitlines()
                    errors = [line for line in lines if "error" in line.lower() or "fail" in line] or lines[-1:]
                    cause = f": {errors[0].strip()}" if errors else ""
                    raise Failure(
                        f"{client.name} exited with code {self._process.returncode} while starting{cause}"
                    ) from None
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def peak_memory_gb(self) -> float:
        return peak_rss(self._process) / GB

    def stop(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()  # it holds nothing worth saving
        self._process.wait()
        print(tail(self.log), file=sys.stderr)
        self._folder.cleanup()
