"""Ships a task's model in the best way that passes its checks."""

import contextlib
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.scoring.on_data import Infer
from veribench.benchmarks.shipping.lines import run_afresh, whole
from veribench.benchmarks.shipping.preprocessing import write_preprocessing
from veribench.benchmarks.shipping.way import Way, Write
from veribench.benchmarks.tasks.state import Arrays
from veribench.benchmarks.tasks.task import Task
from veribench.benchmarks.tasks.unknown_answers import are_same
from veribench.core.errors import Failure, MachineTrouble
from veribench.core.harness import Validator
from veribench.core.measure.checks import ROW_ALLOWANCE
from veribench.core.measure.faults import real_cause
from veribench.core.precision import PRECISIONS, meaning
from veribench.core.shipment import Shipment
from veribench.utils.catalog.data_inputs import TOKENS

import numpy as np

if TYPE_CHECKING:
    from veribench.benchmarks.tasks.harness import TaskHarness

TURNS = 8
TURN_S = 0.15


def ship_task(harness: "TaskHarness", ways: Sequence[Write], folder: Path) -> Shipment:
    runtime, model = harness.runtime, harness.load_model()
    if (transformed := harness.transform(model, harness.prepare_inputs())) is not None:
        model = transformed
    inference = harness.inference(model)

    def timed(rows: Arrays) -> list[np.ndarray]:
        with runtime.context():
            return [output.copy() for output in inference(rows)]

    refusals = []
    for write in ways:
        try:
            shipment = _shipped(harness.task, timed, write(folder), folder)
        except (MachineTrouble, MemoryError):
            raise
        except Exception as error:  # an exporter or a tracer raises whatever the model's own code does
            refusals.append(str(error) if isinstance(error, Failure) else real_cause(error))
            print(f"A way of shipping it failed: {refusals[-1]}")
            shutil.rmtree(folder)
            folder.mkdir()
        else:
            return shipment
    raise Failure(refusals[-1])


def _shipped(task: Task, timed: Infer, way: Way, folder: Path) -> Shipment:
    example, inputs = write_preprocessing(task, way, folder), task.inputs()
    shipment = Shipment(axes=_axes_in_words(task, way), fixed=_still_fixed(task, way), notes=list(way.notes))
    other = _other_shape(task, way)
    loading = whole(way.lines, task.spec, for_the_card=False)
    # Ones are no input that every model takes.
    using = [*example, "outputs = run(inputs)"] if example else []
    tried = [] if any("np.ones(" in line for line in example) else using
    outputs = run_afresh([*loading, *tried], folder, [way.fed(rows) for rows in (inputs, *other[:1])])
    bound = (
        PRECISIONS["int8"].parity_bound
        if task.spec.precision == "native"
        else meaning(task.spec.precision).parity_bound
    )
    if are_same(wanted := timed(inputs), timed(inputs)):
        error = _error(task, outputs[0], wanted, bound, "on the inputs that were timed")
        shipment.checked.append(
            f"At {_shapes(inputs)} it gives the timed model's outputs (relative error {error:.2g})."
        )
        if other:
            # A lossy model is as far from the original here as anywhere, and a wrong axis would be much farther.
            usual = _error(task, wanted, task.original_outputs()(inputs), np.inf, "") if task.needs_a_reference else 0
            error = _error(task, outputs[1], other[1], max(bound, ROW_ALLOWANCE * usual), f"at {_shapes(other[0])}")
            shipment.checked.append(f"At {_shapes(other[0])} its relative error against the original is {error:.2g}.")
    else:
        shapes = " and at ".join(map(_shapes, (inputs, *other[:1])))
        shipment.checked.append(
            f"It runs at {shapes}. Its outputs differ from call to call, so they were not compared."
        )
    names: dict[str, Any] = {}
    with contextlib.chdir(folder):
        exec(compile("\n".join(loading), "the card", "exec"), names)
        fed = way.fed(inputs)
        shipment.timed_ms, shipment.shipped_ms = _in_turn(lambda: timed(inputs), lambda: names["run"](fed))
    shipment.lines = [*whole(way.lines, task.spec, for_the_card=True), "", *using]
    return shipment


def _error(task: Task, got: list[np.ndarray], wanted: list[np.ndarray], bound: float, where: str) -> float:
    if are_same(got, wanted):
        return 0
    v = Validator(bound)
    if not v.expect_close("copy", task.for_parity(got), task.for_parity(wanted)):
        raise Failure(f"the copy is wrong {where}: {v.checks[0].detail}")
    return v.metrics["parity_relative_error"]


def _other_shape(task: Task, way: Way) -> tuple[Arrays, list[np.ndarray]] | tuple[()]:
    """Inputs of another batch size and length, with the original's outputs for them."""
    batch_axes, original = {each.name: each.batch_axis for each in task.timed_inputs()}, task.original_outputs()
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
            return inputs, _by_the_original(task, original, inputs, way)
        except Exception as error:
            print(f"The original does not take {_shapes(inputs)}: {error}")
    return ()


def _by_the_original(task: Task, original: Infer, inputs: Arrays, way: Way) -> list[np.ndarray]:
    if not way.was_fixed:
        return original(inputs)
    rows = np.arange(task.batch_size + 2) % task.batch_size  # the original takes only its own batch
    return [output.take(rows, task.batch_axis) for output in original(task.inputs())]


def _shapes(inputs: Arrays) -> str:
    return ", ".join(dict.fromkeys("x".join(map(str, rows.shape)) or "scalar" for rows in inputs.values()))


def _still_fixed(task: Task, way: Way) -> list[str]:
    wanted = [("batch", each.name, each.batch_axis) for each in task.timed_inputs() if each.batch_axis is not None]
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


def _in_turn(first: Callable[[], object], second: Callable[[], object]) -> tuple[float, float]:
    """Each one's median in ms. The first call of a turn meets the other's spinning threads, and is left out."""
    samples: tuple[list[float], list[float]] = ([], [])
    for _ in range(TURNS):
        for call, taken in zip((first, second), samples, strict=True):
            call()
            until = time.perf_counter() + TURN_S
            while True:
                started = time.perf_counter()
                call()
                taken.append(1000 * (time.perf_counter() - started))
                if time.perf_counter() > until:
                    break
    return median(samples[0]), median(samples[1])
