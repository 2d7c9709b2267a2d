"""Turn the records of a table, or the lines of a text file, into samples."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from veribench.core.common.errors import UsageError
from veribench.core.schema.quality import Columns, Role
from veribench.utils.datasets.columns import (
    LABEL_COLUMNS,
    TablePreview,
    choose_columns,
    has_known_column,
    normalize_column_name,
)
from veribench.utils.datasets.csv_and_json import delimited_table, json_table, read_lines
from veribench.utils.datasets.parquet import PARQUET_EXTENSIONS, parquet_table
from veribench.utils.datasets.rows import DataSource, DataTable, Row, TableRecord, UnusableRow

DELIMITED_EXTENSIONS = (".csv", ".tsv", ".tab")
JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
TABLE_EXTENSIONS = (*DELIMITED_EXTENSIONS, *JSON_EXTENSIONS, *PARQUET_EXTENSIONS)
TEXT_EXTENSIONS = (".txt", ".text", ".raw", ".tokens", ".md", "")
PREVIEW_RECORDS = 1000
MAX_PREVIEW_BYTES = 20_000_000  # of embedded files


def open_text(path: Path, user_columns: Columns) -> DataSource:
    """Open a text file with a sample on each line, or as a table if its first line is a header."""
    first = next(read_lines(path), "")
    if "\t" in first:
        names = first.split("\t")
    elif " " in first.strip():  # a sentence may hold commas too
        names = []
    else:
        names = re.split("[,;]", first)
    if len(names) > 1 and (
        has_known_column(names, user_columns) or not set(LABEL_COLUMNS).isdisjoint(map(normalize_column_name, names))
    ):
        return table_source(delimited_table(path, user_columns), user_columns)

    def rows() -> Iterator[Row]:
        return (Row(f"line {n}", text=line.strip()) for n, line in enumerate(read_lines(path), 1) if line.strip())

    return DataSource(path, "text", rows)


def open_table(path: Path, user_columns: Columns) -> DataTable:
    """Open a Parquet, JSON or delimited table, according to the file's extension."""
    ending = path.suffix.lower()
    if ending in PARQUET_EXTENSIONS:
        return parquet_table(path, [path])
    return json_table(path) if ending in JSON_EXTENSIONS else delimited_table(path, user_columns)


def table_source(table: DataTable, user_columns: Columns) -> DataSource:
    """Choose a table's columns, and return a source that makes a sample of each record."""
    choice = choose_columns(table.path, _preview(table), user_columns)
    columns = choice.columns
    answers: Literal["label", "transcript"] = "transcript" if choice.kind == "audio" else "label"

    def row_of(record: TableRecord) -> Row | UnusableRow:
        answer = _text_value(record, answers, columns)
        if choice.kind != "text":
            return _file_row(record, columns, answer)
        text, second = _text_value(record, "text", columns), _text_value(record, "text_pair", columns)
        if not text or ("text_pair" in columns and not second):
            return UnusableRow(record.place, "without a second text" if text else "without a text")
        return Row(record.place, answer, text=text, text_pair=second)

    return DataSource(
        table.path,
        choice.kind,
        lambda: map(row_of, table.records()),
        answers if answers in columns else None,
        columns=columns,
        column_warnings=choice.column_warnings,
        class_order=table.class_names.get(columns.get("label", ""), []),
    )


def _preview(table: DataTable) -> TablePreview:
    """Return the table's first records by column. Raise UsageError if it has none."""
    values: dict[str, list[Any]] = {}
    count = size = 0
    for record in table.records():
        for name, value in record.values.items():
            content = value.get("bytes") if isinstance(value, dict) else value
            size += len(content) if isinstance(content, bytes) else 0
            column = values.setdefault(name, [])
            if not _is_missing(value):
                column.append(value)
        count += 1
        if count == PREVIEW_RECORDS or size > MAX_PREVIEW_BYTES:
            return TablePreview(values, False, table.media)
    if not count:
        raise UsageError(f"{table.path} has no rows.")
    return TablePreview(values, True, table.media)


def _is_missing(value: Any) -> bool:
    """Return whether a value is None, NaN or blank."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _text_value(record: TableRecord, role: Role, columns: Columns) -> str | None:
    """Return a record's value for a role as text, or None if it is missing. Raise UsageError for a list or dict."""
    value = record.values.get(columns[role]) if role in columns else None
    if _is_missing(value):
        return None
    if isinstance(value, list | dict):
        remedy = f" To score without it, give --columns {role}=" if role in ("label", "transcript") else ""
        if isinstance(value, dict) and all(str(key).isdecimal() for key in value):
            remedy = ' With pandas, save it by to_json(orient="records").'
        raise UsageError(f"the {role} in {record.where} is a {type(value).__name__}, and must be one value.{remedy}")
    try:
        return (value.decode() if isinstance(value, bytes) else str(value)).strip() or None
    except UnicodeDecodeError as error:
        raise UsageError(f"the {role} in {record.where} is bytes that are not UTF-8 text.") from error


def _file_row(record: TableRecord, columns: Columns, answer: str | None) -> Row | UnusableRow:
    """Return the sample for a record that names or embeds a file.

    Hugging Face stores a file as {bytes, path}, where the path counts only if the bytes are missing.
    """
    value = record.values.get(columns["file"])
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Row(record.place, answer, embedded=value)
    if not isinstance(value, str) or not (name := value.strip()):
        return UnusableRow(record.place, "without a file")
    as_written = os.path.join(record.file.parent, os.path.expanduser(name))
    return Row(name, answer, file=as_written if os.path.exists(as_written) else as_written.replace("\\", "/"))
