"""Reading run files and the history."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from veribench.core.errors import UsageError, suggestion
from veribench.core.files import encoding_of_lines, read_text
from veribench.core.run.bench import log_dir
from veribench.core.schema import FORMAT, HistoryEntry, Result, Run

from pydantic import BaseModel, ValidationError

HISTORY = "history.jsonl"
Stored = TypeVar("Stored", bound=BaseModel)


class NewerFormat(UsageError):
    pass


def run_path(output_dir: Path, run_id: str) -> Path:
    return output_dir / f"run_{run_id}.json"


def journal_path(output_dir: Path, run_id: str) -> Path:
    """Holds each round and result of a run that is not finished yet."""
    return log_dir(output_dir, run_id) / "journal.jsonl"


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
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    try:
        fields = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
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
        run.pending = [cell for cell in run.pending if cell.id not in stored]
    if len(ids := [result.id for result in run.results]) > len(set(ids)):
        twice = next(name for name in ids if ids.count(name) > 1)
        raise UsageError(f"{path} is damaged: two results have the id {twice}.")
    return run


def journal(output_dir: Path, run_id: str) -> Iterator[dict[str, Any]]:
    return json_lines(journal_path(output_dir, run_id))


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            yield json.loads(line)
        except ValueError:
            continue  # torn by a crash, or still being written


def open_history(path: Path) -> BinaryIO:
    """As UTF-8, also where PowerShell saved it as UTF-16."""
    file = open(path, "rb", buffering=1 << 18)  # noqa: SIM115  (the caller closes it)
    if (encoding := encoding_of_lines(file)) == "utf-8":
        return file
    with file:
        return io.BytesIO(file.read().decode(encoding, errors="replace").encode())


def _history_lines(path: Path) -> Iterator[bytes]:
    with open_history(path) as file:
        yield from file


def read_history(path: Path, warn: Callable[[str], object]) -> Iterator[HistoryEntry]:
    """Lines that cannot be read are skipped with a warning. A newer format is an error."""
    try:
        for number, line in enumerate(_history_lines(path), 1):
            try:
                if line.strip():
                    yield _validated(HistoryEntry, json.loads(line), f"line {number} of {path}")
            except NewerFormat:
                raise
            except UsageError as error:
                warn(f"{error} Skipped.")
            except (ValueError, RecursionError):
                warn(f"line {number} of {path} is torn or not JSON. Skipped.")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def run_files(output_dir: Path) -> list[Path]:
    """Oldest first."""
    return sorted(output_dir.glob("run_*.json"), key=lambda path: [int(n) for n in re.findall(r"\d+", path.stem)])


def find_run(name: str, output_dir: Path) -> Path:
    """A run file's path, a run id, `last`, `previous`, or a tag (its newest run)."""
    for path in (
        Path(name).expanduser(),
        output_dir / name,
        output_dir / f"{name}.json",
        run_path(output_dir, name),
    ):
        if path.is_file():
            return path
    if Path(name).is_dir() and name not in ("last", "previous") and Path(name).name != name:
        raise UsageError(f"{name} is a folder. Name a run file in it.")
    if name.endswith(".json"):
        raise UsageError(f"no such run file: {name}")
    files = run_files(output_dir)
    if needed := {"last": 1, "previous": 2}.get(name):
        if len(files) < needed:
            raise UsageError(f"there is no '{name}' run: {output_dir} holds {len(files)} run file(s).")
        return files[-needed]
    tags = []
    for path in reversed(files):
        try:
            tags.append(read_run(path).tag or "")
        except UsageError:
            continue
        if tags[-1] == name:
            return path
    hint = suggestion(name, ["last", "previous", *tags])
    raise UsageError(f"'{name}' is no run file, and no run id or tag in {output_dir}.{hint}")
