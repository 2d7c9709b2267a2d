"""Build the command lines that measure a cell again."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veribench.core.analysis.gate.stored_runs import GateSettings
from veribench.core.analysis.gate.verdicts import CellVerdict, Comparison
from veribench.core.schema import Result, Spec
from veribench.core.schema.axes import AXIS_FLAGS, OPTIONAL_AXES, kind_of_device
from veribench.utils.config import registry
from veribench.utils.declaration import TORCH_DEVICES
from veribench.utils.models.file_kinds import LIVE_SUFFIX
from veribench.utils.options.flags import build_parser, flag_of, request_from_args
from veribench.utils.options.script_args import join_words
from veribench.utils.reports.private_paths import map_strings, without_folders

_FLAGS = {
    "most_users": "--concurrency",
    **{name: flag for name, flag in AXIS_FLAGS.items() if name in OPTIONAL_AXES},
}


def program_command(name: str) -> str:
    """Return the command for "benchmark" or "compare".

    It is the installed one if this process was started that way, and in the dashboard, whose reader may be anywhere.
    """
    if Path(sys.argv[0]).name.startswith(("veribench", "dashboard")):
        return {"benchmark": "veribench", "compare": "veribench-compare"}[name]
    return f"python {name}.py"


def reproduce_flags(result: Result, with_rounds: bool = True) -> list[str]:
    """Return the command-line arguments that measure the cell of `result` again."""
    rounds = ["--rounds", str(result.spec.rounds)] if with_rounds else []
    reference = ["--reference", result.spec.reference] if result.spec.reference else []
    return [*_what_to_measure(result), *reference, *rounds, *_how_to_measure(result.spec)]


def measuring_command(result: Result, output_dir: Path | None = None) -> str:
    """Return the command that measures the cell of `result` again, and stores the run in `output_dir`."""
    return f"{program_command('benchmark')} {join_words([*reproduce_flags(result), *output_dir_flags(output_dir)])}"


def output_dir_flags(folder: Path | None) -> list[str]:
    """Return the arguments that make a command store its results in `folder`."""
    return ["--output-dir", str(folder)] if folder else []


def _how_to_measure(spec: Spec, with_sample_count: bool = True) -> list[str]:
    """Return the arguments for all of a spec besides its main axes and its rounds."""
    words, defaults = list[str](), Spec()
    for name, flag in _FLAGS.items():
        if (value := getattr(spec, name)) != getattr(defaults, name):
            words += [flag, f"{value:g}" if isinstance(value, float) else str(value)]
    words += spec.as_flags()
    if spec.budget:
        words += ["--budget", *(f"{name}={limit:g}" for name, limit in spec.budget.items())]
    backend = registry().backends.get(spec.framework)
    if spec.server and backend and backend.server_option:
        words += [flag_of(backend.server_option), spec.server]
    if spec.data:
        words += ["--data", spec.data.path, *(["--max-samples", str(spec.data.samples)] if with_sample_count else [])]
    if spec.calibration and not spec.calibration.held_out:
        words += ["--calibration", spec.calibration.path]
    if (data := spec.data or spec.calibration) and data.columns:
        words += ["--columns", *(f"{role}={name}" for role, name in data.columns.items())]
    if spec.variant != "eager":
        words += ["--variant", spec.variant_source or spec.variant]
    settings = spec.model_dump(
        mode="json", include={"inputs", "batch_axis", "architecture", "kwargs", "rates"}, exclude_defaults=True
    )
    if spec.runtime:
        settings["runtime_options"] = {spec.options_name or "given": spec.runtime.to_dict()}
    for name, value in settings.items():
        words += ["--set", f"{name}={json.dumps(value)}"]
    if arguments := _param_arguments(spec) + spec.script_args:
        words += ["--script-args", join_words(arguments)]
    return words


def _what_to_measure(result: Result) -> list[str]:
    """Return the arguments that select the cell's model or script, framework, precision, device and batch."""
    spec = result.spec
    words = ["--script", spec.script] if spec.script else []
    if spec.source or not spec.script:
        words += ["--model", spec.source or result.model]
    if not spec.script:
        words += ["--framework", result.framework, "--use-case", result.use_case]
    if result.mode == "training":
        words += ["--mode", "training"]
    if result.precision != "native":
        words += ["--precision", result.precision]
    # Any other device was chosen by a server or a provider.
    backend = registry().backends.get(result.framework)
    if kind_of_device(result.device) in (backend.devices if backend else TORCH_DEVICES):
        words += ["--device", result.device]
    if result.batch_size is not None:
        words += ["--batch_size", str(result.batch_size)]
    return words


def config_text(result: Result, run_config: Mapping[str, Any], heading: str) -> str:
    """Return a YAML config that measures the cell again. A path in the home folder begins with `~`."""
    import yaml

    request = request_from_args(build_parser().parse_args([*reproduce_flags(result), *_latency_limit(run_config)]))
    settings = request.resolved()
    for name in ("downloads", "model"):  # The first came from the environment.
        settings.pop(name, None)
    settings = {"models": [{"model": result.spec.source, "name": result.model}]} | settings
    settings = map_strings(settings, lambda text: re.sub(rf"^{re.escape(str(Path.home()))}(?=[/\\])", "~", text))
    trust = "# It needs --trust-code, which no config can grant.\n" if result.spec.trust_code else ""
    return (
        f"# {heading}\n{trust}{yaml.safe_dump(settings, default_flow_style=None, sort_keys=False, allow_unicode=True)}"
    )


def tuning_command(result: Result, run_config: Mapping[str, Any]) -> str | None:
    """Return the command that searches all the ways to run the cell's model on its data, if one can."""
    spec = result.spec
    if spec.source.endswith(LIVE_SUFFIX) or not spec.data:
        return None
    searched = (
        "variant",
        "variant_source",
        "runtime",
        "options_name",
        "provider",
        "threads",
        "kv_cache",
        "flash_attention",
        "micro_batch",
    )
    job = spec.model_copy(update={name: Spec.model_fields[name].default for name in searched})
    words = ["--model", spec.reference or spec.source]
    if spec.reference in (None, spec.source):
        words += ["--use-case", result.use_case]
    else:  # How that model is built is not known here.
        job = job.model_copy(update={"architecture": None, "kwargs": {}, "params": {}})
    if batch_sizes := run_config.get("batch_size"):
        words += ["--batch_size", *map(str, batch_sizes)]
    words += [*_how_to_measure(job, with_sample_count=False), *_latency_limit(run_config), "--tune"]
    return f"{program_command('benchmark')} {join_words(words)}"


def _latency_limit(run_config: Mapping[str, Any]) -> list[str]:
    return ["--max-latency-ms", f"{limit:g}"] if (limit := run_config.get("max_latency_ms")) else []


def _param_arguments(spec: Spec) -> list[str]:
    """Return the workload's parameters as the arguments that --script-args takes."""
    words = []
    for name, value in spec.params.items():
        words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def _flags_without_budget(result: Result) -> list[str]:
    spec = result.spec.model_copy(update={"budget": None})
    return reproduce_flags(result.model_copy(update={"spec": spec}), with_rounds=False)


def add_settling_commands(comparison: Comparison, gate: GateSettings, output_dir: Path | None = None) -> None:
    """Give each inconclusive cell of a comparison of two stored runs the command that would settle it."""
    old, new = ({result.id: result for result in run.results} for run in comparison.runs or ())
    for cell in comparison.cells:
        if cell.verdict == "inconclusive":
            cell.settle = _settling_command(cell, old[cell.id], new[cell.id], gate, output_dir_flags(output_dir))


def _settling_command(cell: CellVerdict, before: Result, after: Result, gate: GateSettings, output: list[str]) -> str:
    """Return a command that would settle an inconclusive comparison of `before` and `after`.

    It takes live pairs if the two sides have different flags, or if no number of rounds would do. Otherwise, and for a
    capacity search, it takes more rounds.
    """
    if after.spec.find_capacity:
        words = [*reproduce_flags(after, with_rounds=False), "--rounds", str(2 * after.spec.rounds), *output]
        return f"{program_command('benchmark')} {join_words(words)}  # on each version"
    old, new = _flags_without_budget(before), _flags_without_budget(after)
    if len(old) == len(new):  # a saved baseline has the same files without their folders
        old = [b if a == without_folders(b) else a for a, b in zip(old, new, strict=True)]
    metric_flags = ["--metric", *gate.metrics] if gate.metrics else []
    if old == new and cell.rounds_to_settle:
        next_step = f"compare with {join_words(metric_flags)}" if metric_flags else "compare"
        command = (
            f"{program_command('benchmark')} {join_words([*new, '--rounds', str(cell.rounds_to_settle), *output])}"
        )
        return f"{command}  # on each version, then {next_step}"
    sides = [
        "--baseline",
        join_words(old),
        "--candidate",
        join_words(new),
        "--threshold",
        f"{gate.threshold:g}",
        *metric_flags,
        *output,
    ]
    advice = "  # add --python OLD_ENV, or the old file, to the baseline" if old == new else ""
    return f"{program_command('compare')} {join_words(sides)}{advice}"
