"""Picks the samples that each model is scored and calibrated on. Bad data is refused before any download."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from veribench.core.common.errors import PlanningError, UsageError
from veribench.core.common.formatting import abbreviated_list, pluralize
from veribench.core.common.notices import Notice, WarningKind
from veribench.core.schema.quality import DEFAULT_SAMPLES, Columns, DataKind, DataSet, Role, Target
from veribench.utils.config import ModelInfo, Workload
from veribench.utils.datasets.labels import SYNSET, candidate_matches
from veribench.utils.datasets.relevance import lists_candidates, parse_relevance
from veribench.utils.datasets.rows import DataSource, Row
from veribench.utils.datasets.sampling import TEXT_ROLES, RowIndex, open_source
from veribench.utils.models.class_names import model_class_names
from veribench.utils.options.request import Entry
from veribench.utils.options.script_args import join_words
from veribench.utils.planning.data_split import SearchSplit, SearchSplitter, held_out_count

MAX_CALIBRATION_SAMPLES = 256  # of --calibration
MIN_DISTINCT_SHARE = 0.8  # With fewer distinct samples, an interval should be wider by over a tenth.
KIND_NAMES: dict[DataKind, str] = {"images": "images", "audio": "audio", "text": "text", "arrays": "an .npz of inputs"}


@dataclass(frozen=True)
class Samples:
    """The samples that a model is scored on, and those that calibrate its int8 cells."""

    data: DataSet | None = None
    calibration: DataSet | None = None
    warnings: list[Notice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # shown in the plan: what was found, and how it is read
    split: SearchSplit | None = None  # for --tune


class SamplePicker:
    """Picks samples for every model of a plan, reading each file or folder once."""

    def __init__(self, max_samples: int | None, splitter: SearchSplitter | None = None) -> None:
        """With a `splitter`, some of the data is kept apart for the search of --tune."""
        self._max_samples = max_samples or DEFAULT_SAMPLES
        self._splitter = splitter
        self._sources: dict[tuple[str, frozenset[tuple[Role, str]], bool], DataSource] = {}
        self._indexes: dict[tuple[int, Target | None], RowIndex] = {}
        self._draws: dict[tuple[RowIndex, int, bool, int], tuple[DataSet, list[Row]]] = {}

    def pick(self, entry: Entry, model: ModelInfo, workload: Workload, hold_out: bool) -> Samples:
        """Return the model's samples. Raise PlanningError if the data does not suit the model.

        With `hold_out`, an entry without --calibration keeps some of its data apart to calibrate int8.
        """
        if not workload.data:
            return Samples()
        data, calibration, calibration_rows, split = None, None, list[Row](), None
        warnings, notes = list[Notice](), list[str]()
        if entry.calibration and workload.optimisable:
            columns = self._calibration_columns(entry.calibration, entry)
            index = self._index(entry.calibration, columns, model, workload, with_answers=False)
            calibration, calibration_rows = self._draw(index, columns, MAX_CALIBRATION_SAMPLES)
            notes.append(f"{_describe_source(index)} {len(calibration_rows):,} calibrate int8.")
            if entry.calibration != entry.data:
                warnings += _left_out_warnings(index)
        if entry.data:
            index = self._index(entry.data, entry.columns, model, workload, with_answers=True)
            held_out = 0
            if hold_out and not entry.calibration:
                held_out = held_out_count(index.rows)
                if not held_out:
                    raise UsageError(f"{entry.data} has one sample, and int8 needs others too. Give --calibration.")
                calibration, calibration_rows = self._draw(index, entry.columns, held_out, held_out=True)
            draw = partial(self._draw, index, entry.columns)
            data, rows = draw(min(self._max_samples, index.rows - held_out))
            if self._splitter:
                split = self._splitter.split(entry, workload, draw, rows, calibration_rows)
                data, rows = draw(split.final[-1].samples)
            is_alike = not calibration or calibration.kind != data.kind or calibration.has_pairs == data.has_pairs
            if calibration and workload.takes_pairs and not is_alike:
                raise UsageError(f"only one of {data.name} and {calibration.name} holds pairs of texts. Both must.")
            others = f", and {held_out:,} others calibrate int8" if held_out else ""
            used = split.describe() if split and not split.shortage else f"{len(rows):,} are used"
            notes.append(f"{_describe_source(index)} {used}{others}.")
            is_ranked = _is_ranked(index.source, workload)
            notes += _query_notes(index, rows, model, workload) if is_ranked else _label_notes(index, model)
            warnings += [
                *_left_out_warnings(index),
                *_overlap_warnings(rows, calibration_rows),
                *_repeat_warnings(rows),
            ]
        return Samples(data, calibration, list(dict.fromkeys(warnings)), notes, split)

    def open(self, path: str, columns: Columns, for_detection: bool = False) -> DataSource:
        """Return the data at a path, opening it only the first time."""
        key = path, frozenset(columns.items()), for_detection
        if key not in self._sources:
            self._sources[key] = open_source(path, columns, for_detection)
        return self._sources[key]

    def _calibration_columns(self, path: str, entry: Entry) -> Columns:
        """Return the columns to read from the calibration data.

        It needs no answer columns. If --data is given too, it may also be a plain file or use the default names.
        """
        inputs: Columns = {role: name for role, name in entry.columns.items() if role not in get_args(Target)}
        for columns in (entry.columns, inputs):
            with contextlib.suppress(UsageError):
                self.open(path, columns)
                return columns
        return {} if entry.data else inputs

    def _index(self, path: str, columns: Columns, model: ModelInfo, workload: Workload, with_answers: bool) -> RowIndex:
        """Return the index of the data's usable rows, after checking that the workload takes such data."""
        source = self.open(path, columns, with_answers and workload.answers == "boxes")
        if source.kind not in workload.data:
            takes = " or ".join(KIND_NAMES[kind] for kind in workload.data)
            remedy = " --columns names other columns of a table." if source.columns and not source.arrays else ""
            raise PlanningError(f"{path} is {KIND_NAMES[source.kind]}, and {model.label} is scored on {takes}.{remedy}")
        _check_texts(path, source, model, workload)
        answers = "label" if _is_ranked(source, workload) else workload.answers
        if with_answers and answers and answers != "boxes" and answers in source.column_warnings:
            raise UsageError(source.column_warnings[answers])
        target = source.answers if with_answers and source.answers == answers else None
        key = id(source), target
        if key not in self._indexes:
            self._indexes[key] = RowIndex(source, target)
        return self._indexes[key]

    def _draw(
        self, index: RowIndex, columns: Columns, count: int, after: int = 0, held_out: bool = False
    ) -> tuple[DataSet, list[Row]]:
        key = index, count, held_out, after
        if key not in self._draws:
            data, rows = index.draw(count, held_out, after=after)
            self._draws[key] = data.model_copy(update={"columns": columns or None}), rows
        return self._draws[key]


def _is_ranked(source: DataSource, workload: Workload) -> bool:
    """Return whether the workload is scored by its ranking of this data's passages."""
    return source.has_queries and workload.ranks_passages


def _check_texts(path: str, source: DataSource, model: ModelInfo, workload: Workload) -> None:
    """Raise an error unless the data has one text in each row, or two, as the workload needs."""
    columns = source.columns
    names = [f"query={columns.get('text', 'NAME')}", f"passage={columns.get('text_pair', 'NAME')}"]
    if workload.ranks_passages and workload.takes_pairs and not source.has_queries:
        raise PlanningError(
            f"{model.label} ranks passages for a query, and {path} has no columns `query` and `passage`. "
            f"Name them with --columns {join_words(names)}."
        )
    if "text_pair" in columns and not (workload.takes_pairs or _is_ranked(source, workload)):
        words = join_words([f"text={columns['text']}", "text_pair="])
        or_rank = (
            f", or --columns {join_words(names)} to rank the second for the first" if workload.ranks_passages else ""
        )
        raise PlanningError(
            f"{path} holds pairs of texts, and {model.label} takes one text. "
            f"Give --columns {words} to use only the first{or_rank}."
        )
    if (workload.takes_pairs or _is_ranked(source, workload)) and "text_pair" in source.column_warnings:
        raise UsageError(source.column_warnings["text_pair"])


def _query_notes(index: RowIndex, rows: list[Row], model: ModelInfo, workload: Workload) -> list[str]:
    """Return a note on the drawn queries. Raise PlanningError if a label is no relevance, or nothing can be ranked."""
    grades = {label: parse_relevance(label, index.source.path) for label in sorted(index.labels)}
    pairs = [(row.text, row.text_pair, row.answer) for row in rows]
    by_query = defaultdict[str | None, list[float | None]](list)
    for query, _, label in pairs if grades else set(pairs):
        by_query[query].append(grades.get(label or ""))
    if grades and not any(grades.values()):
        raise PlanningError(f"every relevance label in {index.source.path} is 0, so no order is better than another.")
    if workload.takes_pairs and all(len(set(own) if grades else own) == 1 for own in by_query.values()):
        raise PlanningError(
            f"no query in {index.source.path} has two passages{' of different relevance' if grades else ''}, so "
            f"{model.label} has nothing to rank. Give each query a row for each of its candidates."
        )
    what = "its own passages" if workload.takes_pairs or lists_candidates(by_query.values()) else "all their passages"
    return [f"They hold {pluralize(len(by_query), 'query')}, and each ranks {what}."]


def _describe_source(index: RowIndex) -> str:
    source = index.source
    used = {role: name for role, name in source.columns.items() if role not in get_args(Target) or role == index.target}
    if source.has_queries:
        used = {
            next((alias for alias in TEXT_ROLES if TEXT_ROLES[alias] == role), role): name
            for role, name in used.items()
        }
    columns = f", with the columns {join_words([f'{role}={name}' for role, name in used.items()])}" if used else ""
    folders = ", labelled by their folders" if index.target and source.has_class_folders else ""
    boxes = ", with labelled boxes" if index.target == "boxes" else ""
    return f"{source.path.name} has {pluralize(index.rows, 'row')} of {source.kind}{columns}{folders}{boxes}."


def _label_notes(index: RowIndex, model: ModelInfo) -> list[str]:
    """Return a note on how the labels map to the model's classes. Raise PlanningError if they cannot be mapped.

    A model file is never refused here, since only running it shows whether it is a classifier at all.
    """
    if not index.labels or (index.source.has_queries and not model_class_names(model)):
        return []
    labels, classes = index.known_labels, model_class_names(model)
    later = [
        f"The labels {abbreviated_list(labels.names)} are matched to the classes of {model.label} once it is loaded."
    ]
    if not classes or all(map(SYNSET.fullmatch, labels.names)):
        return later
    try:
        match, *others = candidate_matches(labels, classes)
    except PlanningError as error:
        if model.path and os.path.isfile(model.path):
            return later
        raise PlanningError(f"{model.label} on {index.source.path.name}: {error}") from error
    pairs = [f"{label} -> {n} ({classes[n]})" for label, n in sorted(match.classes.items(), key=lambda pair: pair[1])]
    is_a_guess = match.guess or others or (index.target == "boxes" and not labels.order)
    doubt = " That is a guess, which the reference's answers must confirm." if is_a_guess else ""
    return [f"The labels map to the classes of {model.label} so: {abbreviated_list(pairs)}.{doubt}"]


def _left_out_warnings(index: RowIndex) -> Iterator[Notice]:
    if index.left_out:
        yield WarningKind.SKIPPED_SAMPLES.message(f"in {index.source.path.name}, {index.left_out}")


def _overlap_warnings(scored: list[Row], calibration_rows: list[Row]) -> Iterator[Notice]:
    seen = {row.identity for row in calibration_rows}
    if shared := sum(row.identity in seen for row in scored):
        detail = f"{pluralize(shared, 'scored sample')} also calibrated it, and so add no evidence to its verdict"
        yield WarningKind.CALIBRATED_ON_SCORED_DATA.message(detail)


def _repeat_warnings(scored: list[Row]) -> Iterator[Notice]:
    distinct = len({row.identity for row in scored})
    if distinct < MIN_DISTINCT_SHARE * len(scored):
        detail = f"only {distinct:,} of {len(scored):,} differ, and copies add no evidence to a verdict on quality"
        yield WarningKind.REPEATED_SAMPLES.message(detail)
