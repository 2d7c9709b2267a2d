"""Schedules scoring, the untimed pass that measures quality. It runs once for all the cells with the same outputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from veribench.core.analysis.quality.assessment import Assessment, assess, assess_without_reference
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell
from veribench.core.schema.scores import REFERENCE_PARITY_CHECK, Scores

# It is called with the cell that is being scored, the samples done so far, and their total.
OnProgress = Callable[[Cell, int, int], None]


class ScoringRunner(Protocol):
    """The steps that a `Scorer` needs to have run in workers. `CellRunner` provides them."""

    def prepare_once(self, cell: Cell) -> Iterator[tuple[Cell, CellEnded]]:
        """Prepare a cell unless it is already prepared, and yield it with the reason if that fails."""

    def prepared_state(self, cell: Cell) -> dict[str, Any]:
        """Return what the cell's worker found out while preparing it."""

    def score(
        self,
        cell: Cell,
        reference: Cell | None,
        on_progress: Callable[[int, int], None],
        reference_scores: Scores | None = None,
    ) -> Scores:
        """Score a prepared cell in a worker."""


def _configuration_key(cell: Cell) -> str:
    """Return a key that is equal for cells that run one model in one way, however their calls are timed."""
    return cell.spec.key_ignoring("batch_size", "threads", "model", "profile", "rate", "rates", "batching", "budget")


def _reference_name(reference: Cell) -> str:
    spec = reference.spec
    name = f"{spec.framework} {spec.model}"
    return name if spec.precision == "native" else f"{name} {spec.precision}"


class Scorer:
    """Scores cells and their references, and keeps each cell's assessment for its result."""

    def __init__(self, runner: ScoringRunner) -> None:
        self._runner = runner
        self._scores: dict[str, Scores | CellEnded] = {}
        self._assessments: dict[str, Assessment] = {}

    def assessment(self, cell: Cell) -> Assessment | None:
        """Return the cell's assessment, or None if it has not been assessed."""
        return self._assessments.get(self._key(cell)) if self._assessments else None

    def assess(self, cell: Cell, prepared: Sequence[Cell], on_progress: OnProgress) -> None:
        """Score a cell that has a reference or is lossy, and keep its assessment. The reference may be in `prepared`.

        Raise CellEnded if the cell or its reference cannot be scored.
        """
        is_lossy = bool(self._runner.prepared_state(cell).get("is_lossy"))
        if not (cell.reference or is_lossy) or self._key(cell) in self._assessments:
            return
        if not cell.reference:
            assessment = assess_without_reference(self._score_once(cell, on_progress))
        else:
            reference = self._prepare_reference(cell.reference, prepared)
            is_reference = _configuration_key(reference) == _configuration_key(cell)
            try:
                reference_scores = self._score_once(reference, on_progress)
            except CellEnded as ended:
                raise ended if is_reference else _skip_without_reference(reference, ended) from None
            scores = (
                reference_scores if is_reference else self._score_once(cell, on_progress, reference, reference_scores)
            )
            is_exact = cell.spec.source == reference.spec.source and cell.spec.precision == "fp32" and not is_lossy
            assessment = assess(cell.spec, scores, reference_scores, _reference_name(reference), is_lossy=not is_exact)
            if not cell.spec.data and any(check.name == REFERENCE_PARITY_CHECK for check in scores.checks):
                assessment.quality = None  # parity with the reference has judged it
        self._assessments[self._key(cell)] = assessment

    def _key(self, cell: Cell) -> str:
        """Return a key that is equal for prepared cells that give the same answers."""
        mixes_rows = self._runner.prepared_state(cell).get("mixes_rows")
        return f"{_configuration_key(cell)} at batch {cell.spec.batch_size}" if mixes_rows else _configuration_key(cell)

    def _prepare_reference(self, reference: Cell, prepared: Sequence[Cell]) -> Cell:
        """Return the reference as a prepared cell. A failure to prepare it is kept, and raised when it is scored."""
        key = _configuration_key(reference)
        for cell in prepared:
            if _configuration_key(cell) == key and cell.spec.batch_size == reference.spec.batch_size:
                return cell
        if not isinstance(self._scores.get(key), CellEnded):
            for _, ended in self._runner.prepare_once(reference):
                self._scores[key] = ended
        return reference

    def _score_once(
        self, cell: Cell, on_progress: OnProgress, reference: Cell | None = None, reference_scores: Scores | None = None
    ) -> Scores:
        """Return a cell's scores. It is scored only the first time, or if its file of outputs has been removed."""
        key = self._key(cell)
        known = self._scores.get(key)
        if known is None or (isinstance(known, Scores) and known.file and not Path(known.file).is_file()):
            try:
                self._scores[key] = self._runner.score(cell, reference, partial(on_progress, cell), reference_scores)
            except CellEnded as ended:
                self._scores[key] = ended
        scores = self._scores[key]
        if isinstance(scores, CellEnded):
            raise scores
        return scores


def _skip_without_reference(reference: Cell, ended: CellEnded) -> CellEnded:
    reason = (
        f"its quality cannot be judged, since the reference {_reference_name(reference)} was not scored: {ended.reason}"
    )
    return CellEnded("SKIP", reason)
