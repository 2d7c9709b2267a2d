"""Makes samples of a table's records, or of a text file's lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.schema.quality import Columns, Role, Target
from veribench.utils.datasets.columns import LABELS, Start, choose_columns, is_a_header, plain
from veribench.utils.datasets.parquet import PARQUET_ENDINGS, parquet_table
from veribench.utils.datasets.rows import Record, Row, Source, Stray, Table
from veribench.utils.datasets.text_files import delimited_table, json_table, lines_of

DELIMITED_ENDINGS = (".csv", ".tsv", ".tab")
JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
TABLE_ENDINGS = (*DELIMITED_ENDINGS, *JSON_ENDINGS, *PARQUET_ENDINGS)
TEXT_ENDINGS = (".txt", ".text", ".raw", ".tokens", ".md", "")
RECORDS_TO_CHOOSE_BY = 1000
MOST_BYTES_TO_CHOOSE_BY = 20_000_000  # of embedded files


def open_text(path: Path, given: Columns) -> Source:
    """Open a file with a sample on each line. A table may be saved as .txt too, which its header shows."""
    first = next(lines_of(path), "")
    names = first.split("\t") if "\t" in first else [] if " " in first.strip() else re.split("[,;]", first)
    if len(names) > 1 and (is_a_header(names, given) or not set(LABELS).isdisjoint(map(plain, names))):
        return source_of(delimited_table(path, given), given)

    def rows() -> Iterator[Row]:
        return (Row(f"line {n}", text=line.strip()) for n, line in enumerate(lines_of(path), 1) if line.strip())

    return Source(path, "text", rows)


def open_table(path: Path, given: Columns) -> Table:
    if (ending := path.suffix.lower()) in PARQUET_ENDINGS:
        return parquet_table(path, [path])
    return json_table(path) if ending in JSON_ENDINGS else delimited_table(path, given)


def source_of(table: Table, given: Columns) -> Source:
    choice = choose_columns(table.path, _start_of(table), given)
    columns = choice.columns
    answers: Target = "transcript" if choice.kind == "audio" else "label"

    def row_of(record: Record) -> Row | Stray:
        answer = _value(record, answers, columns)
        if choice.kind != "text":
            return _with_a_file(record, columns, answer)
        text, second = _value(record, "text", columns), _value(record, "text_pair", columns)
        if not text or ("text_pair" in columns and not second):
            return Stray(record.place, "without a second text" if text else "without a text")
        return Row(record.place, answer, text=text, text_pair=second)

    return Source(
        table.path,
        choice.kind,
        lambda: map(row_of, table.records()),
        answers if answers in columns else None,
        columns=columns,
        doubts=choice.doubts,
        class_order=table.class_names.get(columns.get("label", ""), []),
    )


def _start_of(table: Table) -> Start:
    values: dict[str, list[Any]] = {}
    count = size = 0
    for record in table.records():
        for name, value in record.values.items():
            content = value.get("bytes") if isinstance(value, dict) else value
            size += len(content) if isinstance(content, bytes) else 0
            values.setdefault(name, []).extend([] if _is_missing(value) else [value])
        if (count := count + 1) == RECORDS_TO_CHOOSE_BY or size > MOST_BYTES_TO_CHOOSE_BY:
            return Start(values, False, table.media)
    if not count:
        raise UsageError(f"{table.path} has no rows.")
    return Start(values, True, table.media)


def _is_missing(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _value(record: Record, role: Role, columns: Columns) -> str | None:
    if role not in columns or _is_missing(value := record.values.get(columns[role])):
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


def _with_a_file(record: Record, columns: Columns, answer: str | None) -> Row | Stray:
    """Hugging Face stores a file as {bytes, path}, where the path counts only if the bytes are missing."""
    value = record.values.get(columns["file"])
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return Row(record.place, answer, embedded=value)
    if not isinstance(value, str) or not (name := value.strip()):
        return Stray(record.place, "without a file")
    as_written = os.path.join(record.file.parent, os.path.expanduser(name))
    return Row(name, answer, file=as_written if os.path.exists(as_written) else as_written.replace("\\", "/"))
