"""The Python API of Veribench. Its settings are named as in a config file.

from veribench import api

run = api.run(model="resnet18", framework=["pytorch", "onnx"], batch_size=[1, 4])
print(api.dataframe(run)[["framework", "batch_size", "throughput"]])
"""

import inspect
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.pytorch.live_objects import LiveObjects
from veribench.core.common.errors import UsageError
from veribench.core.common.files import user_path
from veribench.core.schema import Cell, Result, Run
from veribench.utils.commands.export import export_winners
from veribench.utils.commands.export_folder import plan_local_run
from veribench.utils.commands.run import run_and_export
from veribench.utils.config import registry
from veribench.utils.models.user_code import locate_code
from veribench.utils.options.flags import default_output_dir
from veribench.utils.options.merge import make_request
from veribench.utils.planning.backend import installed_backends
from veribench.utils.planning.plan import Plan
from veribench.utils.reports.files import flatten_result
from veribench.utils.reports.serving import describe_planned_traffic
from veribench.utils.reports.terminal import make_console, print_line
from veribench.utils.results import read_run
from veribench.utils.store.run_lookup import find_run

if TYPE_CHECKING:
    import pandas

__all__ = ["Cell", "Result", "Run", "UsageError", "dataframe", "export", "load", "plan", "run"]


def plan(config: str | Path | None = None, **settings: Any) -> list[Cell]:
    """Return the cells that `run` would measure, without measuring or writing anything.

    A cell that would be skipped has the reason in its `skip`.
    """
    with tempfile.TemporaryDirectory() as scratch:
        return _make_plan(config, settings, Path(scratch), _results_dir(None), dry_run=True).cells


def run(
    config: str | Path | None = None, *, output_dir: str | Path | None = None, progress: bool = False, **settings: Any
) -> Run:
    """Measure the models, store the run as benchmark.py does, and return it.

    `config` is a config file, and `settings` override its keys. `progress` prints the progress to standard error.

    A cell that fails is a result, not an exception. UsageError is raised for a bad setting, and if `export` was given
    and some cell passed, but a model could not be exported.
    """
    console = make_console(stderr=True)
    console.quiet = not progress

    def print_traffic(planned: Plan) -> None:
        for line in describe_planned_traffic(planned.cells):
            print_line(console, line)

    results_dir = _results_dir(output_dir)
    with tempfile.TemporaryDirectory() as scratch:
        planned = _make_plan(config, settings, Path(scratch), results_dir, dry_run=False)
        outcome = run_and_export(
            [planned], results_dir, installed_backends(), progress=console, results=console, on_start=print_traffic
        )
    if outcome.interrupt:
        raise outcome.interrupt
    (stored,) = outcome.runs
    # If no cell passed, the results already say why nothing was exported.
    if outcome.export_refusal and (stored.tuning or any(result.status == "PASS" for result in stored.results)):
        raise outcome.export_refusal
    return stored


def export(run: Run, folder: str | Path, *, output_dir: str | Path | None = None) -> None:
    """Export each model's winner to the folder, as `--report RUN --export DIR` does.

    Raise UsageError if some model has no cell that may be exported.
    """
    console = make_console(stderr=True)
    console.quiet = True
    export_winners(run, str(folder), _results_dir(output_dir), installed_backends(), console)


def load(name: str | Path = "last", *, output_dir: str | Path | None = None) -> Run:
    """Return a stored run, given its path, its id, its tag, `last` or `previous`."""
    return read_run(find_run(str(name), _results_dir(output_dir)))


def dataframe(run: Run) -> "pandas.DataFrame":
    """Return a DataFrame with one row for each result, and the columns of the run's CSV file."""
    import pandas

    return pandas.DataFrame(map(flatten_result, run.results))


def _notebook_html(run: Run) -> str:
    # These are slow to import.
    from veribench.utils.reports.html_page import as_fragment
    from veribench.utils.reports.run_report import run_report

    return as_fragment(run_report(run))


Run._repr_html_ = _notebook_html  # type: ignore[attr-defined]


def _results_dir(output_dir: str | Path | None) -> Path:
    return user_path(output_dir or default_output_dir())


def _make_plan(
    config: str | Path | None, settings: dict[str, Any], scratch: Path, output_dir: Path, dry_run: bool
) -> Plan:
    """Plan a run on this machine. Models and tensors in `settings` are saved to `scratch`, for the workers."""
    objects = LiveObjects(scratch)
    fields = _as_config_value(objects.settings(settings)) | {"trusted_files": objects.models}
    request = make_request(fields, user_path(config) if config else None)
    if request.executor != "local":
        raise UsageError("the API measures on this machine. For Slurm, use benchmark.py.")
    for cause in registry().broken_backends.values():
        warnings.warn(cause, stacklevel=3)
    planned = plan_local_run(request, installed_backends(), output_dir, dry_run)
    for gpu in planned.system.unused_gpus:
        warnings.warn(f"GPU not used. {gpu}", stacklevel=3)
    for note in planned.tuning.notes if planned.tuning else ():
        warnings.warn(note, stacklevel=3)
    return planned


def _as_config_value(value: Any) -> Any:
    """Convert paths to text, and each class or function to the name by which a worker imports it."""
    if isinstance(value, dict):
        return {key: _as_config_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_config_value, value))
    if inspect.isclass(value) or inspect.isfunction(value):
        module = inspect.getmodule(value)
        file = getattr(module, "__file__", None)
        if not module or not file or "<" in value.__qualname__:
            raise UsageError(f"a worker cannot import {value.__qualname__}. Define it at the top level of a .py file.")
        importable = module.__package__ and locate_code(f"{module.__name__}:{value.__qualname__}")
        return importable or f"{Path(file).absolute()}:{value.__qualname__}"
    return str(value) if isinstance(value, Path) else value
