"""Index histories for the dashboard, keeping only the fields that filters need and each line's position."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from veribench.core.common.errors import UsageError
from veribench.core.schema import FORMAT, HistoryEntry, Run
from veribench.utils.results import HISTORY_FILE, read_history_lines, read_lines_at, read_run, run_path
from veribench.utils.store.history_lines import KEY_FIELDS, make_history_entry
from veribench.utils.store.partial_types import partial_type

import msgspec
import pandas as pd

CHUNK_ROWS = 10_000
RESULT_KEY = ["hardware", "given_name", "run_id", "id"]  # the columns that identify a stored result
_index_lock = threading.Lock()


_Row: Any = partial_type(
    HistoryEntry,
    *KEY_FIELDS,
    *("model", "use_case", "mode", "framework", "precision", "device", "reason"),
    *("machine_name", "given_name", "tag", "commit", "has_local_changes"),
)


@dataclass(frozen=True)
class Selection:
    """The rows of an index that the sidebar's filters choose."""

    rows: pd.DataFrame
    every_cell: pd.DataFrame  # these pass the filters that choose runs, whatever their model, framework or precision


@dataclass
class HistoryIndex:
    """A table with a row for each stored result, from which the whole results are read on demand."""

    paths: Sequence[Path]
    rows: pd.DataFrame  # oldest first
    warnings: list[str]
    # These paths are run files and not histories. For their rows, `offset` is the result's position in the run.
    run_files: dict[Path, Run] = field(default_factory=dict)

    def entries(self, rows: pd.DataFrame) -> list[HistoryEntry]:
        """Return the whole history entries behind `rows`, oldest first.

        A line that no longer holds its row's result is left out, since deleting a run moves the lines after it.
        """
        entries = []
        for source, source_rows in rows.groupby("source"):
            path = self.paths[int(source)]  # type: ignore[arg-type]
            if path in self.run_files:
                lines = _as_history_lines(self.run_files[path], source_rows["offset"])
            else:
                lines = read_lines_at(path, source_rows["offset"])
            wanted = set(source_rows[RESULT_KEY].itertuples(index=False, name=None))
            for line in lines:
                with contextlib.suppress(ValueError):  # the line is damaged in a field that is not indexed
                    entry = HistoryEntry.model_validate_json(line)
                    if (entry.machine or "", entry.given_name or "", entry.run_id, entry.id) in wanted:
                        entries.append(entry)
        return sorted(entries, key=lambda entry: entry.time)

    def same_results(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return this index's rows for the results that `rows` of an earlier index stood for, if they still exist."""
        return self.rows.merge(rows[RESULT_KEY], on=RESULT_KEY)

    def output_dir(self, rows: pd.DataFrame) -> Path:
        """Return the folder that the first of the rows was read from."""
        return self.paths[int(rows["source"].iloc[0])].parent

    def run(self, rows: pd.DataFrame) -> tuple[Run, Path | None]:
        """Return the run that `rows` belong to, and its folder.

        If the run file is gone or is another machine's, rebuild the run from the history. The folder is then None.
        """
        first = rows.iloc[0]
        folder = self.output_dir(rows)
        try:
            stored = self.run_files.get(self.paths[first["source"]]) or read_run(run_path(folder, first["run_id"]))
            machine = (stored.system.machine or "", stored.system.given_name or "")
            if machine == (first["hardware"], first["given_name"]):
                return stored, folder
        except UsageError:
            pass
        run_rows = self.rows[(self.rows["run_id"] == first["run_id"]) & (self.rows["machine"] == first["machine"])]
        entries = self.entries(run_rows)
        run_fields = {"system", "tag", "commit", "has_local_changes"}
        fields = entries[0].model_dump(include=run_fields) | {"started_at": entries[0].time} if entries else {}
        return Run.model_validate({"run_id": first["run_id"], "results": entries} | fields), None


def rows_where(rows: pd.DataFrame, mask: pd.Series) -> pd.DataFrame:
    """Return the rows that the mask selects. If that is all of them, a long history is not copied."""
    return rows if mask.all() else rows[mask]


def _as_history_lines(run: Run, positions: Iterable[int]) -> Iterator[bytes]:
    """Return the run's results at `positions` as lines of a history."""
    time = run.finished_at or run.started_at or ""
    return (make_history_entry(run.results[position], run, time).to_json().encode() for position in positions)


def _read_rows(path: Path, source: int, run: Run | None, warnings: list[str]) -> Iterator[tuple[Any, ...]]:
    """Yield an index row for each line of a history or each result of `run`. Problems are added to `warnings`."""
    decode, torn, newer, whole = msgspec.json.Decoder(_Row).decode, 0, 0, 0
    lines = (
        enumerate(_as_history_lines(run, range(len(run.results))))
        if run
        else (numbered[1:] for numbered in read_history_lines(path))
    )
    try:
        for offset, line in lines:
            try:
                row = decode(line)
            except (ValueError, RecursionError):
                torn += 1
                continue
            whole += 1
            if row.format > FORMAT:
                newer += 1
            else:
                yield *msgspec.structs.astuple(row), source, offset
    except UsageError as error:
        warnings.append(str(error))
    if torn > 1 and not whole:
        warnings.append(f"{path} is neither a history nor a run file.")
    elif torn:
        warnings.append(f"{torn} torn line(s) of {path} were skipped.")
    if newer:
        warnings.append(f"{newer} line(s) of {path} have a newer format. Upgrade Veribench to see them.")


def build_index(paths: Sequence[Path]) -> HistoryIndex:
    """Return an index of histories and run files. A result that several of them hold is listed once."""
    warnings: list[str] = []
    columns = [*_Row.__struct_fields__, "source", "offset"]
    runs = {}
    for path in (path for path in paths if path.suffix.lower() == ".json"):
        try:
            runs[path] = read_run(path)
        except UsageError as error:
            warnings.append(str(error))
    readable = [(source, path) for source, path in enumerate(paths) if path in runs or path.suffix.lower() != ".json"]
    lines = (row for source, path in readable for row in _read_rows(path, source, runs.get(path), warnings))
    chunks = iter(lambda: list(itertools.islice(lines, CHUNK_ROWS)), [])
    frames = [pd.DataFrame(chunk, columns=columns).fillna("").infer_objects() for chunk in chunks]
    rows = pd.concat(frames) if frames else pd.DataFrame(columns=columns)
    rows = rows.drop_duplicates(["machine", "given_name", "run_id", "id"]).sort_values(
        "time", kind="stable", ignore_index=True
    )
    return HistoryIndex(paths, rows.assign(hardware=rows["machine"], machine=_machine_ids(rows)), warnings, runs)


def _machine_ids(rows: pd.DataFrame) -> pd.Series:
    """Return each row's machine id.

    Machines with the same hardware share an id, unless users gave them different names: then the name is added to it.
    """
    names = rows[rows["given_name"] != ""].groupby("machine")["given_name"].nunique()
    is_one_of_several = rows["machine"].isin(names.index[names > 1]) & (rows["given_name"] != "")
    return rows["machine"].mask(is_one_of_several, rows["machine"] + "/" + rows["given_name"])


def history_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the real path of each file, or of each folder's history, without duplicates."""
    files = (path / HISTORY_FILE if os.path.isdir(path) else path for path in paths)
    return list(dict.fromkeys(Path(os.path.realpath(file)) for file in files))


def current_index(paths: Sequence[Path]) -> HistoryIndex:
    """Return the index of the paths that exist. All visitors share it, and it is rebuilt when a file changes."""
    with _index_lock:
        return _cached_index(
            tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if os.path.isfile(path))
        )


@lru_cache(maxsize=1)
def _cached_index(stamps: tuple[tuple[Path, int, int], ...]) -> HistoryIndex:
    return build_index([path for path, *_ in stamps])
