"""Scores a task's harness: on the user's data, or else against the original on many rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from veribench.benchmarks.base.state import Infer
from veribench.benchmarks.quality import on_data, parity
from veribench.benchmarks.quality.any_shape import AnyShapeModel
from veribench.benchmarks.quality.passes import Tell, cached_scores
from veribench.benchmarks.samples.drawn import Samples, samples_of
from veribench.benchmarks.samples.reference_libraries import Library, errors_by_sample
from veribench.benchmarks.workloads.task import Task
from veribench.core.common.precision import PRECISIONS
from veribench.core.schema import Check
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import NEEDS_DATA, REFERENCE_PARITY, Scores, Split

if TYPE_CHECKING:
    from veribench.benchmarks.task_harness import TaskHarness

SAMPLES_TO_COMPARE = 3  # on which the timed module must agree with the model's library, besides the longest text


def score_task(harness: "TaskHarness", tell: Tell, files: list[str], reference: dict[str, Any] | None) -> Scores:
    """`reference` is what was prepared for the cell's reference. The reference itself has none."""
    spec, task, state = harness.spec, harness.task, harness.task.state
    theirs = None if task.by_rows else (reference or {}).get("many_rows")
    own = state.get("many_rows") if task.is_lossy else None
    splits = None if reference is None else reference.get("splits", [])
    if not (spec.data or own or theirs):
        return Scores(why_not=NEEDS_DATA)
    if spec.data:
        task.refuse_guesses(spec.data)

    def score(file: Path) -> Scores:
        if spec.data:
            return _on_the_data(harness, spec.data, file, tell, splits)
        with AnyShapeModel(harness, shapes_vary=False) as model:
            return _without_data(task, model, own, theirs, tell)

    made = [state.get(name) for name in ("onnx", "converted", "preprocessor_digest", "classes", "inputs")]
    scores = cached_scores(spec, [task.identity(), files, made, own, theirs, splits, task.scored_batch_size], score)
    scores.batch_size = task.batch_size if task.may_mix_rows and spec.data else None
    return scores


def _on_the_data(harness: "TaskHarness", data: DataSet, file: Path, tell: Tell, splits: list[Any] | None) -> Scores:
    task, samples = harness.task, samples_of(data)
    encoder = task.encoder(samples)
    known_splits = None if splits is None else list(map(Split.model_validate, splits))
    with AnyShapeModel(harness, shapes_vary=task.takes_any_length and data.kind != "arrays") as model:
        if harness.framework != "pytorch" and data.kind == "images":
            import torch

            torch.set_num_threads(1)  # it only preprocesses, and its pool would fight the runtime's
        answers = on_data.answering(task, encoder, model, model.padded_length)
        library = task.library(harness.spec.device) if task.runs_as_given and data.kind != "arrays" else None
        if library:
            with harness.runtime.context():
                same = _same_as_its_library(task, samples, answers, library)
                scores = on_data.score(task, samples, encoder, _one_by_one(library), file, tell, known_splits)
            scores.checks.append(same)
        else:
            scores = on_data.score(task, samples, encoder, answers, file, tell, known_splits)
        scores.timed_error = task.timed_error(model)
    return scores


def _one_by_one(library: Library) -> on_data.Answers:
    return lambda batch: list(map(library.answer, batch))


def _same_as_its_library(task: Task, samples: Samples, answers: on_data.Answers, library: Library) -> Check:
    """Check that what is timed gives the answers of the library, by which it is scored."""
    lengths = [len(row.text or "") + len(row.text_pair or "") for row in samples.rows]
    numbers = dict.fromkeys([lengths.index(max(lengths)), *range(len(samples.rows))])
    chosen = list(next(on_data.batches(samples, task.encoder(samples), numbers, 1 + SAMPLES_TO_COMPARE)).values())
    error = errors_by_sample([answers([each])[0] for each in chosen], list(map(library.answer, chosen))).max()
    bound = task.spec.parity_bound or PRECISIONS["fp32"].parity_bound
    detail = f"relative error {error:.2g} against {library.name} on {len(chosen)} of your samples, bound {bound:g}"
    return Check(name="same_as_its_library", passed=error <= bound, detail=detail, level="parity")


def _without_data(task: Task, infer: Infer, own: str | None, theirs: str | None, tell: Tell) -> Scores:
    scores = Scores(why_not=NEEDS_DATA)
    if own:
        found = parity.compare(task, infer, own, "parity", task.parity_bound, tell)
        found.add_to(scores)
        scores.timed_error = max(found.worst_row, task.timed_error(infer) or 0)
    if theirs and parity.takes_these(task, theirs):
        parity.compare(task, infer, theirs, REFERENCE_PARITY, task.parity_bound, tell).add_to(scores)
    return scores
