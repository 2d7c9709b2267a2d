"""The untimed pass that finds how right a model is: once for all the cells that give the same answers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from veribench.core.analysis.quality.assessment import Assessment, assess, without_a_verdict
from veribench.core.scheduler.worker_handle import CellEnded
from veribench.core.schema import Cell
from veribench.core.schema.scores import REFERENCE_PARITY, Scores

if TYPE_CHECKING:
    from veribench.core.scheduler.cell_runner import Bench

# The cell that is being scored, its samples so far, and all of them.
Tell = Callable[[Cell, int, int], None]


def configuration(cell: Cell) -> str:
    """Return a key that is equal for the cells that run one model in one way, at any batch size."""
    return cell.spec.but_for("batch_size", "threads", "model", "profile", "rates")


def name_of(reference: Cell) -> str:
    spec = reference.spec
    return " ".join([spec.framework, spec.model, *([] if spec.precision == "native" else [spec.precision])])


class Scorer:
    def __init__(self, bench: "Bench") -> None:
        self._bench = bench
        self._scores: dict[str, Scores | CellEnded] = {}
        self._assessments: dict[str, Assessment] = {}

    def assessment(self, cell: Cell) -> Assessment | None:
        return self._assessments.get(self._key(cell)) if self._assessments else None

    def assess(self, cell: Cell, prepared: Sequence[Cell], tell: Tell) -> None:
        """Raises CellEnded if the cell or its reference cannot be scored. The reference may be among `prepared`."""
        is_lossy = bool(self._bench.state_of(cell).get("is_lossy"))
        if not (cell.reference or is_lossy) or self._key(cell) in self._assessments:
            return
        if not cell.reference:
            found = without_a_verdict(self._scored(cell, tell))
        else:
            reference = self._ready(cell.reference, prepared)
            is_the_reference = configuration(reference) == configuration(cell)
            try:
                theirs = self._scored(reference, tell)
            except CellEnded as ended:
                raise ended if is_the_reference else _without_a_reference(reference, ended) from None
            own = theirs if is_the_reference else self._scored(cell, tell, reference, theirs)
            is_exact = cell.spec.source == reference.spec.source and cell.spec.precision == "fp32" and not is_lossy
            found = assess(cell.spec, own, theirs, name_of(reference), is_lossy=not is_exact)
            if not cell.spec.data and any(check.name == REFERENCE_PARITY for check in own.checks):
                found.quality = None  # parity with the reference has judged it
        self._assessments[self._key(cell)] = found

    def _key(self, cell: Cell) -> str:
        """Return a key that is equal for prepared cells that give the same answers."""
        mixes_rows = self._bench.state_of(cell).get("mixes_rows")
        return f"{configuration(cell)} at batch {cell.spec.batch_size}" if mixes_rows else configuration(cell)

    def _ready(self, reference: Cell, prepared: Sequence[Cell]) -> Cell:
        key = configuration(reference)
        for cell in prepared:
            if configuration(cell) == key and cell.spec.batch_size == reference.spec.batch_size:
                return cell
        if not isinstance(self._scores.get(key), CellEnded):
            for _, ended in self._bench.prepare_once(reference):
                self._scores[key] = ended
        return reference

    def _scored(self, cell: Cell, tell: Tell, reference: Cell | None = None, theirs: Scores | None = None) -> Scores:
        key = self._key(cell)
        known = self._scores.get(key)
        if known is None or (isinstance(known, Scores) and known.file and not Path(known.file).is_file()):
            try:
                self._scores[key] = self._bench.score(cell, reference, partial(tell, cell), theirs)
            except CellEnded as ended:
                self._scores[key] = ended
        if isinstance(found := self._scores[key], CellEnded):
            raise found
        return found


def _without_a_reference(reference: Cell, ended: CellEnded) -> CellEnded:
    why = f"its quality cannot be judged, since the reference {name_of(reference)} was not scored: {ended.reason}"
    return CellEnded("SKIP", why)
