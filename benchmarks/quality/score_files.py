"""What every scoring pass shares: caching its scores, reporting its progress, and writing its rows."""

import importlib.util
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from veribench.benchmarks.base.outputs import has_nan_or_inf
from veribench.benchmarks.samples.loading import Samples
from veribench.core.common.cache import cached_folder, content_digest, package_versions
from veribench.core.common.formatting import abbreviated_list, pluralize
from veribench.core.common.notices import WarningKind, kinds_of
from veribench.core.schema import Check, Spec
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import NEEDS_DATA_MESSAGE, ROWS, Scores, write_row
from veribench.utils.config import registry
from veribench.utils.machine.cpu import describe_cpu

import numpy as np

ProgressCallback = Callable[[int, int], None]  # it is given the number of samples done, and their total

SCORES_FILE = "scores.json"
NO_LABEL = np.array(-1)  # stored in place of the label of a sample that has none
PROGRESS_INTERVAL_S = 0.25
RUNTIMES = (
    "torch",
    "torchao",
    "transformers",
    "onnxruntime",
    "onnxruntime-gpu",
    "nncf",
    "pillow",
    "sentence-transformers",
)
SPEC_FIELDS_IN_THE_KEY = {
    "framework", "use_case", "precision", "variant", "variant_source", "device", "provider", "runtime", "weights",
    "params", "inputs", "kwargs", "architecture", "parity_bound", "kernels_from", "kv_cache", "flash_attention",
    "micro_batch", "server_args",
}  # fmt: skip


def cached_scores(spec: Spec, key: Any, score: Callable[[Path], Scores]) -> Scores:
    """Return the cell's scores from the cache, or call `score` to compute them.

    `key` holds whatever decides the answers besides the spec, the data, the code and the machine. `score` may write its
    rows to the path that it is given.
    """
    backend = registry().backends[spec.framework]
    worker = importlib.util.find_spec(backend.workloads.get(spec.use_case, ""))
    code = [*Path(__file__).parents[1].rglob("*.py"), *([Path(worker.origin)] if worker and worker.origin else [])]
    whole_key = [
        key,
        spec.model_dump(mode="json", include=SPEC_FIELDS_IN_THE_KEY),
        [data and [data.digest, data.sequence_digest] for data in (spec.data, spec.calibration)],
        [package_versions(*RUNTIMES, *backend.packages), content_digest(code)],
        describe_cpu().to_dict() if spec.device == "cpu" else platform.node(),
    ]
    folder = cached_folder(
        "scores",
        whole_key,
        lambda target: (target / SCORES_FILE).write_text(score(target / ROWS).model_dump_json(), "utf-8"),
    )
    scores = Scores.model_validate_json((folder / SCORES_FILE).read_bytes())
    scores.file = str(folder / ROWS) if scores.kind else None
    return scores


def cached_dataset_scores(
    spec: Spec, prepared: Mapping[str, Any], score: Callable[[DataSet, Path], Scores], other_key: Any = None
) -> Scores:
    """Return the cached scores of a model that is scored only on the user's data, or the reason that it needs some.

    The model is identified by the digests of its weights and settings in `prepared`. `other_key` holds whatever else
    decides the scores.
    """
    data = spec.data
    if not data:
        return Scores(why_unscored=NEEDS_DATA_MESSAGE)
    key = [prepared.get(name) for name in ("weights_digest", "settings_digest")]
    return cached_scores(spec, [key, other_key], lambda file: score(data, file))


def range_with_progress(total: int, progress: ProgressCallback) -> Iterator[int]:
    """Yield the numbers below `total`, and report progress at most every `PROGRESS_INTERVAL_S`."""
    reported_at = 0.0
    for number in range(total):
        now = time.monotonic()
        if now - reported_at >= PROGRESS_INTERVAL_S:
            progress(number, total)
            reported_at = now
        yield number
    progress(total, total)


class RowWriter:
    """Writes one row of outputs for each sample, in order, and keeps track of unreadable samples and NaN outputs."""

    def __init__(self, file: BinaryIO, samples: Samples, calibration: Samples | None = None) -> None:
        self._file = file
        self._calibration = calibration
        self._rows = samples.rows
        self._written = 0
        self._unreadable: list[str] = []
        self._not_finite: list[str] = []

    def write(self, number: int, answer: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
        """Write one sample's right answer and outputs. Any sample skipped before it is recorded as unreadable."""
        self._skip_unreadable(number)
        if any(map(has_nan_or_inf, outputs)):
            self._not_finite.append(self._rows[number].name)
        write_row(self._file, [answer, *outputs])
        self._written += 1

    def finish(self, scores: Scores) -> Scores:
        """Record the remaining samples as unreadable, and return `scores` with the warnings and checks added."""
        self._skip_unreadable(len(self._rows))
        scores.excluded_rows = list(self._duplicates())
        scores.sample_hashes = (
            [row.sample_hash for row in self._rows] if scores.kind == "classes" and self._rows[0].answer else []
        )
        if self._unreadable:
            names = abbreviated_list(sorted(self._unreadable))
            detail = f"{len(self._unreadable):,} of the samples were not scored ({names})"
            scores.warnings |= kinds_of([WarningKind.UNREADABLE.message(detail)])
        if self._not_finite:
            detail = (
                f"NaN or infinite outputs for {pluralize(len(self._not_finite), 'sample')} "
                f"({abbreviated_list(self._not_finite)})"
            )
            scores.checks.append(Check(name="finite_on_the_data", passed=False, detail=detail, level="finite"))
        return scores

    def _duplicates(self) -> Iterator[int]:
        """Yield the numbers of the samples that copy an earlier one, or one that calibrated the model."""
        seen = {row.identity for row in self._calibration.rows} if self._calibration else set()
        for number, row in enumerate(self._rows):
            if row.identity in seen:
                yield number
            seen.add(row.identity)

    def _skip_unreadable(self, until: int) -> None:
        """Write an empty row for each sample before `until` that has no row yet."""
        for row in self._rows[self._written : until]:
            self._unreadable.append(row.name)
            write_row(self._file, [])
        self._written = until
