"""Refuses an option that applies to no cell. It is the user's mistake, and must not be ignored in silence."""

from collections.abc import Iterator, Sequence

from veribench.core.common.errors import UsageError, did_you_mean
from veribench.core.common.precision import precision_named
from veribench.core.schema import RECIPE_KEYS
from veribench.core.schema.axes import DEFAULTS, LOAD_AXES
from veribench.core.schema.options import OPT_IN_KEYS
from veribench.utils.config import registry
from veribench.utils.options.flags import flag_of
from veribench.utils.options.request import Entry, Request
from veribench.utils.options.script_args import parse_params
from veribench.utils.planning.cells import PLAIN_AXES, SCRIPT_OPTIONS, Grid, times_own_lengths
from veribench.utils.planning.models import SELECTING_AXES, PlannedModel, Setup, needs_calibration

# A refused model counts as using these, so that its own error is the one that the user sees.
MODEL_OPTIONS = (
    "shape",
    "inputs",
    "batch_axis",
    "architecture",
    "kwargs",
    "data",
    "calibration",
    "columns",
    "batching",
)
# These fields of an entry and of the request apply only to some cells.
ENTRY_OPTIONS = ("variant", *PLAIN_AXES, *LOAD_AXES, "batch_size", *MODEL_OPTIONS)
REQUEST_OPTIONS = (*OPT_IN_KEYS, "llama_server", "comfyui")
ADVICE_BY_FLAG = {
    **dict.fromkeys(["--concurrency", "--find-capacity"], " It needs --server, a GGUF file or an Ollama model."),
    **dict.fromkeys(["--kv_cache", "--flash_attention", "--micro_batch", "--server-args"], " It needs a GGUF file."),
    "--batching": " It needs texts or audio as --data, and no --seq_len or --shape. Text generation does not have it.",
}


def refuse_unused_options(
    request: Request, entries: Sequence[Entry], models: Sequence[PlannedModel], grids: Sequence[Grid]
) -> None:
    """Raise UsageError if the user gave an option, or a word of --script-args, that no cell uses."""
    _check_quality_options(request, grids)
    used = _used_options(models, grids)
    given = {name for name in REQUEST_OPTIONS if getattr(request, name) not in (None, False)}
    given |= {name for entry in entries for name in ENTRY_OPTIONS if _is_given(entry, name)}
    option_sets = {f"runtime_options.{name}" for entry in entries for name in entry.runtime_options}
    unused = [
        f"{flag_of(axis)} {value}"
        for axis in SELECTING_AXES
        for value in set(getattr(request, axis)) - {grid.fixed[axis] for grid in grids}
    ]
    unused += [*map(flag_of, sorted(given - used)), *sorted(option_sets - used)]
    if unused:
        raise UsageError(f"{unused[0]} applies to no cell of this matrix.{ADVICE_BY_FLAG.get(unused[0], '')}")
    _check_script_args(models)


def _is_given(entry: Entry, name: str) -> bool:
    """Return whether the entry sets an option to more than its default.

    A default such as `eager` is true of every cell. Any precision counts, since fp32 is not true of a server.
    """
    values = getattr(entry, name)
    return (bool(values) or values == 0) and (name == "precision" or values != [DEFAULTS.get(name)])


def _used_options(models: Sequence[PlannedModel], grids: Sequence[Grid]) -> set[str]:
    used = {name for model in models for setup in model.setups for name in _options_of_setup(model, setup)}
    if any(model.script for model in models):
        used |= SCRIPT_OPTIONS
    if any(grid.error for grid in grids):
        used.update(MODEL_OPTIONS)
    return used


def _options_of_setup(model: PlannedModel, setup: Setup) -> Iterator[str]:
    entry = model.entry
    yield from setup.options
    if set(entry.batch_size) == set(setup.workload.cpu.batch_sizes[:1]):
        yield "batch_size"  # A backend without that axis runs at this one size.
    if times_own_lengths(entry, setup):
        yield "batching"
    if setup.workload.data and (entry.data or entry.calibration):
        yield from ("data", "columns")
        if needs_calibration(model):
            yield "calibration"
    for name, runtime in entry.runtime_options.items():
        keys = runtime.model_fields_set
        is_a_recipe = keys and keys <= set(RECIPE_KEYS)
        has_int8 = any(precision_named(precision).compute == "int8" for precision in entry.precision)
        if keys <= setup.options and (has_int8 or not is_a_recipe):
            yield f"runtime_options.{name}"


def _check_quality_options(request: Request, grids: Sequence[Grid]) -> None:
    has_data = [bool(grid.fixed.get("data")) for grid in grids if not grid.error]
    for name in ("max_samples", "max_quality_loss"):
        if getattr(request, name) is not None and not any(has_data) and not any(grid.error for grid in grids):
            raise UsageError(f"{flag_of(name)} applies only with --data, and to a workload that is scored.")
    if request.parity_bound and all(has_data):
        raise UsageError("--parity-bound does not apply beside --data. There, --max-quality-loss takes its place.")


def _check_script_args(models: Sequence[PlannedModel]) -> None:
    """Raise UsageError if a word of --script-args is taken by none of the workloads that it was given to."""
    leftovers: dict[tuple[str, ...], list[str]] = {}
    known_flags: set[str] = set()
    for model in models:
        for setup in model.setups:
            params, words = setup.workload.backend_params(setup.framework), model.entry.script_args
            known_flags |= {f"--{name}" for name in params}
            leftovers[tuple(words)] = parse_params(leftovers.get(tuple(words), words), params)[1]
    leftover = next((words[0] for words in leftovers.values() if words), None)
    if leftover is None:
        return
    flag, flags = leftover.partition("=")[0], sorted(known_flags)
    use_cases = [name for name, workload in registry().workloads.items() if flag.removeprefix("--") in workload.params]
    if use_cases:
        raise UsageError(
            f"{flag} applies to no workload of this matrix. It is for --use-case {' or '.join(use_cases)}."
        )
    hint = did_you_mean(flag, flags) or (f" They take: {', '.join(flags)}." if flags else "")
    raise UsageError(f"--script-args {flag} applies to no workload of this matrix.{hint}")
