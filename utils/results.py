"""Reading run files and the history."""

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
from veribench.core.common.formatting import size
from veribench.core.scheduler.cell_runner import log_dir
from veribench.core.schema import FORMAT, HistoryEntry, Result, Run

from pydantic import BaseModel, ValidationError

HISTORY = "history.jsonl"
MAX_RUN_BYTES = 2_000_000_000
MAX_LINE_BYTES = 64_000_000
Stored = TypeVar("Stored", bound=BaseModel)


class NewerFormat(UsageError):
    pass


def run_path(output_dir: Path, run_id: str) -> Path:
    return output_dir / f"run_{run_id}.json"


def journal_path(output_dir: Path, run_id: str) -> Path:
    """Holds each round and result of a run that is not finished yet."""
    return log_dir(output_dir, run_id) / "journal.jsonl"


def run_lock(output_dir: Path, run_id: str) -> Path:
    """Held for as long as the run goes on."""
    return log_dir(output_dir, run_id) / "running.lock"


def history_lock(output_dir: Path) -> Path:
    return output_dir / "logs" / "history.lock"


def _validated(model: type[Stored], fields: Any, where: str) -> Stored:
    version = fields.get("format", FORMAT) if isinstance(fields, dict) else FORMAT
    if isinstance(version, int | float) and version > FORMAT:
        raise NewerFormat(f"{where} has format {version}, and this version reads up to {FORMAT}. Upgrade Veribench.")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{where} is damaged: {place or 'top level'}: {first['msg'].lower()}.") from error


def read_run(path: Path) -> Run:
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
    run = _validated(Run, fields, str(path))
    if run.pending:  # the journal may be ahead of the file
        stored = {result.id for result in run.results}
        entries = journal(path.parent, run.run_id)
        late = [Result.model_validate(entry["result"]) for entry in entries if "result" in entry]
        run.results += [result for result in late if result.id not in stored]
        stored |= {result.id for result in late}
        run.contenders += [cell for cell in run.pending if cell.id in stored and run.contenders]
        run.pending = [cell for cell in run.pending if cell.id not in stored]
    for name, count in Counter(result.id for result in run.results).items():
        if count > 1:
            raise UsageError(f"{path} is damaged: two results have the id {name}.")
    return run


def journal(output_dir: Path, run_id: str) -> Iterator[dict[str, Any]]:
    return json_lines(journal_path(output_dir, run_id))


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            yield json.loads(line)
        except ValueError:
            continue  # torn by a crash, or still being written


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb", buffering=1 << 18) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}.") from error


def history_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank, after its number and its offset."""
    with _opened(path) as file:
        offset = 0
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES), b""), 1):
            if len(line) == MAX_LINE_BYTES:
                raise UsageError(f"line {number} of {path} is over {size(MAX_LINE_BYTES / 1e9)}, so it is no history.")
            if not line.isspace():
                yield number, offset, line.removeprefix(codecs.BOM_UTF8)
            offset += len(line)


def lines_at(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    with _opened(path) as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline().removeprefix(codecs.BOM_UTF8)


def entry_in(line: bytes, where: str) -> HistoryEntry:
    try:
        return _validated(HistoryEntry, json.loads(line), where)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is torn or not JSON{' in UTF-8' if 0 in line else ''}.") from error


def _entry_or_warning(line: bytes, number: int, path: Path, warn: Callable[[str], object]) -> HistoryEntry | None:
    try:
        return entry_in(line, f"line {number} of {path}")
    except NewerFormat:
        raise
    except UsageError as error:
        warn(f"{error} Skipped.")
        return None


def report_unreadable(line: bytes, number: int, path: Path, warn: Callable[[str], object]) -> None:
    """Says what is wrong with a line that a quicker reader has refused."""
    if _entry_or_warning(line, number, path, warn):
        warn(f"line {number} of {path} holds a value of the wrong type. Skipped.")


def read_history(path: Path, warn: Callable[[str], object]) -> Iterator[HistoryEntry]:
    """Lines that cannot be read are skipped with a warning. A newer format is an error."""
    for number, _, line in history_lines(path):
        if entry := _entry_or_warning(line, number, path, warn):
            yield entry
