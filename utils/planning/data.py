"""The samples that each model is scored and calibrated on. Bad data is refused before anything is downloaded."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from veribench.core.common.errors import Unplannable, UsageError
from veribench.core.common.formatting import counted, some_of
from veribench.core.common.notices import Caution, Notice
from veribench.core.schema.quality import DEFAULT_SAMPLES, Columns, DataKind, DataSet, Role, Target
from veribench.utils.config import ModelInfo, Workload, registry
from veribench.utils.datasets.labels import SYNSET, ways_to_match
from veribench.utils.datasets.rows import Row, Source
from veribench.utils.datasets.sampling import Index, open_source
from veribench.utils.models.class_names import classes_of
from veribench.utils.models.lookup import is_a_sentence_model
from veribench.utils.options.request import Entry, Request
from veribench.utils.options.script_args import join

MOST_HELD_OUT = 64
MOST_GIVEN_TO_CALIBRATE = 256
FEWEST_DISTINCT = 0.8  # of the samples. Fewer would widen an interval by over a tenth
IN_WORDS: dict[DataKind, str] = {"images": "pictures", "audio": "audio", "text": "text", "arrays": "an .npz of inputs"}


@dataclass(frozen=True)
class Samples:
    data: DataSet | None = None
    calibration: DataSet | None = None
    warnings: list[Notice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the plan: what was found, and how it is read


def held_out_of(rows: int) -> int:
    """A tenth, but enough to calibrate on where the data is small."""
    return min(MOST_HELD_OUT, max(rows // 10, min(8, rows // 2)))


class DataPlanner:
    """Reads each file or folder once for the whole plan."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._most = request.max_samples or DEFAULT_SAMPLES
        self._sources: dict[tuple[str, frozenset[tuple[Role, str]]], Source] = {}
        self._indexes: dict[tuple[int, Target | None], Index] = {}
        self._draws: dict[tuple[Index, int, bool], tuple[DataSet, list[Row]]] = {}

    def use_case_for(self, entry: Entry, model: ModelInfo) -> str | None:
        """Return the job that the data or the export is for, where the model would otherwise get a forward pass."""
        if entry.use_case or model.use_case != "forward":
            return None
        if not entry.data:
            may_be_shipped = self._request.export and model.real_use_case == "embedding"
            return "embedding" if may_be_shipped and is_a_sentence_model(model, self._request.downloads) else None
        is_named = registry().loaders[model.loader].needs_architecture and ":" not in (entry.architecture or "")
        real = registry().workloads.get(name := "classification" if is_named else model.real_use_case or "")
        return name if real and self._source(entry.data, entry.columns).kind == real.data[0] else None

    def samples(self, entry: Entry, model: ModelInfo, workload: Workload, calibrates: bool) -> Samples:
        """`calibrates`: some cell that is scored on the same data is static int8."""
        data, rows, warnings = None, list[Row](), list[Notice]()
        calibration, calibrated_on, spared = None, list[Row](), 0
        notes = []
        if entry.calibration and workload.optimisable:
            columns = self._columns_to_calibrate_on(entry.calibration, entry)
            given = self._index(entry.calibration, columns, model, workload, with_answers=False)
            calibration, calibrated_on = self._draw(given, columns, MOST_GIVEN_TO_CALIBRATE)
            notes.append(f"{_found_in(given)} {len(calibrated_on):,} calibrate int8.")
            if entry.calibration != entry.data:
                warnings += _left_out(given)
        if entry.data:
            index = self._index(entry.data, entry.columns, model, workload, with_answers=True)
            if calibrates and not entry.calibration:
                if not (spared := held_out_of(index.rows)):
                    raise UsageError(f"{entry.data} has one sample, and int8 needs others too. Give --calibration.")
                calibration, calibrated_on = self._draw(index, entry.columns, spared, held_out=True)
            data, rows = self._draw(index, entry.columns, min(self._most, index.rows - spared))
            if calibration and calibration.kind == data.kind and calibration.has_pairs != data.has_pairs:
                raise UsageError(f"only one of {data.name} and {calibration.name} holds pairs of texts. Both must.")
            others = f", and {spared:,} others calibrate int8" if spared else ""
            notes += [f"{_found_in(index)} {len(rows):,} are used{others}.", *_how_labels_match(index, model)]
            warnings += [*_left_out(index), *_overlap(rows, calibrated_on), *_repeats(rows)]
        return Samples(data, calibration, list(dict.fromkeys(warnings)), notes)

    def _source(self, path: str, columns: Columns) -> Source:
        if (key := (path, frozenset(columns.items()))) not in self._sources:
            self._sources[key] = open_source(path, columns)
        return self._sources[key]

    def _columns_to_calibrate_on(self, path: str, entry: Entry) -> Columns:
        """Calibration needs no answers. Beside --data, it may also be a plain file or have the usual names."""
        inputs: Columns = {role: name for role, name in entry.columns.items() if role not in get_args(Target)}
        for columns in (entry.columns, inputs):
            with contextlib.suppress(UsageError):
                self._source(path, columns)
                return columns
        return {} if entry.data else inputs

    def _index(self, path: str, columns: Columns, model: ModelInfo, workload: Workload, with_answers: bool) -> Index:
        source = self._source(path, columns)
        if source.kind not in workload.data:
            takes = " or ".join(IN_WORDS[kind] for kind in workload.data)
            remedy = " --columns names other columns of a table." if source.columns and not source.arrays else ""
            raise Unplannable(f"{path} is {IN_WORDS[source.kind]}, and {model.label} is scored on {takes}.{remedy}")
        if "text_pair" in source.columns and not workload.takes_pairs:
            words = join([f"text={source.columns['text']}", "text_pair="])
            raise Unplannable(
                f"{path} holds pairs of texts, and {model.label} takes one text. "
                f"Give --columns {words} to use only the first."
            )
        if workload.takes_pairs and "text_pair" in source.doubts:
            raise UsageError(source.doubts["text_pair"])
        if with_answers and workload.answers and workload.answers in source.doubts:
            raise UsageError(source.doubts[workload.answers])
        key = id(source), source.answers if with_answers and source.answers == workload.answers else None
        if key not in self._indexes:
            self._indexes[key] = Index(source, key[1])
        return self._indexes[key]

    def _draw(self, index: Index, columns: Columns, samples: int, held_out: bool = False) -> tuple[DataSet, list[Row]]:
        if (key := (index, samples, held_out)) not in self._draws:
            data, rows = index.draw(samples, held_out)
            self._draws[key] = data.model_copy(update={"columns": columns or None}), rows
        return self._draws[key]


def _found_in(index: Index) -> str:
    source = index.source
    used = {role: name for role, name in source.columns.items() if role not in get_args(Target) or role == index.target}
    columns = f", with the columns {join([f'{role}={name}' for role, name in used.items()])}" if used else ""
    folders = ", labelled by their folders" if index.target and source.has_class_folders else ""
    return f"{source.path.name} has {counted(index.rows, 'row')} of {source.kind}{columns}{folders}."


def _how_labels_match(index: Index, model: ModelInfo) -> list[str]:
    """Raise Unplannable if they cannot. Whether a bare file chooses a class at all, only running it shows."""
    if not index.labels:
        return []
    labels, classes = index.known_labels, classes_of(model)
    later = [f"The labels {some_of(labels.names)} are matched to the classes of {model.label} once it is loaded."]
    if not classes or all(map(SYNSET.fullmatch, labels.names)):
        return later
    try:
        match, *others = ways_to_match(labels, classes)
    except Unplannable as error:
        if model.path and os.path.isfile(model.path):
            return later
        raise Unplannable(f"{model.label} on {index.source.path.name}: {error}") from error
    pairs = [f"{label} -> {n} ({classes[n]})" for label, n in sorted(match.classes.items(), key=lambda pair: pair[1])]
    doubt = " That is a guess, which the reference's answers must confirm." if match.guess or others else ""
    return [f"The labels map to the classes of {model.label} so: {some_of(pairs)}.{doubt}"]


def _left_out(index: Index) -> Iterator[Notice]:
    if index.left_out:
        yield Caution.LEFT_OUT.saying(f"in {index.source.path.name}, {index.left_out}")


def _overlap(scored: list[Row], calibrated_on: list[Row]) -> Iterator[Notice]:
    seen = {row.identity for row in calibrated_on}
    if shared := sum(row.identity in seen for row in scored):
        detail = f"{counted(shared, 'scored sample')} also calibrated it, and so add no evidence to its verdict"
        yield Caution.CALIBRATED_ON_SCORED_DATA.saying(detail)


def _repeats(scored: list[Row]) -> Iterator[Notice]:
    if (distinct := len({row.identity for row in scored})) < FEWEST_DISTINCT * len(scored):
        detail = f"only {distinct:,} of {len(scored):,} differ, and copies add no evidence to a verdict on quality"
        yield Caution.REPEATED_SAMPLES.saying(detail)
