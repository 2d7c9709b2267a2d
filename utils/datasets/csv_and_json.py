"""Read data that is saved as text: plain lines, CSV, TSV, JSON Lines or a JSON array."""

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
from veribench.utils.datasets.columns import has_known_column, has_label_column, no_columns_error, normalize_column_name
from veribench.utils.datasets.rows import DataTable, TableRecord

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20
MAX_COLUMN_NAME_WORDS = 3
RECORDS_TO_COMPARE_WITH = 1000
MAX_ROWS_BY_CHANCE = 4  # a text of up to this many lines may look like rows by chance
BETWEEN_ITEMS = re.compile(r"[\s,]*")
MAX_LINE_LENGTH = 10_000_000
CHUNK_CHARACTERS = 1 << 16


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as text, detecting its Unicode encoding. Raise UsageError if it is in another encoding."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8, or as CSV UTF-8.") from error


def read_lines(path: Path) -> Iterator[str]:
    """Yield a text file's lines. Raise UsageError if the file is binary or a line is too long."""
    with _open_text(path) as file:
        for line in iter(partial(file.readline, MAX_LINE_LENGTH), ""):
            if len(line) == MAX_LINE_LENGTH or "\0" in line:
                raise UsageError(f"{path} is not text, or has a line of over {MAX_LINE_LENGTH:,} characters.")
            yield line


def read_start(path: Path) -> str:
    """Return the beginning of a text file."""
    with _open_text(path) as file:
        return file.read(CHUNK_CHARACTERS)


def delimited_table(path: Path, user_columns: Columns) -> DataTable:
    """Open a CSV or TSV file, detecting its header, its delimiter and whether its fields are quoted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    first_lines = list(itertools.islice(read_lines(path), HEADER_SEARCH_LINES))
    rows = {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in first_lines]
        for delimiter in DELIMITERS
    }
    header_index, delimiters = _find_header(rows, user_columns)
    if not delimiters and first_lines and any(user_columns.values()):
        # With --columns, the first line stands in, so that the error can suggest the name that was meant.
        delimiters = list(DELIMITERS)
    if not delimiters:
        first = next((line.strip()[:80] for line in first_lines if line.strip()), "")
        raise no_columns_error(path, f"it begins with {first!r}, which must be its header")
    delimiter = max(delimiters, key=lambda candidate: len(rows[candidate][header_index]))
    width = len(rows[delimiter][header_index])
    if width == 1 and path.suffix.lower() != ".csv":
        delimiter = "\t"
    quoting = csv.QUOTE_MINIMAL if _is_quoted(path, header_index, delimiter, width) else csv.QUOTE_NONE
    return DataTable(path, partial(_delimited_records, path, header_index, delimiter, quoting))


def _find_header(rows: dict[str, list[list[str]]], user_columns: Columns) -> tuple[int, list[str]]:
    """Return the index of the first line that is a header, and the delimiters with which it is one.

    `rows` holds the file's first lines, as each delimiter splits them. Without a header, return (0, []).
    """
    for index in range(len(rows[DELIMITERS[0]])):
        delimiters = [delimiter for delimiter in DELIMITERS if _is_the_header(rows[delimiter], index, user_columns)]
        if delimiters:
            return index, delimiters
    return 0, []


def _is_the_header(rows: list[list[str]], index: int, user_columns: Columns) -> bool:
    """Return whether the row at `index` is the header, and not a data row whose label is a word like `text`.

    The two can be confused only below a full row, which may be a title or a header with unknown names. There, the
    header holds no sentence, and is the only row that names a known column or the only one that names the labels.
    """
    row = rows[index]
    if not has_known_column(row, user_columns):
        return False
    follows_a_full_row = index > 0 and len(row) > 1 and len(list(filter(None, rows[index - 1]))) == len(row)
    if not follows_a_full_row:
        return True
    if any(len(name.split()) > MAX_COLUMN_NAME_WORDS for name in row):
        return False
    others = [other for other in rows if other != row]
    if has_label_column(row, user_columns) and not any(has_label_column(other, user_columns) for other in others):
        return True
    return not any(has_known_column(other, user_columns) for other in others)


def _records_with_lines(path: Path, header_index: int, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each record's first line number, fields and lines, reading quotation marks as enclosing fields."""
    lines, copies = itertools.tee(itertools.islice(read_lines(path), header_index, None))
    reader, done = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 0
    for fields in reader:
        yield header_index + done + 1, fields, list(itertools.islice(copies, reader.line_num - done))
        done = reader.line_num


def _is_quoted(path: Path, header_index: int, delimiter: str, width: int) -> bool:
    """Return whether quotation marks enclose fields. Raise UsageError if one seems to swallow whole rows.

    Spreadsheets quote a TSV as they do a CSV. Programs mostly do not, and then a quotation mark is just text.
    """
    spans_rows: Counter[bool] = Counter()  # counts multi-line records, by whether their lines look like rows
    first_line = 0
    try:
        first_records = itertools.islice(_records_with_lines(path, header_index, delimiter), RECORDS_TO_COMPARE_WITH)
        usual = _UsualRows(list(first_records), delimiter)
        for number, fields, lines in _records_with_lines(path, header_index, delimiter):
            if len(lines) > 1:
                swallows_rows = usual.has_swallowed_rows(fields, lines)
                spans_rows[swallows_rows] += 1
                if swallows_rows and not first_line:
                    first_line = number
    except csv.Error:
        return delimiter != "\t"  # a TSV is then read unquoted, and reading a CSV reports the bad line
    if spans_rows[True] and (delimiter != "\t" or width == 1) and not spans_rows[False]:
        raise UsageError(
            f"line {first_line} of {path} opens a quotation that closes in a later line, and the lines between look "
            "like rows. If they are, quote each text and double the quotation marks inside it. If they are one text, "
            "save the table as JSON Lines."
        )
    return spans_rows[True] <= spans_rows[False] or delimiter != "\t"


class _UsualRows:
    """The usual shapes of a table's lines, and its labels. They tell swallowed rows from a multi-line text."""

    def __init__(self, records: list[tuple[int, list[str], list[str]]], delimiter: str) -> None:
        self._delimiter = delimiter
        self._shapes = {self._shape(lines[0]) for _, fields, lines in records if len(lines) == 1 and fields}
        columns = itertools.zip_longest(*(fields for _, fields, _ in records[1:]), fillvalue="")
        filled = ([value for value in column if value and "\n" not in value] for column in columns)
        self._labels = {value for values in filled if 2 * len(set(values)) <= len(values) for value in values}

    def _shape(self, line: str) -> tuple[int, bool]:
        """Return how many delimiters a line has, and whether it starts with one."""
        return line.count(self._delimiter), line.startswith(self._delimiter)

    def has_swallowed_rows(self, fields: list[str], lines: list[str]) -> bool:
        """Return whether the lines of one quoted record look like rows of their own."""
        delimiter, lines = self._delimiter, [line for line in lines if line.strip()]
        rows = [line for line in lines if self._shape(line) in self._shapes]
        pieces = (piece for text in fields if "\n" in text for piece in text.replace("\n", delimiter).split(delimiter))
        labelled = sum(piece.strip() in self._labels for piece in pieces)
        if self._labels and len(lines) <= MAX_ROWS_BY_CHANCE and 2 * labelled < len(lines):
            return False
        if delimiter == "\t":
            return len(rows) > max(1, len(lines) / 2)
        # Prose holds commas too, though mostly with a space after them.
        return 2 < len(lines) == sum(delimiter in row and f"{delimiter} " not in row for row in rows)


def _delimited_records(path: Path, header_index: int, delimiter: str, quoting: Any) -> Iterator[TableRecord]:
    """Yield the records below the header, skipping blank rows and repeated headers."""
    lines = itertools.islice(read_lines(path), header_index, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    line_number = header_index + 1
    try:
        header = next(reader)
        duplicates = [name for name, count in Counter(map(normalize_column_name, header)).items() if name and count > 1]
        if duplicates:
            raise UsageError(f"{path} has two columns named {duplicates[0]}. Remove one.")
        line_number += 1
        for values in reader:
            if "".join(values[len(header) :]).strip():
                raise UsageError(
                    f"line {line_number} of {path} has {len(values)} fields, and the header has {len(header)}. "
                    f"Put quotation marks around a text that holds {delimiter!r}."
                )
            if "".join(values).strip() and values != header:
                yield TableRecord(
                    f"line {line_number}", dict(itertools.zip_longest(header, values[: len(header)])), path
                )
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line_number} of {path} has a stray quotation mark ({error}). Double it.") from error


def json_table(path: Path) -> DataTable:
    """Open an array of objects, or a file with one object on each line."""
    is_an_array = read_start(path).lstrip().startswith("[")
    return DataTable(path, partial(_json_array if is_an_array else _json_lines, path))


def _json_lines(path: Path) -> Iterator[TableRecord]:
    for number, line in enumerate(read_lines(path), 1):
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
        yield TableRecord(f"line {number}", record, path)


def _json_array(path: Path) -> Iterator[TableRecord]:
    """Yield the objects of a JSON array, without loading the whole file.

    It decodes one item at a time with `json`, since the streaming libraries refuse the NaN that Python writes.
    """
    decoder, number = json.JSONDecoder(), 0
    with _open_text(path) as file:
        text, position = file.read(CHUNK_CHARACTERS).lstrip(), 1
        while True:
            position = BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
            if text.startswith("]", position):
                break
            try:
                item, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                # The item may only be cut off by the end of the buffer, so read more and try again.
                text, position = text[position:], 0
                if len(text) > MAX_LINE_LENGTH or not (more := file.read(max(CHUNK_CHARACTERS, len(text)))):
                    raise UsageError(
                        f"{path} is not a whole JSON array: item {number + 1} is broken or cut short."
                    ) from error
                text += more
                continue
            number += 1
            if not isinstance(item, dict):
                raise UsageError(f'item {number} of {path} is not an object such as {{"text": "..."}}.')
            yield TableRecord(f"item {number}", item, path)
        if (text[position + 1 :] + file.read(CHUNK_CHARACTERS)).strip():
            raise UsageError(f"{path} is not a whole JSON array: more follows after item {number}, where it ends.")
