"""What every scoring pass shares: its place in the cache, its progress, and its account of bad samples."""

import importlib.util
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from veribench.benchmarks.base.outputs import has_gaps
from veribench.benchmarks.samples.drawn import Samples, samples_of
from veribench.core.common.cache import cached_folder, content_digest, versions
from veribench.core.common.formatting import counted, some_of
from veribench.core.common.notices import Caution, kinds_of
from veribench.core.schema import Check, Spec
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import NEEDS_DATA, ROWS, Scores, write_row
from veribench.utils.config import registry
from veribench.utils.machine.cpu import describe_cpu

import numpy as np

Tell = Callable[[int, int], None]  # the samples so far, and all of them

FACTS = "scores.json"
NO_ANSWER = np.array(-1)
TELL_EVERY_S = 0.25
RUNTIMES = ("torch", "transformers", "onnxruntime", "onnxruntime-gpu", "nncf", "pillow", "sentence-transformers")
DECIDE_THE_ANSWERS = {
    "framework", "use_case", "precision", "variant", "variant_source", "device", "provider", "runtime", "weights",
    "params", "inputs", "kwargs", "architecture", "parity_bound", "kernels_from",
}  # fmt: skip


def cached_scores(spec: Spec, key: Any, score: Callable[[Path], Scores]) -> Scores:
    """`key`: what decides the answers besides the spec. `score` may write its rows to the path that it gets."""
    backend = registry().backends[spec.framework]
    worker = importlib.util.find_spec(backend.workloads.get(spec.use_case, ""))
    code = [*Path(__file__).parents[1].rglob("*.py"), *([Path(worker.origin)] if worker and worker.origin else [])]
    whole_key = [
        key,
        spec.model_dump(mode="json", include=DECIDE_THE_ANSWERS),
        [each and each.digest for each in (spec.data, spec.calibration)],
        [versions(*RUNTIMES, *backend.packages), content_digest(code)],
        describe_cpu().to_dict() if spec.device == "cpu" else platform.node(),
    ]
    folder = cached_folder(
        "scores", whole_key, lambda target: (target / FACTS).write_text(score(target / ROWS).model_dump_json(), "utf-8")
    )
    scores = Scores.model_validate_json((folder / FACTS).read_bytes())
    scores.file = str(folder / ROWS) if scores.kind else None
    return scores


def scores_on_the_data(spec: Spec, prepared: Mapping[str, Any], score: Callable[[DataSet, Path], Scores]) -> Scores:
    """For a model that its weights and settings identify, and that is scored only on the user's data."""
    if not (data := spec.data):
        return Scores(why_not=NEEDS_DATA)
    key = [prepared.get(name) for name in ("weights_digest", "settings_digest")]
    return cached_scores(spec, key, lambda file: score(data, file))


def counted_off(total: int, tell: Tell) -> Iterator[int]:
    told_at = 0.0
    for number in range(total):
        if (now := time.monotonic()) - told_at >= TELL_EVERY_S:
            tell(number, total)
            told_at = now
        yield number
    tell(total, total)


class RowWriter:
    """Writes one row for each sample, in their order."""

    def __init__(self, file: BinaryIO, samples: Samples, calibration: DataSet | None = None) -> None:
        self._file = file
        self._calibration = calibration
        self._rows = samples.rows
        self._written = 0
        self._unreadable: list[str] = []
        self._not_finite: list[str] = []

    def write(self, number: int, answer: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
        """The samples that it was not given, up to this one, could not be read."""
        self._pass_over(number)
        if any(map(has_gaps, outputs)):
            self._not_finite.append(self._rows[number].name)
        write_row(self._file, [answer, *outputs])
        self._written += 1

    def finish(self, scores: Scores) -> Scores:
        self._pass_over(len(self._rows))
        scores.no_evidence = list(self._seen_before())
        scores.marks = [row.mark for row in self._rows] if scores.kind == "classes" and self._rows[0].answer else []
        if self._unreadable:
            detail = f"{len(self._unreadable):,} of the samples were not scored ({some_of(sorted(self._unreadable))})"
            scores.warnings |= kinds_of([Caution.UNREADABLE.saying(detail)])
        if self._not_finite:
            detail = (
                f"NaN or infinite outputs for {counted(len(self._not_finite), 'sample')} ({some_of(self._not_finite)})"
            )
            scores.checks.append(Check(name="finite_on_the_data", passed=False, detail=detail, level="finite"))
        return scores

    def _seen_before(self) -> Iterator[int]:
        """Yield the numbers of the samples that copy an earlier one, or one that calibrated the model."""
        seen = {row.identity for row in samples_of(self._calibration).rows} if self._calibration else set()
        for number, row in enumerate(self._rows):
            if row.identity in seen:
                yield number
            seen.add(row.identity)

    def _pass_over(self, until: int) -> None:
        for row in self._rows[self._written : until]:
            self._unreadable.append(row.name)
            write_row(self._file, [])
        self._written = until
