"""Keeps a watchdog process alive for the run. The watchdog kills the run's workers if this process cannot."""

import contextlib
import subprocess
import sys
import threading

from veribench.core.common.errors import MachineError
from veribench.core.scheduler.children import BOOT_SCRIPT, detached_options

MAX_RESTARTS = 20


class Watchdog:
    """Starts the watchdog process for the children that carry `mark`, and restarts it if it dies."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._lock = threading.Lock()
        self._is_wanted = True
        self._process = self._start()
        # It sleeps until the watchdog ends, so it takes nothing from a worker that is being timed.
        self._keeper = threading.Thread(target=self._keep_alive, daemon=True)
        self._keeper.start()

    def check(self) -> None:
        """Raise MachineError if the watchdog could not be kept alive."""
        if not self._keeper.is_alive():
            raise MachineError("the watchdog that ends the workers keeps dying, so none is started")

    def stop(self) -> None:
        """Stop the watchdog, and return once it has killed any process that is left."""
        with self._lock:
            self._is_wanted = False
            assert self._process.stdin
            self._process.stdin.close()
        self._keeper.join()

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, BOOT_SCRIPT, "veribench.core.scheduler.reaper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            **detached_options(),
        )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has died already, which the keeper will see
            process.stdin.write(self._mark.encode())
        return process

    def _keep_alive(self) -> None:
        for restarts in range(MAX_RESTARTS + 1):
            self._process.wait()
            with self._lock:
                if not self._is_wanted or restarts == MAX_RESTARTS:
                    return
                try:
                    self._process = self._start()
                except OSError:
                    return
