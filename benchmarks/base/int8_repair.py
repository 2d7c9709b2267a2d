"""Finds the layers that cause int8's error, by running the quantized graph with only some of its quantizers on.

The quantizers are halved again and again, and only the half with the larger error is followed. So a few harmful ones
among a hundred are found in a few dozen runs.
"""

import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Protocol

from veribench.benchmarks.base.state import Arrays, Infer
from veribench.core.analysis.quality.output_parts import find_splits, split_into_parts
from veribench.core.schema.tuning import RepairStep

import numpy as np

MIN_BATCHES, SECONDS_PER_RUN = 4, 0.4  # of the calibration data, on which the error is measured
STEADY = 1e-6  # An output whose variance is a smaller share of its square is judged against that share.
STEP_GAIN = 0.75  # a step must leave at most this share of the error of the step before it
SPARE = 4  # The search goes on until the error is this many times below what is wanted, in case that is not enough.

Quantizers = tuple[str, ...]


class QuantizedGraph(Protocol):
    """An int8 model whose quantizers can be switched off one by one."""

    @property
    def operators(self) -> Mapping[str, frozenset[str]]:
        """Return, for each quantizer in the order of execution, the operators that must stay in float to remove it."""

    def load(self, quantizers: Collection[str]) -> Infer:
        """Return a function that runs the model with only these quantizers on."""


def plan_repair(
    graph: QuantizedGraph, batches: Iterator[Arrays], error_share: float, deadline: float
) -> list[RepairStep]:
    """Return ever larger sets of operators, the most harmful first, each with the share of the error that it leaves.

    They go on until well under `error_share` is left, or until the `deadline` on the monotonic clock.
    """
    error = _error_function(graph, batches)
    by_operators: defaultdict[frozenset[str], list[str]] = defaultdict(list)
    for quantizer, operators in graph.operators.items():
        by_operators[operators].append(quantizer)
    total, excluded, steps = error(list(graph.operators)), set[str](), list[RepairStep]()
    for harmful in _most_harmful_first(list(map(tuple, by_operators.values())), error, deadline) if total else ():
        if (operators := graph.operators[harmful[0]]) <= excluded:
            continue
        excluded |= operators
        share = error([name for name, needed in graph.operators.items() if not needed <= excluded]) / total
        if share <= STEP_GAIN * (steps[-1].error_share if steps else 1):
            steps.append(RepairStep(operators=sorted(excluded), error_share=share))
        if share <= error_share / SPARE:
            break
    return steps


def _error_function(graph: QuantizedGraph, batches: Iterator[Arrays]) -> Callable[[Collection[str]], float]:
    """Return a function that gives the squared error that some quantizers cause, relative to each output's variance.

    As in scoring, the parts of an output that differ in scale, such as boxes and scores, also count on their own.
    """
    original, inputs, expected, spent_s = graph.load(()), list[Arrays](), list[list[np.ndarray]](), 0.0
    for rows in batches:
        started = time.monotonic()
        inputs.append(rows)
        expected.append(_numbers(original(rows)))
        spent_s += time.monotonic() - started
        if len(inputs) >= MIN_BATCHES and spent_s > SECONDS_PER_RUN:
            break
    splits = find_splits(expected)

    def joined(outputs_by_batch: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
        with_parts = ([*outputs, *split_into_parts(outputs, splits)] for outputs in outputs_by_batch)
        return [np.concatenate([each.ravel() for each in output]) for output in zip(*with_parts, strict=True)]

    wanted = joined(expected)

    def error(quantizers: Collection[str]) -> float:
        infer = graph.load(quantizers)
        actual = joined(_numbers(infer(rows)) for rows in inputs)
        return sum(
            float(np.square(a - b).mean() / max(b.var(), STEADY * np.square(b).mean(), 1e-12))
            if a.shape == b.shape
            else 1
            for a, b in zip(actual, wanted, strict=True)
            if b.size
        )

    return error


def _numbers(outputs: list[np.ndarray]) -> list[np.ndarray]:
    """Return a copy of each numeric output, with 0 for any value that is not finite."""
    numbers = (output for output in map(np.asarray, outputs) if output.dtype.kind in "fiub")
    return [np.nan_to_num(output.astype(np.float64), posinf=0, neginf=0) for output in numbers]


def _most_harmful_first(
    groups: list[Quantizers], error: Callable[[Collection[str]], float], deadline: float
) -> Iterator[Quantizers]:
    """Yield the groups of quantizers by the error that each causes alone, measuring only what that order needs."""
    order = itertools.count()
    heap = [(0.0, next(order), groups)]
    while heap and time.monotonic() < deadline:
        part = heapq.heappop(heap)[2]
        if len(part) == 1:
            yield part[0]
            continue
        for half in (part[: len(part) // 2], part[len(part) // 2 :]):
            heapq.heappush(heap, (-error([name for group in half for name in group]), next(order), half))
