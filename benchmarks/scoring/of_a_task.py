"""Scores a task's harness: on the user's data, or else against the original on many rows."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.scoring import on_data, parity
from veribench.benchmarks.scoring.passes import Tell, cached_scores
from veribench.core.precision import PRECISIONS
from veribench.core.scores import NEEDS_DATA, REFERENCE_PARITY, Scores

if TYPE_CHECKING:
    from veribench.benchmarks.tasks.harness import TaskHarness


def score_task(harness: "TaskHarness", tell: Tell, files: list[str], reference: dict[str, Any] | None) -> Scores:
    spec, task, state = harness.spec, harness.task, harness.task.state
    theirs = None if task.by_rows else (reference or {}).get("many_rows")
    own = state.get("many_rows") if task.is_lossy else None
    if not (spec.data or own or theirs):
        return Scores(why_not=NEEDS_DATA)

    def score(file: Path) -> Scores:
        with _loaded(harness) as (scored, infer, padded):
            if spec.data:
                scores = on_data.score(scored.task, spec.data, infer, padded, file, tell)
                scores.timed_error = task.timed_error(infer)
                return scores
            return _without_data(scored, infer, own, theirs, tell)

    made = [state.get(name) for name in ("onnx", "converted", "preprocessor_digest", "classes", "inputs")]
    return cached_scores(spec, [task.identity(), files, made, own, theirs], score)


@contextlib.contextmanager
def _loaded(harness: "TaskHarness") -> Iterator[tuple["TaskHarness", on_data.Infer, bool]]:
    """The model as a round makes it. Rows go singly, since dynamic int8 would scale each by its neighbours."""
    with contextlib.closing(harness.at_batch(harness.task.scored_batch_size)) as scored:
        runtime, data = scored.runtime, scored.spec.data
        unpadded = (
            scored.load_for_any_length() if data and data.kind == "text" and scored.task.takes_any_length else None
        )
        model = scored.load_model() if unpadded is None else unpadded
        if (transformed := scored.transform(model, scored.feed(model, scored.task.inputs()))) is not None:
            model = transformed
        if scored.framework != "pytorch" and data and data.kind == "images":
            import torch

            torch.set_num_threads(1)  # it only preprocesses, and its pool would fight the runtime's
        with runtime.context():
            yield scored, scored.inference(model), unpadded is None


def _without_data(
    harness: "TaskHarness", infer: on_data.Infer, own: str | None, theirs: str | None, tell: Tell
) -> Scores:
    spec, task, scores = harness.spec, harness.task, Scores(why_not=NEEDS_DATA)
    is_coarse = task.changes_weights or spec.precision == "native"
    bound = spec.parity_bound or PRECISIONS["int8" if is_coarse else spec.precision].parity_bound
    if own:
        found = parity.compare(task, infer, own, "parity", bound, tell)
        found.add_to(scores)
        scores.timed_error = max(found.worst_row, task.timed_error(infer) or 0)
    if theirs and parity.takes_these(task, theirs):
        parity.compare(task, infer, theirs, REFERENCE_PARITY, bound, tell).add_to(scores)
    return scores
