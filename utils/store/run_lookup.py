"""From what a user calls a run to its file."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from veribench.core.common.errors import UsageError, suggestion
from veribench.core.common.files import check_starts_as_json, digest, read_bytes
from veribench.core.schema import Run
from veribench.utils.results import MAX_RUN_BYTES, run_path

import msgspec

SHORT_COMMIT = 7
LIVE_TAGS = ("live-baseline", "live-candidate")


class _Head(msgspec.Struct):
    run_id: str
    started_at: str | None = None
    tag: str | None = None
    commit: str | None = None
    paired_with: str | None = None
    pending: list[msgspec.Raw] = []


def is_live_side(run: Run | _Head) -> bool:
    """The first files of format 1 named their other side only once the pairs had ended."""
    return bool(run.paired_with or (run.pending and run.tag in LIVE_TAGS))


def _head(path: Path) -> _Head | None:
    try:
        check_starts_as_json(path, "a run file")
        return msgspec.json.decode(read_bytes(path, MAX_RUN_BYTES).removeprefix(codecs.BOM_UTF8), type=_Head)
    except (UsageError, ValueError, RecursionError):
        return None


def run_files(output_dir: Path) -> list[Path]:
    """Oldest first. A file that somebody has renamed keeps its place."""

    def age(path: Path) -> tuple[list[int], bool]:
        as_written = re.fullmatch(r"run_(\d{8}_\d{6}(_\d+)?|\d{1,4})", path.stem)
        head = None if as_written else _head(path)
        return [int(n) for n in re.findall(r"\d{1,20}", head.run_id if head else path.stem)], bool(as_written)

    return sorted(output_dir.glob("run_*.json"), key=age)


def _distinct_runs(output_dir: Path) -> Iterator[tuple[Path, _Head | None]]:
    """Newest first, without copies. A file that cannot be read stays, so that whoever opens it names the cause."""
    seen = set()
    for path in reversed(run_files(output_dir)):
        if not (head := _head(path)):
            yield path, None
            continue
        identity, original = _identity(path, head), run_path(output_dir, head.run_id)
        is_copy = original != path and (first := _head(original)) and _identity(original, first) == identity
        if not is_copy and identity not in seen:
            seen.add(identity)
            yield path, head


def _identity(path: Path, head: _Head) -> tuple[str, str]:
    return head.run_id, head.started_at or digest(read_bytes(path).decode("utf-8-sig"))


def find_run(name: str, output_dir: Path) -> Path:
    """A run file's path, a run id, `last`, `previous`, or a tag or commit (its newest run)."""
    places = [
        Path(os.path.expanduser(name)),
        output_dir / name,
        output_dir / f"{name}.json",
        run_path(output_dir, name),
    ]
    files = list(filter(os.path.isfile, places))
    if file := next(filter(_head, files), None):
        return file
    if needed := {"last": 1, "previous": 2}.get(name):
        return _counting_back(name, needed, output_dir)
    tags = []
    for path, head in _distinct_runs(output_dir):
        if head and head.tag == name:
            return path
        if head and len(name) >= SHORT_COMMIT and (head.commit or "").startswith(name) and not is_live_side(head):
            files.append(path)
        tags.append((head and head.tag) or "")
    if files:
        return files[0]
    if os.path.isdir(name) and Path(name).name != name:
        raise UsageError(f"{name} is a folder. Name a run file in it.")
    if name.endswith(".json"):
        raise UsageError(f"no such run file: {name}")
    hint = suggestion(name, ["last", "previous", *tags])
    raise UsageError(f"'{name}' is no run file, and no run id or tag in {output_dir}.{hint}")


def _counting_back(name: str, needed: int, output_dir: Path) -> Path:
    """A side of live pairs was timed in slices beside another process, so it is no run to gate against."""
    ordinary = 0
    for path, head in _distinct_runs(output_dir):
        if not (head and is_live_side(head)) and (ordinary := ordinary + 1) == needed:
            return path
    others = ", besides copies and sides of live pairs" if len(run_files(output_dir)) > ordinary else ""
    raise UsageError(f"there is no '{name}' run: {output_dir} holds {ordinary} run file(s){others}.")
