"""Starts workers: by forking a template where a trial shows that to be safe, and otherwise as fresh interpreters."""

import itertools
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from veribench.core.process.channel import poll, receive
from veribench.core.process.credentials import worker_environment
from veribench.core.process.environment import THREAD_VARIABLES, runtime_settings, thread_count
from veribench.core.scheduler.children import Child, ForkTemplate, spawn
from veribench.core.scheduler.watchdog import Watchdog
from veribench.core.schema import Cell

TRIAL_FORK_TIMEOUT_S = 60


class CannotFork(Exception):
    """`--isolation fork` was asked for, but forking is not safe for the cell."""


class _TemplateKey(NamedTuple):
    """The settings that cells must share to be forked from one template."""

    python: str
    threads: int
    imports: tuple[str, ...]
    device: str
    kernels_from: str


def _key(cell: Cell) -> _TemplateKey:
    spec = cell.spec
    python = spec.python or sys.executable
    return _TemplateKey(python, thread_count(spec.threads), tuple(cell.imports), spec.device, spec.kernels_from)


def _environment(key: _TemplateKey) -> dict[str, str]:
    """Return the environment variables to set for a template or a fresh worker."""
    logging = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONIOENCODING": "utf-8"}
    kernels = {"USE_HUB_KERNELS": "YES"} if key.kernels_from == "hub" else {}
    return (
        runtime_settings()
        | worker_environment()
        | logging
        | kernels
        | dict.fromkeys(THREAD_VARIABLES, str(key.threads))
    )


class Launcher:
    """A context manager that starts workers. Nothing that it starts outlives it, even if this process is killed."""

    def __init__(self, log_dir: Path) -> None:
        self._log = log_dir / "templates.log"
        self._mark = uuid.uuid4().hex
        self._serial = itertools.count()
        self._templates: dict[_TemplateKey, ForkTemplate | None] = {}

    def __enter__(self) -> Self:
        self._watchdog = Watchdog(self._mark)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.keep_only([])
        finally:
            self._watchdog.stop()

    def start(self, cell: Cell, log: Path) -> Child:
        """Start a worker for a cell. Raise CannotFork if the cell demands a fork and that is not safe."""
        self._watchdog.check()
        key = _key(cell)
        if cell.spec.isolation != "spawn" and cell.forkable and sys.platform == "linux":
            if key not in self._templates:
                self._templates[key] = self._start_template(key)
            if template := self._templates[key]:
                try:
                    return template.fork(self._next_mark(), log)
                except (OSError, EOFError):  # it was killed; a new one serves the rest
                    template.end()
                    del self._templates[key]
                    return self.start(cell, log)
        if cell.spec.isolation == "fork":
            raise CannotFork(f"forking is not safe for this cell here (see {self._log.name}); use --isolation auto")
        return spawn(key.python, "veribench.core.worker.main", _environment(key), self._next_mark(), log)

    def keep_only(self, cells: Iterable[Cell]) -> None:
        """End the templates that none of `cells` would use."""
        for key in self._templates.keys() - set(map(_key, cells)):
            if template := self._templates.pop(key):
                template.end()

    def _next_mark(self) -> str:
        """Return a unique mark for a child. It starts with the run's mark, by which the watchdog finds every child."""
        return f"{self._mark}.{next(self._serial)}."

    def _start_template(self, key: _TemplateKey) -> ForkTemplate | None:
        """Start a template and try a fork of it. Return None, and log why, if forking is not safe."""
        module = "veribench.core.worker.template"
        template = ForkTemplate(spawn(key.python, module, _environment(key), self._next_mark(), self._log))
        try:
            template.load(["veribench.core.harness", *key.imports])
            trial = template.fork(self._next_mark(), self._log, test_device=key.device)
            try:
                if not poll(trial.connection, TRIAL_FORK_TIMEOUT_S):
                    raise TimeoutError("a forked child hung")
                receive(trial.connection)
            finally:
                trial.end()
        except (OSError, EOFError, ValueError) as error:
            template.end()
            with self._log.open("a", encoding="utf-8") as log:
                print(f"Not forking for {', '.join(key.imports)}: {error!r}", file=log)
            return None
        return template
