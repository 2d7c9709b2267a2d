"""Ships a task's model in the best way that passes its checks."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.export.preprocessing import write_preprocessing
from veribench.benchmarks.export.raw_samples import RawSampleCheck
from veribench.benchmarks.export.usage_code import NotThisWay, Trial, Way, Write, run_afresh, whole
from veribench.benchmarks.quality.any_shape import AnyShapeModel
from veribench.benchmarks.samples.reference_libraries import errors_by_sample
from veribench.benchmarks.workloads.task import Task
from veribench.benchmarks.workloads.unknown_answers import are_same
from veribench.core.common.errors import Failure, MachineTrouble, Unavailable
from veribench.core.harness import Validator
from veribench.core.schema.replies import Shipment
from veribench.core.worker.checks import ROW_ALLOWANCE
from veribench.core.worker.faults import real_cause
from veribench.core.worker.runtime import Clock
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.task_harness import TaskHarness

JOINED = 3  # batches, to try a graph whose batch was fixed
UNCHANGED = 1e-4
TURNS = 8
TURN_S = 0.15


def ship_task(harness: "TaskHarness", ways: Sequence[Write], folder: Path) -> Shipment:
    """Write the model in the first of these ways whose checks pass. Raise Failure if none does."""
    harness.task.refuse_guesses()
    runtime, model = harness.runtime, harness.load_model()
    if (transformed := harness.transform(model, harness.prepare_inputs())) is not None:
        model = transformed
    inference = harness.inference(model)

    def timed(rows: Arrays) -> list[np.ndarray]:
        with runtime.context():
            return [output.copy() for output in inference(rows)]

    def time_a_turn() -> list[float]:
        fed = harness.feed(model, harness.task.inputs())
        with runtime.context():
            return _turn(runtime.clock(events=False), lambda: harness.run_step(model, fed))

    refusals = []
    for write in ways:
        try:
            shipment = _shipped(harness, timed, time_a_turn, _at_its_proven_batch(write(folder), harness.task), folder)
        except NotThisWay:
            continue
        except (MachineTrouble, MemoryError, Unavailable):
            raise
        except Exception as error:  # an exporter or a tracer raises whatever the model's own code does
            refusals.append(str(error) if isinstance(error, Failure) else real_cause(error))
            print(f"A way of shipping it failed: {refusals[-1]}")
            for path in folder.glob("[!.]*"):  # the hidden ones lock the folder
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        else:
            return shipment
    raise Failure("; tried another way, ".join(dict.fromkeys(refusals)))


def _at_its_proven_batch(way: Way, task: Task) -> Way:
    """Dynamic int8 scales each row by its neighbours, so its verdict holds only for the batch size that was scored."""
    axes = {str(each.name): each.batch_axis for each in task.timed_inputs() if each.batch_axis is not None}
    if not (axes and task.keeps_its_batch_size):
        return way
    (name, axis), *_ = axes.items()
    why = f"its quality was shown only for batches of {task.batch_size}"
    guard = f'    assert inputs[{name!r}].shape[{axis}] == {task.batch_size}, "{why}"'
    start = way.lines.index("def run(inputs):") + 1
    return replace(
        way,
        lines=[*way.lines[:start], guard, *way.lines[start:]],
        open_axes={name: [n for n in free if n != axes.get(name)] for name, free in way.open_axes.items()},
        notes=[*way.notes, f"The rows of a batch change each other's answers in dynamic int8, and {why}."],
    )


def _shipped(
    harness: "TaskHarness", timed: Infer, time_a_turn: Callable[[], list[float]], way: Way, folder: Path
) -> Shipment:
    task = harness.task
    wanted = timed(inputs := task.inputs())
    usage = write_preprocessing(task, way, folder, {size for output in wanted for size in output.shape})
    notes = [*way.notes, *(usage.notes if usage else [])]
    shipment = Shipment(axes=_axes_in_words(task, way), fixed=_still_fixed(task, way), notes=notes)
    other, loading = _other_shape(task, way), whole(way.lines, task.spec, for_the_card=False)
    cases = [inputs, *other[:1], *([_joined(task, [inputs] * JOINED)] if way.was_fixed else [])]
    trials = [Trial({"case": way.fed(case)}, [], "run(case)") for case in cases]
    # Ones, which stand in for the reader's arrays, are no input that every model takes.
    encoder = task.raw_encoder() if usage and usage.takes != "arrays" else None
    raw = RawSampleCheck(task, usage, encoder) if usage and encoder else None
    results = run_afresh(
        [*loading, *(usage.lines if usage and raw else [])], folder, trials + (raw.trials if raw else [])
    )
    outputs, bound = [list(map(np.asarray, each)) for each in results[: len(cases)]], task.parity_bound
    again = timed(inputs)  # a GPU's last bits may differ from call to call, and a model may draw random numbers
    if are_same(wanted, again) or errors_by_sample([again], [wanted]).max() <= bound / 4:
        error = _error(task, outputs[0], wanted, bound, "on the inputs that were timed")
        shipment.checked.append(f"At {_shapes(inputs)} its relative error against the timed model is {error:.2g}.")
        if way.was_fixed and task.spec.precision != "int8_dynamic":  # which scales each row by its neighbours
            first_rows = ([each.take(range(task.batch_size), task.batch_axis) for each in case] for case in outputs[1:])
            _error(task, next(first_rows), next(first_rows), UNCHANGED, "beside other rows")
        if other:
            # A lossy model is as far from the original here as anywhere, and a wrong axis would be much farther.
            usual = _error(task, wanted, task.original_outputs()(inputs), np.inf, "") if task.needs_a_reference else 0
            error = _error(task, outputs[1], other[1], max(bound, ROW_ALLOWANCE * usual), f"at {_shapes(other[0])}")
            shipment.checked.append(f"At {_shapes(other[0])} its relative error against the original is {error:.2g}.")
        if raw:
            with contextlib.chdir(folder), _made_when_needed(harness) as scored:
                shipment.checked += raw.judge(results[len(cases) :], scored)
    elif way.was_fixed:
        raise Failure("its outputs differ from call to call, so nothing shows that it takes another batch size")
    else:
        shapes = " and at ".join(map(_shapes, (inputs, *other[:1])))
        shipment.checked.append(
            f"It runs at {shapes}. Its outputs differ from call to call, so they were not compared."
        )
    names: dict[str, Any] = {}
    with contextlib.chdir(folder):
        exec(compile("\n".join(loading), "the card", "exec"), names)
        fed = way.fed(inputs)
        turns = [(time_a_turn(), _turn(Clock(), lambda: names["run"](fed))) for _ in range(TURNS)]
    shipment.timed_ms, shipment.shipped_ms = (median(chain(*side)) for side in zip(*turns, strict=True))
    shipment.lines = [*whole(way.lines, task.spec, for_the_card=True), "", *(usage.lines if usage else [])]
    return shipment


@contextlib.contextmanager
def _made_when_needed(harness: "TaskHarness") -> Iterator[Infer]:
    """Yield the model as it was scored. Only a lossy one is ever called, and making it can take long."""
    with contextlib.ExitStack() as stack:
        model = cache(lambda: stack.enter_context(AnyShapeModel(harness, harness.task.takes_any_length)))
        yield lambda rows: model()(rows)


def _error(task: Task, got: list[np.ndarray], wanted: list[np.ndarray], bound: float, where: str) -> float:
    if are_same(got, wanted):
        return 0
    v = Validator(bound)
    if not v.expect_close("copy", *task.to_compare(got, wanted)):
        raise Failure(f"the copy is wrong {where}: {v.checks[0].detail}")
    return v.metrics["parity_relative_error"]


def _other_shape(task: Task, way: Way) -> tuple[Arrays, list[np.ndarray]] | tuple[()]:
    """Inputs of another batch size and length, with the original's outputs for them."""
    batch_axes, original = {each.name: each.batch_axis for each in task.timed_inputs()}, task.original_outputs()
    if way.was_fixed:  # the original takes only its own batch
        batches = [task.inputs(), *islice(cycle(islice(task.many_inputs(), JOINED)), 1, JOINED)]
        outputs = zip(*map(original, batches), strict=True)
        return _joined(task, batches), [np.concatenate(each, task.batch_axis) for each in outputs]
    for lengths_too in (True, False):
        inputs = dict(timed := task.inputs())
        for name, rows in timed.items():
            for axis in way.open_axes.get(name, ()):
                size = rows.shape[axis]
                if axis == batch_axes[name]:
                    inputs[name] = inputs[name].take(np.arange(size + 2) % size, axis)
                elif lengths_too and rows.ndim <= 3 and size > 2:
                    inputs[name] = inputs[name].take([*range(size * 2 // 3 - 1), size - 1], axis)
        if all(inputs[name].shape == rows.shape for name, rows in timed.items()):
            return ()
        try:
            return inputs, original(inputs)
        except Exception as error:
            print(f"The original does not take {_shapes(inputs)}: {error}")
    return ()


def _joined(task: Task, batches: list[Arrays]) -> Arrays:
    axes = {each.name: each.batch_axis for each in task.timed_inputs()}
    return {
        name: rows if (axis := axes[name]) is None else np.concatenate([batch[name] for batch in batches], axis)
        for name, rows in batches[0].items()
    }


def _shapes(inputs: Arrays) -> str:
    return ", ".join(dict.fromkeys("x".join(map(str, rows.shape)) or "scalar" for rows in inputs.values()))


def _still_fixed(task: Task, way: Way) -> list[str]:
    wanted = [("batch", each.name, each.batch_axis) for each in task.timed_inputs() if each.batch_axis is not None]
    wanted = [] if task.keeps_its_batch_size else wanted  # which is meant, and has a note of its own
    wanted += [("sequence", each.name, 1) for each in task.timed_inputs() if each.name == TOKENS[0]]
    return list(dict.fromkeys(kind for kind, name, axis in wanted if axis not in way.open_axes.get(name or "", ())))


def _axes_in_words(task: Task, way: Way) -> str:
    def shape(each: Any) -> str:
        free = way.open_axes.get(each.name, ())
        sizes = (
            ("batch" if n == each.batch_axis else "any") if n in free else str(size)
            for n, size in enumerate(each.shape)
        )
        return f"{each.name} of {' x '.join(sizes) or 'one value'}"

    return "; ".join(map(shape, task.timed_inputs()))


def _turn(clock: Clock, call: Callable[[], object]) -> list[float]:
    """Samples in ms. The first call meets the other side's spinning threads, and is left out."""
    call()
    samples: list[float] = []
    until = time.perf_counter() + TURN_S
    while not samples or time.perf_counter() < until:
        started = clock.start()
        call()
        samples.append(clock.stop(started))
    return samples
