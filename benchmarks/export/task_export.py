"""Exports a task's model with the first of the runtime's writers whose result passes the checks."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from veribench.benchmarks.base.outputs import are_identical
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.export.raw_samples import RawSampleCheck
from veribench.benchmarks.export.usage_code import (
    ExportedModel,
    ExportWriter,
    UsageCheck,
    WriterNotApplicable,
    run_in_fresh_process,
    with_source_line,
)
from veribench.benchmarks.quality.dynamic_shapes import DynamicShapeModel, TaskRunner
from veribench.benchmarks.samples.reference_libraries import errors_by_sample
from veribench.benchmarks.task import Task
from veribench.benchmarks.task.parity import arrays_to_compare, parity_bound
from veribench.benchmarks.task.timed_texts import typical_inputs
from veribench.benchmarks.task.usage import ExportTarget, Usage
from veribench.core.common.errors import Failure, MachineError, SkipModel
from veribench.core.harness import Validator
from veribench.core.schema.replies import ExportReport
from veribench.core.worker.checks import ROW_ALLOWANCE
from veribench.core.worker.faults import describe_root_cause
from veribench.core.worker.runtime import Clock
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

JOINED_BATCHES = 3  # a graph whose batch size was fixed is tried on this many batches as one
MAX_ERROR_FROM_OTHER_ROWS = 1e-4  # a row's outputs may change by this much when other rows join its batch
TURNS = 8  # the benchmarked and the exported model are timed alternately, this many times each
TURN_S = 0.15


class BenchmarkedModel:
    """The model as a round runs it, which the export is compared with."""

    def __init__(self, harness: TaskRunner) -> None:
        self.harness = harness
        self._runtime = harness.runtime
        model = harness.load_model()
        transformed = harness.transform(model, harness.prepare_inputs())
        self._model = model if transformed is None else transformed
        self._infer = harness.inference_function(self._model)

    def __call__(self, rows: Arrays) -> list[np.ndarray]:
        """Return the outputs for a batch, as copies that a later call cannot overwrite."""
        with self._runtime.context():
            return [output.copy() for output in self._infer(rows)]

    def time_one_turn(self) -> list[float]:
        """Time the model on its usual inputs for one turn, and return the samples in ms."""
        inputs = self.harness.feed(self._model, typical_inputs(self.harness.task))
        with self._runtime.context():
            return _time_one_turn(self._runtime.clock(events=False), lambda: self.harness.run_step(self._model, inputs))


class OtherShape(NamedTuple):
    """Inputs of another batch size or length than was timed, with the original model's outputs for them."""

    inputs: Arrays
    expected: list[np.ndarray]


def export_task(harness: TaskRunner, writers: Sequence[ExportWriter], folder: Path) -> ExportReport:
    """Write the model with the first of these writers whose result passes the checks. Raise Failure if none does."""
    harness.task.require_no_assumptions()
    benchmarked, failures = BenchmarkedModel(harness), []
    for write in writers:
        try:
            return _finish_export(benchmarked, _guard_batch_size(write(folder), harness.task), folder)
        except WriterNotApplicable:
            continue
        except (MachineError, MemoryError, SkipModel):
            raise
        except Exception as error:  # An exporter or a tracer raises whatever the model's own code does.
            failures.append(str(error) if isinstance(error, Failure) else describe_root_cause(error))
            print(f"One method of exporting it failed: {failures[-1]}")
            _empty_folder(folder)
    raise Failure("; tried another way, ".join(dict.fromkeys(failures)))


def _empty_folder(folder: Path) -> None:
    """Remove what a failed writer left. Hidden files stay, since they lock the folder."""
    for path in folder.glob("[!.]*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _guard_batch_size(exported: ExportedModel, task: Task) -> ExportedModel:
    """Add a line that refuses other batch sizes, if the export must keep the one that was scored.

    Dynamic int8 scales each row by its neighbours, so its verdict holds only for that batch size.
    """
    axes = _batch_axes(task)
    if not (axes and task.export.requires_fixed_batch_size):
        return exported
    name, axis = next(iter(axes.items()))
    why = f"its quality was shown only for batches of {task.batch_size}"
    guard = f'    assert inputs[{name!r}].shape[{axis}] == {task.batch_size}, "{why}"'
    start = exported.lines.index("def run(inputs):") + 1
    return replace(
        exported,
        lines=[*exported.lines[:start], guard, *exported.lines[start:]],
        dynamic_axes={
            name: [n for n in indices if n != axes.get(name)] for name, indices in exported.dynamic_axes.items()
        },
        notes=[*exported.notes, f"The rows of a batch change each other's answers in dynamic int8, and {why}."],
    )


def _finish_export(benchmarked: BenchmarkedModel, exported: ExportedModel, folder: Path) -> ExportReport:
    """Write the labels and preprocessing beside the model, check and time it, and return what the model card says."""
    task = benchmarked.harness.task
    expected = benchmarked(task.inputs())
    task.export.write_labels(folder, {size for output in expected for size in output.shape})
    has_dynamic_batch = task.batch_axis in exported.dynamic_axes.get(task.variable_length_input, ())
    target = ExportTarget(folder, exported.dynamic_axes, None if has_dynamic_batch else task.batch_size)
    usage = task.export.write_usage(target)
    notes = [*exported.notes, *(usage.notes if usage else [])]
    report = ExportReport(axes=_describe_axes(task, exported), fixed=_fixed_axis_kinds(task, exported), notes=notes)
    report.checked += _check_export(benchmarked, exported, usage, expected, folder)
    report.benchmarked_ms, report.exported_ms = _time_side_by_side(benchmarked, exported, folder)
    report.lines = [
        *with_source_line(exported.lines, task.spec, for_model_card=True),
        "",
        *(usage.lines if usage else []),
    ]
    return report


def _check_export(
    benchmarked: BenchmarkedModel,
    exported: ExportedModel,
    usage: Usage | None,
    expected: list[np.ndarray],
    folder: Path,
) -> list[str]:
    """Run the model card's lines in a fresh process. Return what was checked, or raise Failure if they are wrong.

    `expected` are the benchmarked model's outputs for the timed inputs.
    """
    task = benchmarked.harness.task
    inputs, other = task.inputs(), _other_shape(task, exported)
    shapes_tried = [inputs, other.inputs] if other else [inputs]
    batches = list(shapes_tried)
    if exported.batch_was_made_dynamic:
        batches.append(_join_batches(task, [inputs] * JOINED_BATCHES))
    lines = with_source_line(exported.lines, task.spec, for_model_card=False)
    usage_checks = [UsageCheck({"case": exported.convert_inputs(batch)}, [], "run(case)") for batch in batches]
    raw_check = None
    # The lines for plain arrays are not run, since not every model takes the ones in their example.
    if usage and usage.input_kind != "arrays" and (encoder := task.data.raw_encoder()):
        raw_check = RawSampleCheck(task, usage, encoder)
        lines += usage.lines
        usage_checks += raw_check.usage_checks
    results = run_in_fresh_process(lines, folder, usage_checks)
    if not _is_repeatable(task, expected, benchmarked(inputs)):
        if exported.batch_was_made_dynamic:
            raise Failure("its outputs differ from call to call, so nothing shows that it takes another batch size")
        shapes = " and at ".join(map(_describe_shapes, shapes_tried))
        return [f"It runs at {shapes}. Its outputs differ from call to call, so they were not compared."]
    outputs = [list(map(np.asarray, result)) for result in results[: len(batches)]]
    checked = _check_outputs(task, exported, outputs, expected, other)
    if raw_check:
        with contextlib.chdir(folder), _lazy_scored_model(benchmarked.harness) as scored_model:
            checked += raw_check.judge(results[len(batches) :], scored_model)
    return checked


def _is_repeatable(task: Task, first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Return whether two calls agree. A GPU's last bits may differ, and a model may draw random numbers."""
    return are_identical(first, second) or errors_by_sample([second], [first]).max() <= parity_bound(task) / 4


def _check_outputs(
    task: Task,
    exported: ExportedModel,
    outputs: list[list[np.ndarray]],
    expected: list[np.ndarray],
    other: OtherShape | None,
) -> list[str]:
    """Check the export's outputs for the timed batch, for `other`, and for joined copies of the timed batch."""
    inputs, bound = task.inputs(), parity_bound(task)
    error = _require_close(task, outputs[0], expected, bound, "on the inputs that were timed")
    checked = [f"At {_describe_shapes(inputs)} its relative error against the timed model is {error:.2g}."]
    if exported.batch_was_made_dynamic and not task.spec.precision_info.scales_per_batch:
        beside_others, beside_copies = (
            [output.take(range(task.batch_size), task.batch_axis) for output in batch] for batch in outputs[1:]
        )
        _require_close(task, beside_others, beside_copies, MAX_ERROR_FROM_OTHER_ROWS, "beside other rows")
    if other:
        # A lossy model is as far from the original here as anywhere, and a wrong axis would be much farther.
        usual_error = 0.0
        if task.reference.is_needed:
            usual_error = _require_close(task, expected, task.reference.load_original()(inputs), np.inf, "")
        shapes = _describe_shapes(other.inputs)
        error = _require_close(
            task, outputs[1], other.expected, max(bound, ROW_ALLOWANCE * usual_error), f"at {shapes}"
        )
        checked.append(f"At {shapes} its relative error against the original is {error:.2g}.")
    return checked


@contextlib.contextmanager
def _lazy_scored_model(harness: TaskRunner) -> Iterator[Infer]:
    """Yield the model as it was scored, loaded at its first call. Only a lossy one is called, and loading is slow."""
    with contextlib.ExitStack() as stack:
        model = cache(lambda: stack.enter_context(DynamicShapeModel(harness, harness.task.has_variable_length)))
        yield lambda rows: model()(rows)


def _require_close(task: Task, actual: list[np.ndarray], expected: list[np.ndarray], bound: float, where: str) -> float:
    """Return the relative error between two sets of outputs. Raise Failure if it is above the bound."""
    if are_identical(actual, expected):
        return 0
    v = Validator(bound)
    if not v.expect_close("copy", *arrays_to_compare(task, actual, expected)):
        raise Failure(f"the copy is wrong {where}: {v.checks[0].detail}")
    return v.metrics["parity_relative_error"]


def _other_shape(task: Task, exported: ExportedModel) -> OtherShape | None:
    """Return inputs that use the export's dynamic axes, or None if it has none or the original takes no other shape."""
    original, timed = task.reference.load_original(), task.inputs()
    if exported.batch_was_made_dynamic:  # The original takes only its own batch size, so it is run once for each batch.
        available = islice(task.reference.parity_batches(task.data.batch_size), JOINED_BATCHES)
        batches = [timed, *islice(cycle(available), 1, JOINED_BATCHES)]
        outputs = zip(*map(original, batches), strict=True)
        return OtherShape(_join_batches(task, batches), [np.concatenate(parts, task.batch_axis) for parts in outputs])
    for shorten in (True, False):
        inputs = _resize_inputs(task, exported, shorten)
        if all(inputs[name].shape == rows.shape for name, rows in timed.items()):
            return None
        try:
            return OtherShape(inputs, original(inputs))
        except Exception as error:  # The model's own code may raise anything.
            print(f"The original does not take {_describe_shapes(inputs)}: {error}")
    return None


def _resize_inputs(task: Task, exported: ExportedModel, shorten: bool) -> Arrays:
    """Return the timed inputs with two more rows on a dynamic batch axis and, if `shorten`, shorter sequences."""
    inputs, batch_axes = task.inputs(), _batch_axes(task)
    for name, rows in list(inputs.items()):
        for axis in exported.dynamic_axes.get(name, ()):
            size = rows.shape[axis]
            if axis == batch_axes.get(name):
                inputs[name] = inputs[name].take(np.arange(size + 2) % size, axis)
            elif shorten and rows.ndim <= 3 and size > 2:
                inputs[name] = inputs[name].take([*range(size * 2 // 3 - 1), size - 1], axis)
    return inputs


def _batch_axes(task: Task) -> dict[str, int]:
    """Return the batch axis of each input that has one."""
    return {str(item.name): item.batch_axis for item in task.timed_inputs() if item.batch_axis is not None}


def _join_batches(task: Task, batches: list[Arrays]) -> Arrays:
    """Concatenate batches into one. An input without a batch axis is taken from the first."""
    axes = _batch_axes(task)
    return {
        name: np.concatenate([batch[name] for batch in batches], axes[name]) if name in axes else rows
        for name, rows in batches[0].items()
    }


def _describe_shapes(inputs: Arrays) -> str:
    return ", ".join(dict.fromkeys("x".join(map(str, rows.shape)) or "scalar" for rows in inputs.values()))


def _fixed_axis_kinds(task: Task, exported: ExportedModel) -> list[str]:
    """Return which of "batch" and "sequence" the export should have left dynamic, and did not."""
    hoped_for = []
    if not task.export.requires_fixed_batch_size:  # If it does, that is intended, and has a note of its own.
        hoped_for += [("batch", name, axis) for name, axis in _batch_axes(task).items()]
    hoped_for += [("sequence", TOKENS[0], 1) for item in task.timed_inputs() if item.name == TOKENS[0]]
    return list(
        dict.fromkeys(kind for kind, name, axis in hoped_for if axis not in exported.dynamic_axes.get(name, ()))
    )


def _describe_axes(task: Task, exported: ExportedModel) -> str:
    """Return the shapes that the export takes, in words, such as "pixels of batch x 3 x 224 x 224"."""
    descriptions = []
    for item in task.timed_inputs():
        sizes = [str(size) for size in item.shape or ()]
        for axis in set(exported.dynamic_axes.get(str(item.name), ())) & set(range(len(sizes))):
            sizes[axis] = "batch" if axis == item.batch_axis else "any"
        descriptions.append(f"{item.name} of {' x '.join(sizes) or 'one value'}")
    return "; ".join(descriptions)


def _time_side_by_side(benchmarked: BenchmarkedModel, exported: ExportedModel, folder: Path) -> tuple[float, float]:
    """Return the median latency in ms of the benchmarked model and of the exported one, timed in alternate turns."""
    task = benchmarked.harness.task
    namespace: dict[str, Any] = {}
    with contextlib.chdir(folder):
        exec(
            compile("\n".join(with_source_line(exported.lines, task.spec, for_model_card=False)), "model card", "exec"),
            namespace,
        )
        inputs = exported.convert_inputs(typical_inputs(task))
        turns = [
            (benchmarked.time_one_turn(), _time_one_turn(Clock(), lambda: namespace["run"](inputs)))
            for _ in range(TURNS)
        ]
    benchmarked_ms, exported_ms = (median(chain(*side)) for side in zip(*turns, strict=True))
    return benchmarked_ms, exported_ms


def _time_one_turn(clock: Clock, call: Callable[[], object]) -> list[float]:
    """Return samples in ms for `TURN_S`. The first call meets the other model's spinning threads, and is left out."""
    call()
    samples: list[float] = []
    until = time.perf_counter() + TURN_S
    while not samples or time.perf_counter() < until:
        started = clock.start()
        call()
        samples.append(clock.stop(started))
    return samples
