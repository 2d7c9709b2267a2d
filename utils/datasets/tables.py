"""Text with a sample on each line, and tables: CSV, TSV, JSON Lines and Parquet."""

import contextlib
import csv
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from veribench.core.errors import UsageError
from veribench.core.quality import Target
from veribench.utils.datasets.rows import Row, Source, Stray, media_of

# Each column, with the other names that it goes by.
COLUMNS = {
    "text": ("text", "sentence"),
    "text_pair": ("text_pair", "text_b", "text2", "sentence2", "hypothesis"),
    "file": ("file", "file_name", "filename", "path"),
    "label": ("label", "class"),
    "transcript": ("transcript", "transcription"),
}
DELIMITERS = ",;\t|"
LINES_ABOVE_THE_HEADER = 20
LONGEST_LINE = 10_000_000

# Where a record is, and its values by the names in COLUMNS.
Records = Iterator[tuple[str, dict[str, Any]]]


def open_text(path: Path) -> Source:
    """Excel saves a table with tabs as .txt too."""
    first = next(_lines(path), "")
    if "\t" in first and _is_a_header(first.split("\t")):
        return open_delimited(path)

    def rows() -> Iterator[Row]:
        return (Row(f"line {n}", text=line.strip()) for n, line in enumerate(_lines(path), 1) if line.strip())

    return Source(path, "text", rows)


def open_delimited(path: Path) -> Source:
    start = list(itertools.islice(_lines(path), LINES_ABOVE_THE_HEADER))
    for above, line in enumerate(start):
        headers = [(next(csv.reader([line], delimiter=each, skipinitialspace=True), []), each) for each in DELIMITERS]
        if found := [(len(header), each) for header, each in headers if _is_a_header(header)]:
            width, delimiter = max(found, key=lambda pair: pair[0])
            if width == 1 and path.suffix.lower() != ".csv":
                delimiter = "\t"
            quoting = csv.QUOTE_NONE if delimiter == "\t" and not _is_quoted(path) else csv.QUOTE_MINIMAL
            return _source(path, partial(_delimited, path, above, delimiter, quoting))
    raise _no_columns(path, f"it begins with {next((line.strip()[:80] for line in start if line.strip()), '')!r}")


def open_json_lines(path: Path) -> Source:
    return _source(path, partial(_json_lines, path))


def open_parquet(path: Path) -> Source:
    return _source(path, partial(_parquet, path))


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding) as file:
        try:
            for line in iter(partial(file.readline, LONGEST_LINE), ""):
                if len(line) == LONGEST_LINE or "\0" in line:
                    raise UsageError(f"{path} is not text, or has a line of over {LONGEST_LINE:,} characters.")
                yield line
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8, or as CSV UTF-8.") from error


def _plain(name: object) -> str:
    return "_".join(str(name).casefold().split())


def _chosen(names: Iterable[str]) -> dict[str, str]:
    """Each of our columns, with its name in the table."""
    by_plain = {_plain(name): name for name in names}
    return {ours: by_plain[found[0]] for ours, same in COLUMNS.items() if (found := [n for n in same if n in by_plain])}


def _is_a_header(names: list[str]) -> bool:
    return bool(_chosen(names).keys() & {"text", "file"})


def _no_columns(path: Path, found: str) -> UsageError:
    return UsageError(
        f"{path} has no column `text` or `file`; {found}. Name one so, and the right answers `label` or `transcript`."
    )


def _is_quoted(path: Path) -> bool:
    """Spreadsheets quote a TSV as they do a CSV. Programs mostly do not, and then a quotation mark is just text."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    with contextlib.suppress(csv.Error):
        sum(1 for _ in csv.reader(_lines(path), delimiter="\t", strict=True))
        return True
    return False


def _delimited(path: Path, above: int, delimiter: str, quoting: Any) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines = itertools.islice(_lines(path), above, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    start = above + 1
    try:
        header = next(reader)
        places = {ours: header.index(theirs) for ours, theirs in _chosen(header).items()}
        if twice := [header[n] for n in places.values() if list(map(_plain, header)).count(_plain(header[n])) > 1]:
            raise UsageError(f"{path} has two columns named {twice[0]}. Remove one.")
        start += 1
        for values in reader:
            if "".join(values[len(header) :]).strip():
                raise UsageError(
                    f"line {start} of {path} has {len(values)} fields, and the header has {len(header)}. "
                    f"Put quotation marks around a text that holds {delimiter!r}."
                )
            if "".join(values).strip() and values != header:
                yield f"line {start}", {ours: values[n] if n < len(values) else None for ours, n in places.items()}
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {start} of {path} has a stray quotation mark ({error}). Double it.") from error


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"line {number} of {path} is not a whole JSON object. JSON Lines has one on each line.")
        yield f"line {number}", {ours: record[theirs] for ours, theirs in _chosen(record).items()}


def _parquet(path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError(f"reading {path} needs pyarrow. Run `pip install pyarrow`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if not _is_a_header(names := file.schema_arrow.names):
                raise _no_columns(path, f"it has {', '.join(names[:10])}")
            chosen = _chosen(names)
            batches = file.iter_batches(1000, columns=list(chosen.values()), use_threads=False)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                yield f"row {number}", {ours: record[theirs] for ours, theirs in chosen.items()}
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}).") from error


def _source(path: Path, records: Callable[[], Records]) -> Source:
    start = [record for _, record in itertools.islice(records(), 1000)]
    columns = {name for record in start for name in record}
    if not start:
        raise UsageError(f"{path} has no rows.")
    if not columns & {"text", "file"}:
        raise _no_columns(path, "its records have other keys")
    kind = next(filter(None, (media_of(str(record.get("file")).strip()) for record in start)), None)
    if not kind and "text" not in columns:
        raise UsageError(f"the column `file` of {path} names no picture or audio file: {start[0].get('file')!r:.80}.")
    if not kind and any(record.get("text_pair") for record in start):
        raise UsageError(
            f"{path} holds pairs of texts, and only the first of each would be read. "
            "Give the model as an ONNX file and its tokenizer's arrays as an .npz, or remove the second text's column."
        )
    answers: Target = "transcript" if kind == "audio" else "label"
    column = "text" if kind == "audio" and "transcript" not in columns else answers

    def rows() -> Iterator[Row | Stray]:
        for place, record in records():
            value, answer = (
                _value(record, name, f"{place} of {path}") for name in ("file" if kind else "text", column)
            )
            if not value:
                yield Stray(place, f"without a {'file' if kind else 'text'}")
            elif kind:
                yield Row(value, answer, file=_located(path.parent, value))
            else:
                yield Row(place, answer, text=value)

    return Source(path, kind or "text", rows, answers if column in columns else None)


def _value(record: Mapping[str, Any], column: str, where: str) -> str | None:
    value = record.get(column)
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"the {column} in {where} is a {type(value).__name__}, and must be one value.")
    return None if value is None or value != value else str(value).strip() or None


def _located(folder: Path, name: str) -> str:
    """A relative path starts at the table's folder."""
    as_written = os.path.join(folder, os.path.expanduser(name))
    return as_written if os.path.exists(as_written) else as_written.replace("\\", "/")
