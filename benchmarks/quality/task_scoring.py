"""Measures the quality of a task's cell: on the user's data, or else against the original on many rows."""

from pathlib import Path
from typing import Any

from veribench.benchmarks.base.state import OUTPUTS_FILE, Infer
from veribench.benchmarks.quality import parity
from veribench.benchmarks.quality.dataset_scoring import Predict, make_predictor, score_samples
from veribench.benchmarks.quality.dynamic_shapes import DynamicShapeModel, TaskRunner
from veribench.benchmarks.quality.score_files import ProgressCallback, cached_scores
from veribench.benchmarks.samples.encoders import read_batches
from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.reference_libraries import LibraryModel, errors_by_sample
from veribench.benchmarks.task import Task
from veribench.benchmarks.task.parity import parity_bound
from veribench.benchmarks.task.reference import CHUNK_ROWS
from veribench.core.common.precision import PRECISIONS
from veribench.core.harness import Validator
from veribench.core.schema import Check
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import NEEDS_DATA_MESSAGE, REFERENCE_PARITY_CHECK, OutputSplit, Scores

SAMPLES_TO_COMPARE = 3  # the timed module must agree with the model's library on these, and on the longest text


def score_task(
    harness: TaskRunner, progress: ProgressCallback, files: list[str], reference: dict[str, Any] | None
) -> Scores:
    """Return the cell's scores, from the cache if they are there.

    `files` are the digests of the user's files. `reference` is the prepared state of the cell's reference, and is None
    for the reference itself.
    """
    task = harness.task
    spec, state = task.spec, task.state
    original_rows = state.get("many_rows") if task.is_lossy else None
    reference_rows = None if task.has_independent_rows else (reference or {}).get("many_rows")
    splits = None if reference is None else reference.get("splits", [])
    if not (spec.data or original_rows or reference_rows):
        return Scores(why_unscored=NEEDS_DATA_MESSAGE)
    if spec.data:
        task.require_no_assumptions(spec.data)

    def score(file: Path) -> Scores:
        if spec.data:
            return _score_on_data(harness, spec.data, file, progress, splits)
        with DynamicShapeModel(harness, shapes_vary=False) as model:
            return _score_without_data(task, model, original_rows, reference_rows, progress)

    prepared = [state.get(name) for name in ("onnx", "converted", "preprocessor_digest", "classes", "inputs")]
    key = [task.identity(), files, prepared, original_rows, reference_rows, splits, task.data.batch_size]
    scores = cached_scores(spec, key, score)
    scores.batch_size = task.batch_size if task.data.may_mix_rows and spec.data else None
    return scores


def _score_on_data(
    harness: TaskRunner, data: DataSet, file: Path, progress: ProgressCallback, splits: list[Any] | None
) -> Scores:
    """Score the cell on the user's data. One that runs the model unchanged is scored through the model's library."""
    task, samples = harness.task, harness.task.data.load_samples(data)
    encoder = task.data.encoder(samples)
    known_splits = None if splits is None else list(map(OutputSplit.model_validate, splits))
    with DynamicShapeModel(harness, shapes_vary=task.has_variable_length and data.kind != "arrays") as model:
        if harness.framework != "pytorch" and data.kind == "images":
            import torch

            model.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # Torch only preprocesses here, and its pool would compete with the runtime's.
        predict = make_predictor(task, encoder, model, model.padded_length)
        library = task.data.library(task.spec.device) if task.runs_unchanged and data.kind != "arrays" else None
        if library:
            with harness.runtime.context():
                check = _check_against_library(task, samples, predict, library)
                scores = score_samples(task, samples, encoder, _one_at_a_time(library), file, progress, known_splits)
            scores.checks.append(check)
        else:
            scores = score_samples(task, samples, encoder, predict, file, progress, known_splits)
        scores.timed_error = _error_on_timed_inputs(task, model)
    return scores


def _one_at_a_time(library: LibraryModel) -> Predict:
    return lambda batch: list(map(library.answer, batch))


def _check_against_library(task: Task, samples: Samples, predict: Predict, library: LibraryModel) -> Check:
    """Check that what is timed gives the answers of the library, by which it is scored."""
    lengths = [len(row.text or "") + len(row.text_pair or "") for row in samples.rows]
    numbers = dict.fromkeys([lengths.index(max(lengths)), *range(len(samples.rows))])
    batch = list(next(read_batches(samples, task.data.encoder(samples), numbers, 1 + SAMPLES_TO_COMPARE)).values())
    actual = [task.data.as_deployed(predict([sample])[0]) for sample in batch]
    error = errors_by_sample(actual, [task.data.as_deployed(library.answer(sample)) for sample in batch]).max()
    bound = task.spec.parity_bound or PRECISIONS["fp32"].parity_bound
    detail = f"relative error {error:.2g} against {library.name} on {len(batch)} of your samples, bound {bound:g}"
    return Check(name="same_as_its_library", passed=error <= bound, detail=detail, level="parity")


def _score_without_data(
    task: Task, infer: Infer, original_rows: str | None, reference_rows: str | None, progress: ProgressCallback
) -> Scores:
    """Compare the cell with the stored outputs of its original and of `--reference`, whichever files are given."""
    scores, bound = Scores(why_unscored=NEEDS_DATA_MESSAGE), parity_bound(task)
    if original_rows:
        result = parity.compare(task, infer, original_rows, "parity", bound, progress)
        result.add_to(scores)
        scores.timed_error = max(result.worst_row_error, _error_on_timed_inputs(task, infer) or 0)
    if reference_rows and parity.can_take_inputs(task, reference_rows):
        parity.compare(task, infer, reference_rows, REFERENCE_PARITY_CHECK, bound, progress).add_to(scores)
    return scores


def _error_on_timed_inputs(task: Task, infer: Infer) -> float | None:
    """Return the relative error against the original on the first timed rows, or None if there is no original."""
    if not task.reference.is_needed:
        return None
    v, batch_size = Validator(), task.data.batch_size
    for row in range(0, min(task.batch_size, CHUNK_ROWS), batch_size):
        actual, expected = infer(task.inputs(batch_size, row)), task.read_prepared(OUTPUTS_FILE, batch_size, row)
        v.expect_close("parity", task.parity_outputs(actual), task.parity_outputs(expected))
    return v.metrics.get("parity_relative_error")
