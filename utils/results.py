"""Reads run files, journals and the history, and says where each is in the output folder."""

import codecs
import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from veribench.core.common.errors import UsageError
from veribench.core.common.files import check_starts_as_json, read_bytes
from veribench.core.common.formatting import format_size
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.schema import FORMAT, HistoryEntry, Result, Run

from pydantic import BaseModel, ValidationError

HISTORY_FILE = "history.jsonl"
MAX_RUN_BYTES = 2_000_000_000
MAX_LINE_BYTES = 64_000_000
ModelT = TypeVar("ModelT", bound=BaseModel)


class NewerFormatError(UsageError):
    """A stored file has a format that only a later version of Veribench can read."""


def run_path(output_dir: Path, run_id: str) -> Path:
    """Return the path of a run's file."""
    return output_dir / f"run_{run_id}.json"


def journal_path(output_dir: Path, run_id: str) -> Path:
    """Return the path of the journal, which holds each round and result of an unfinished run."""
    return log_dir(output_dir, run_id) / "journal.jsonl"


def run_lock_path(output_dir: Path, run_id: str) -> Path:
    """Return the path of the lock that is held for as long as the run is in progress."""
    return log_dir(output_dir, run_id) / "running.lock"


def history_lock_path(output_dir: Path) -> Path:
    """Return the path of the lock that is held while the history is written."""
    return output_dir / "logs" / "history.lock"


def _validate(model: type[ModelT], fields: Any, where: str) -> ModelT:
    """Return the JSON as that model, or raise UsageError. `where` names the file or line in the message."""
    version = fields.get("format", FORMAT) if isinstance(fields, dict) else FORMAT
    if isinstance(version, int | float) and version > FORMAT:
        raise NewerFormatError(
            f"{where} has format {version}, and this version reads up to {FORMAT}. Upgrade Veribench."
        )
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise UsageError(f"{where} is damaged: {location or 'top level'}: {first_error['msg'].lower()}.") from error


def read_run(path: Path) -> Run:
    """Return the run in a file, or raise UsageError with the reason why it cannot be read.

    An unfinished run also gets the results from its journal.
    """
    check_starts_as_json(path, "a Veribench run file")
    text = read_bytes(path, MAX_RUN_BYTES).removeprefix(codecs.BOM_UTF8)
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " For a history, use --history." if path.suffix == ".jsonl" else " Was it cut short?"
        raise UsageError(f"{path} is not valid JSON: {error}.{hint}") from error
    if (
        not isinstance(fields, dict)
        or "format" not in fields
        or (fields["format"] == FORMAT and "results" not in fields)
    ):
        raise UsageError(f'{path} is not a Veribench run file: it has no "format" and "results".')
    run = _validate(Run, fields, str(path))
    if run.pending:
        _add_journal_results(run, path.parent)
    for name, count in Counter(result.id for result in run.results).items():
        if count > 1:
            raise UsageError(f"{path} is damaged: two results have the id {name}.")
    return run


def _add_journal_results(run: Run, output_dir: Path) -> None:
    """Add to an unfinished run the results that reached its journal after its file was last written."""
    finished = {result.id for result in run.results}
    entries = read_journal(output_dir, run.run_id)
    journal_results = [Result.model_validate(entry["result"]) for entry in entries if "result" in entry]
    run.results += [result for result in journal_results if result.id not in finished]
    finished |= {result.id for result in journal_results}
    if run.contenders:
        run.contenders += [cell for cell in run.pending if cell.id in finished]
    run.pending = [cell for cell in run.pending if cell.id not in finished]


def read_journal(output_dir: Path, run_id: str) -> Iterator[dict[str, Any]]:
    """Yield the entries of a run's journal, if it has one."""
    return read_json_lines(journal_path(output_dir, run_id))


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each valid line of a JSON Lines file. A missing file has none."""
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            yield json.loads(line)
        except ValueError:
            continue  # a crash cut the line short, or it is still being written


@contextlib.contextmanager
def _open_history(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb", buffering=1 << 18) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}.") from error


def read_history_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Yield the line number, the byte offset and the content of each line that is not blank."""
    with _open_history(path) as file:
        offset = 0
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
            if len(line) == MAX_LINE_BYTES:
                raise UsageError(
                    f"line {number} of {path} is over {format_size(MAX_LINE_BYTES / 1e9)}, so it is not a history file."
                )
            if not line.isspace():
                yield number, offset, line.removeprefix(codecs.BOM_UTF8)
            offset += len(line)


def read_lines_at(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    """Yield the line that starts at each of the byte offsets."""
    with _open_history(path) as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline().removeprefix(codecs.BOM_UTF8)


def parse_history_entry(line: bytes, where: str) -> HistoryEntry:
    """Return a history line as a fully validated entry, or raise UsageError, which names the line as `where`."""
    try:
        return _validate(HistoryEntry, json.loads(line), where)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is torn or not JSON{' in UTF-8' if 0 in line else ''}.") from error


def report_unreadable(line: bytes, number: int, path: Path, warn: Callable[[str], object]) -> None:
    """Warn about the fault in a history line that a fast reader rejected. A newer format raises NewerFormatError."""
    try:
        parse_history_entry(line, f"line {number} of {path}")
    except NewerFormatError:
        raise
    except UsageError as error:
        warn(f"{error} Skipped.")
    else:
        warn(f"line {number} of {path} holds a value of the wrong type. Skipped.")
