"""A light index of histories: the fields that filters need, and where each whole line lies."""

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
from veribench.utils.results import HISTORY, history_lines, lines_at, read_run, run_path
from veribench.utils.store.history_lines import KEY_FIELDS, entry_of
from veribench.utils.store.partial_types import partial_type

import msgspec
import pandas as pd

CHUNK = 10_000
_reading = threading.Lock()


_Row: Any = partial_type(
    HistoryEntry,
    *KEY_FIELDS,
    *("model", "use_case", "mode", "framework", "precision", "device", "reason"),
    *("machine_name", "given_name", "tag", "commit", "has_local_changes"),
)


@dataclass
class Index:
    paths: Sequence[Path]
    rows: pd.DataFrame  # oldest first
    warnings: list[str]
    run_files: dict[Path, Run] = field(default_factory=dict)  # among the paths. A row's offset is its result's position

    def entries(self, rows: pd.DataFrame) -> list[HistoryEntry]:
        """The whole lines behind some rows, in order of time."""
        found = []
        for source, part in rows.groupby("source"):
            if (path := self.paths[int(source)]) in self.run_files:  # type: ignore[arg-type]
                lines = _as_history(self.run_files[path], part["offset"])
            else:
                lines = lines_at(path, part["offset"])
            for line in lines:
                with contextlib.suppress(ValueError):  # damaged in a part that the index does not read
                    found.append(HistoryEntry.model_validate_json(line))
        return sorted(found, key=lambda entry: entry.time)

    def run(self, rows: pd.DataFrame) -> tuple[Run, Path | None]:
        """The run of these rows, and its folder. If its file is gone, what the history holds of it."""
        first = rows.iloc[0]
        folder = self.paths[first["source"]].parent
        try:
            stored = self.run_files.get(self.paths[first["source"]]) or read_run(run_path(folder, first["run_id"]))
            if (stored.system.machine or "", stored.system.given_name or "") == (
                first["hardware"],
                first["given_name"],
            ):
                return stored, folder
        except UsageError:
            pass
        everything = self.rows[(self.rows["run_id"] == first["run_id"]) & (self.rows["machine"] == first["machine"])]
        entries = self.entries(everything)
        shared = {"system", "tag", "commit", "has_local_changes"}
        system = entries[0].model_dump(include=shared) | {"started_at": entries[0].time} if entries else {}
        return Run.model_validate({"run_id": first["run_id"], "results": entries} | system), None


def _as_history(run: Run, positions: Iterable[int]) -> Iterator[bytes]:
    time = run.finished_at or run.started_at or ""
    return (entry_of(run.results[position], run, time).to_json().encode() for position in positions)


def _read(path: Path, source: int, run: Run | None, warnings: list[str]) -> Iterator[tuple[Any, ...]]:
    decode, torn, newer, whole = msgspec.json.Decoder(_Row).decode, 0, 0, 0
    lines = enumerate(_as_history(run, range(len(run.results)))) if run else (each[1:] for each in history_lines(path))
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


def build_index(paths: Sequence[Path]) -> Index:
    warnings: list[str] = []
    columns = [*_Row.__struct_fields__, "source", "offset"]
    runs = {}
    for path in (path for path in paths if path.suffix.lower() == ".json"):
        try:
            runs[path] = read_run(path)
        except UsageError as error:
            warnings.append(str(error))
    readable = [(source, path) for source, path in enumerate(paths) if path in runs or path.suffix.lower() != ".json"]
    lines = (row for source, path in readable for row in _read(path, source, runs.get(path), warnings))
    chunks = iter(lambda: list(itertools.islice(lines, CHUNK)), [])
    frames = [pd.DataFrame(chunk, columns=columns).fillna("").infer_objects() for chunk in chunks]
    rows = pd.concat(frames) if frames else pd.DataFrame(columns=columns)
    rows = rows.drop_duplicates(["machine", "given_name", "run_id", "id"]).sort_values(
        "time", kind="stable", ignore_index=True
    )
    return Index(paths, rows.assign(hardware=rows["machine"], machine=_machines(rows)), warnings, runs)


def _machines(rows: pd.DataFrame) -> pd.Series:
    """Machines of the same hardware share an id. Where people gave them several names, each gets an id of its own."""
    names = rows[rows["given_name"] != ""].groupby("machine")["given_name"].nunique()
    is_one_of_several = rows["machine"].isin(names.index[names > 1]) & (rows["given_name"] != "")
    return rows["machine"].mask(is_one_of_several, rows["machine"] + "/" + rows["given_name"])


def history_paths(places: Sequence[Path]) -> list[Path]:
    return list(
        dict.fromkeys(Path(os.path.realpath(place / HISTORY if os.path.isdir(place) else place)) for place in places)
    )


def index_of(paths: Sequence[Path]) -> Index:
    """Read once for all visitors, and again when a file changes."""
    with _reading:
        return _cached(
            tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if os.path.isfile(path))
        )


@lru_cache(maxsize=1)
def _cached(stamps: tuple[tuple[Path, int, int], ...]) -> Index:
    return build_index([path for path, *_ in stamps])
