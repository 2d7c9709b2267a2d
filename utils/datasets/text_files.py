"""Reads the records of data that is saved as text: plain lines, CSV, TSV, JSON Lines and a JSON array."""

import contextlib
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from veribench.core.common.errors import UsageError
from veribench.core.schema.quality import Columns
from veribench.utils.datasets.columns import is_a_header, no_columns, plain
from veribench.utils.datasets.rows import Record, Table

DELIMITERS = ",;\t|"
LINES_ABOVE_THE_HEADER = 20
LONGEST_NAME_WORDS = 3
RECORDS_TO_COMPARE_WITH = 1000
MOST_ROWS_BY_CHANCE = 4  # lines of one text that may each happen to have the shape of a row
BETWEEN_ITEMS = re.compile(r"[\s,]*")
LONGEST_LINE = 10_000_000
CHARACTERS_AT_ONCE = 1 << 16


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8, or as CSV UTF-8.") from error


def lines_of(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for line in iter(partial(file.readline, LONGEST_LINE), ""):
            if len(line) == LONGEST_LINE or "\0" in line:
                raise UsageError(f"{path} is not text, or has a line of over {LONGEST_LINE:,} characters.")
            yield line


def delimited_table(path: Path, given: Columns) -> Table:
    """Open a CSV or TSV file, whose header is the first line that names a known column."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    start = list(itertools.islice(lines_of(path), LINES_ABOVE_THE_HEADER))
    rows = {
        each: [next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for line in start]
        for each in DELIMITERS
    }
    headers = ((n, [each for each in DELIMITERS if _is_the_header(rows[each], n, given)]) for n in range(len(start)))
    # With --columns, the first line stands in, so that the error can suggest the name that was meant.
    above, delimiters = next(
        (each for each in headers if each[1]), (0, list(DELIMITERS) if start and any(given.values()) else [])
    )
    if not delimiters:
        first = next((line.strip()[:80] for line in start if line.strip()), "")
        raise no_columns(path, f"it begins with {first!r}, which must be its header")
    delimiter = max(delimiters, key=lambda each: len(rows[each][above]))
    if (width := len(rows[delimiter][above])) == 1 and path.suffix.lower() != ".csv":
        delimiter = "\t"
    quoting = csv.QUOTE_MINIMAL if _is_quoted(path, above, delimiter, width) else csv.QUOTE_NONE
    return Table(path, partial(_delimited, path, above, delimiter, quoting))


def _is_the_header(rows: list[list[str]], number: int, given: Columns) -> bool:
    """A row whose label is `text` or `question` is no header. It follows a full row, and recurs or holds a sentence."""
    row = rows[number]
    if not is_a_header(row, given):
        return False
    follows_a_row = number > 0 and len(row) > 1 and len(list(filter(None, rows[number - 1]))) == len(row)
    recurs = any(other != row and is_a_header(other, given) for other in rows)
    return not (follows_a_row and (recurs or any(len(name.split()) > LONGEST_NAME_WORDS for name in row)))


def _records_with_lines(path: Path, above: int, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the first line's number, the fields and the lines of each record, if quotation marks enclose fields."""
    lines, copies = itertools.tee(itertools.islice(lines_of(path), above, None))
    reader, done = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 0
    for fields in reader:
        yield above + done + 1, fields, list(itertools.islice(copies, reader.line_num - done))
        done = reader.line_num


def _is_quoted(path: Path, above: int, delimiter: str, width: int) -> bool:
    """Spreadsheets quote a TSV as they do a CSV. Programs mostly do not, and then a quotation mark is just text."""
    spans_rows: Counter[bool] = Counter()  # for each record of several lines, whether those look like rows
    first_line = 0
    try:
        usual = _UsualRows(
            list(itertools.islice(_records_with_lines(path, above, delimiter), RECORDS_TO_COMPARE_WITH)), delimiter
        )
        for number, fields, lines in _records_with_lines(path, above, delimiter):
            if len(lines) > 1:
                spans_rows[looks_so := usual.are_swallowed_by(fields, lines)] += 1
                first_line = first_line or (number if looks_so else 0)
    except csv.Error:
        return delimiter != "\t"  # reading a CSV will name the line
    if spans_rows[True] and (delimiter != "\t" or width == 1) and not spans_rows[False]:
        raise UsageError(
            f"line {first_line} of {path} opens a quotation that closes in a later line, and the lines between look "
            "like rows. If they are, quote each text and double the quotation marks inside it. If they are one text, "
            "save the table as JSON Lines."
        )
    return spans_rows[True] <= spans_rows[False] or delimiter != "\t"


class _UsualRows:
    """The shapes of a table's lines, and its labels. They tell swallowed rows from a text of several lines."""

    def __init__(self, records: list[tuple[int, list[str], list[str]]], delimiter: str) -> None:
        self._delimiter = delimiter
        self._shapes = {self._shape(lines[0]) for _, fields, lines in records if len(lines) == 1 and fields}
        columns = itertools.zip_longest(*(fields for _, fields, _ in records[1:]), fillvalue="")
        filled = ([value for value in column if value and "\n" not in value] for column in columns)
        self._labels = {value for values in filled if 2 * len(set(values)) <= len(values) for value in values}

    def _shape(self, line: str) -> tuple[int, bool]:
        return line.count(self._delimiter), line.startswith(self._delimiter)

    def are_swallowed_by(self, fields: list[str], lines: list[str]) -> bool:
        """Return whether the lines of one quoted record look like rows of their own."""
        delimiter, lines = self._delimiter, [line for line in lines if line.strip()]
        rows = [line for line in lines if self._shape(line) in self._shapes]
        pieces = (piece for text in fields if "\n" in text for piece in text.replace("\n", delimiter).split(delimiter))
        labelled = sum(piece.strip() in self._labels for piece in pieces)
        if self._labels and len(lines) <= MOST_ROWS_BY_CHANCE and 2 * labelled < len(lines):
            return False
        if delimiter == "\t":
            return len(rows) > max(1, len(lines) / 2)
        # Prose holds commas too, though mostly with a space after them.
        return 2 < len(lines) == sum(delimiter in row and f"{delimiter} " not in row for row in rows)


def _delimited(path: Path, above: int, delimiter: str, quoting: Any) -> Iterator[Record]:
    lines = itertools.islice(lines_of(path), above, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    start = above + 1
    try:
        header = next(reader)
        if twice := [name for name, count in Counter(map(plain, header)).items() if name and count > 1]:
            raise UsageError(f"{path} has two columns named {twice[0]}. Remove one.")
        start += 1
        for values in reader:
            if "".join(values[len(header) :]).strip():
                raise UsageError(
                    f"line {start} of {path} has {len(values)} fields, and the header has {len(header)}. "
                    f"Put quotation marks around a text that holds {delimiter!r}."
                )
            if "".join(values).strip() and values != header:
                yield Record(f"line {start}", dict(itertools.zip_longest(header, values[: len(header)])), path)
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {start} of {path} has a stray quotation mark ({error}). Double it.") from error


def json_table(path: Path) -> Table:
    """Open an array of objects, or a file with one object on each line."""
    with _opened(path) as file:
        is_an_array = file.read(CHARACTERS_AT_ONCE).lstrip().startswith("[")
    return Table(path, partial(_json_array if is_an_array else _json_lines, path))


def _json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(
                f"line {number} of {path} is not a whole JSON object. Save one on each line, or an array of them."
            )
        yield Record(f"line {number}", record, path)


def _json_array(path: Path) -> Iterator[Record]:
    """Decode an item at a time with `json`, since the streaming libraries refuse the NaN that Python writes."""
    decoder, number = json.JSONDecoder(), 0
    with _opened(path) as file:
        text, place = file.read(CHARACTERS_AT_ONCE).lstrip(), 1
        while not text.startswith("]", place := BETWEEN_ITEMS.match(text, place).end()):  # type: ignore[union-attr]
            try:
                item, place = decoder.raw_decode(text, place)
            except (ValueError, RecursionError) as error:
                text, place = text[place:], 0
                if len(text) > LONGEST_LINE or not (more := file.read(max(CHARACTERS_AT_ONCE, len(text)))):
                    raise UsageError(
                        f"{path} is not a whole JSON array: item {number + 1} is broken or cut short."
                    ) from error
                text += more
                continue
            number += 1
            if not isinstance(item, dict):
                raise UsageError(f'item {number} of {path} is not an object such as {{"text": "..."}}.')
            yield Record(f"item {number}", item, path)
        if (text[place + 1 :] + file.read(CHARACTERS_AT_ONCE)).strip():
            raise UsageError(f"{path} is not a whole JSON array: more follows after item {number}, where it ends.")
