"""A light index of histories: the fields that filters need, and where each whole line lies."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from veribench.core.errors import UsageError
from veribench.core.schema import FORMAT, HistoryEntry, Run
from veribench.utils.history.lines import Head
from veribench.utils.results import HISTORY, history_lines, lines_at, read_run, run_path

import msgspec
import pandas as pd

CHUNK = 10_000
_reading = threading.Lock()


class _Row(Head, gc=False, kw_only=True):
    model: str = ""
    use_case: str = "custom"
    mode: str = "inference"
    framework: str = ""
    precision: str = ""
    device: str = ""
    reason: str | None = None
    machine_name: str | None = None
    tag: str | None = None


@dataclass
class Index:
    paths: Sequence[Path]
    rows: pd.DataFrame  # oldest first
    warnings: list[str]

    def entries(self, rows: pd.DataFrame) -> list[HistoryEntry]:
        """The whole lines behind some rows, in order of time."""
        found = []
        for source, part in rows.groupby("source"):
            for line in lines_at(self.paths[int(source)], part["offset"]):  # type: ignore[arg-type]
                with contextlib.suppress(ValueError):  # damaged in a part that the index does not read
                    found.append(HistoryEntry.model_validate_json(line))
        return sorted(found, key=lambda entry: entry.time)

    def run(self, rows: pd.DataFrame) -> tuple[Run, Path | None]:
        """The run of these rows, and its folder. If its file is gone, what the history holds of it."""
        first = rows.iloc[0]
        folder = self.paths[first["source"]].parent
        try:
            stored = read_run(run_path(folder, first["run_id"]))
            if (stored.system.machine or "") == first["machine"]:
                return stored, folder
        except UsageError:
            pass
        everything = self.rows[(self.rows["run_id"] == first["run_id"]) & (self.rows["machine"] == first["machine"])]
        entries = self.entries(everything)
        system = {"system": entries[0].system, "started_at": entries[0].time} if entries else {}
        return Run.model_validate({"run_id": first["run_id"], "results": entries} | system), None


def _read(path: Path, source: int, warnings: list[str]) -> Iterator[tuple[Any, ...]]:
    decode, torn, newer = msgspec.json.Decoder(_Row).decode, 0, 0
    try:
        for _, offset, line in history_lines(path):
            try:
                row = decode(line)
            except (ValueError, RecursionError):
                torn += 1
                continue
            if row.format > FORMAT:
                newer += 1
            else:
                yield *msgspec.structs.astuple(row), source, offset
    except UsageError as error:
        warnings.append(str(error))
    if torn:
        warnings.append(f"{torn} torn line(s) of {path} were skipped.")
    if newer:
        warnings.append(f"{newer} line(s) of {path} have a newer format. Upgrade Veribench to see them.")


def build_index(paths: Sequence[Path]) -> Index:
    warnings: list[str] = []
    columns = [*_Row.__struct_fields__, "source", "offset"]
    lines = (row for source, path in enumerate(paths) for row in _read(path, source, warnings))
    chunks = iter(lambda: list(itertools.islice(lines, CHUNK)), [])
    frames = [pd.DataFrame(chunk, columns=columns).fillna("").infer_objects() for chunk in chunks]
    rows = pd.concat(frames) if frames else pd.DataFrame(columns=columns)
    rows = rows.drop_duplicates(["machine", "run_id", "id"]).sort_values("time", kind="stable", ignore_index=True)
    return Index(paths, rows, warnings)


def history_paths(places: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys((place if place.is_file() else place / HISTORY).resolve() for place in places))


def index_of(paths: Sequence[Path]) -> Index:
    """Read once for all visitors, and again when a file changes."""
    with _reading:
        return _cached(tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()))


@lru_cache(maxsize=1)
def _cached(stamps: tuple[tuple[Path, int, int], ...]) -> Index:
    return build_index([path for path, *_ in stamps])
