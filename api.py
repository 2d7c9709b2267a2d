"""Veribench for Python programs. Settings are named as in a config file.

from veribench import api

run = api.run(model="resnet18", framework=["pytorch", "onnx"], batch_size=[1, 4])
print(api.dataframe(run)[["framework", "batch_size", "throughput"]])
"""

import inspect
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.backends import BACKENDS
from veribench.benchmarks.pytorch.live_objects import LiveObjects
from veribench.core.common.errors import NotExported, UsageError
from veribench.core.common.files import user_path
from veribench.core.schema import Cell, Result, Run
from veribench.utils.commands.execute import check_budgets_applied, execute
from veribench.utils.commands.export import export_as_planned, export_winners
from veribench.utils.commands.export_folder import plan_with_a_safe_export
from veribench.utils.commands.recorder import RunStore
from veribench.utils.config import registry
from veribench.utils.models.user_code import locate_code
from veribench.utils.options.flags import default_output_dir
from veribench.utils.options.merge import make_request
from veribench.utils.planning.outlook import learn_from_the_history
from veribench.utils.planning.plan import Plan
from veribench.utils.reports.files import flat
from veribench.utils.reports.serving import traffic_outlook
from veribench.utils.reports.terminal import make_console, say
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

if TYPE_CHECKING:
    import pandas

__all__ = ["Cell", "Result", "Run", "UsageError", "dataframe", "export", "load", "plan", "run"]


def plan(config: str | Path | None = None, **settings: Any) -> list[Cell]:
    """The cells that `run` would measure. A cell's `skip` says why it would not. Nothing is written."""
    with tempfile.TemporaryDirectory() as folder:
        return _plan(config, settings, Path(folder), _folder(None), dry_run=True).cells


def run(
    config: str | Path | None = None, *, output_dir: str | Path | None = None, progress: bool = False, **settings: Any
) -> Run:
    """Measure, and store the run as benchmark.py does. A cell that fails is a result, not an exception."""
    console = make_console(stderr=True)
    console.quiet = not progress
    with tempfile.TemporaryDirectory() as folder:
        made = _plan(config, settings, Path(folder), _folder(output_dir), dry_run=False)
        learn_from_the_history(made.cells, made.system.machine, _folder(output_dir))
        store = RunStore.create(_folder(output_dir), made)
        for line in traffic_outlook(store.run.pending):
            say(console, line)
        execute(store, console)
        check_budgets_applied(store.run)
        if store.run.export_pending:
            try:
                export_as_planned(store, BACKENDS, console)
            except NotExported:
                if any(result.status == "PASS" for result in store.run.results):  # or else the results tell of it
                    raise
    return store.run


def export(run: Run, folder: str | Path, *, output_dir: str | Path | None = None) -> None:
    """Write the run's winner there, as --report RUN --export DIR does. Raise UsageError if no cell may be shipped."""
    console = make_console(stderr=True)
    console.quiet = True
    export_winners(run, str(folder), _folder(output_dir), BACKENDS, console)


def load(name: str | Path = "last", *, output_dir: str | Path | None = None) -> Run:
    """A stored run, by its path, its id, its tag, `last` or `previous`."""
    return read_run(find_run(str(name), _folder(output_dir)))


def dataframe(run: Run) -> "pandas.DataFrame":
    """One row for each result, with the columns of the CSV file."""
    import pandas

    return pandas.DataFrame(map(flat, run.results))


def _for_a_notebook(run: Run) -> str:
    from veribench.utils.reports.html_page import as_fragment  # slow to import

    return as_fragment(run)


Run._repr_html_ = _for_a_notebook  # type: ignore[attr-defined]


def _folder(output_dir: str | Path | None) -> Path:
    return user_path(output_dir or default_output_dir())


def _plan(config: str | Path | None, settings: dict[str, Any], scratch: Path, output_dir: Path, dry_run: bool) -> Plan:
    objects = LiveObjects(scratch)
    fields = _plain(objects.settings(settings)) | {"trusted_files": objects.models}
    request = make_request(fields, user_path(config) if config else None)
    if request.executor != "local":
        raise UsageError("the API measures on this machine. For Slurm, use benchmark.py.")
    for cause in registry().broken_backends.values():
        warnings.warn(cause, stacklevel=3)
    made = plan_with_a_safe_export(request, BACKENDS, output_dir, dry_run)
    for gpu in made.system.unused_gpus:
        warnings.warn(f"GPU not used. {gpu}", stacklevel=3)
    return made


def _plain(value: Any) -> Any:
    """Paths become text, and a class or function becomes the name by which a worker imports it."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if inspect.isclass(value) or inspect.isfunction(value):
        module = inspect.getmodule(value)
        file = getattr(module, "__file__", None)
        if not module or not file or "<" in value.__qualname__:
            raise UsageError(f"a worker cannot import {value.__qualname__}. Define it at the top level of a .py file.")
        importable = module.__package__ and locate_code(f"{module.__name__}:{value.__qualname__}")
        return importable or f"{Path(file).absolute()}:{value.__qualname__}"
    return str(value) if isinstance(value, Path) else value
