"""Finds the run file that a user names by its path, id, tag or commit, or as `last` or `previous`."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from veribench.core.common.errors import UsageError, did_you_mean
from veribench.core.common.files import check_starts_as_json, digest, read_bytes
from veribench.core.schema import Run
from veribench.utils.results import MAX_RUN_BYTES, run_path
from veribench.utils.store.partial_types import partial_type

import msgspec

SHORT_COMMIT = 7  # the length of an abbreviated commit hash
LIVE_TAGS = ("live-baseline", "live-candidate")


_RunHeader = partial_type(Run, "run_id", "started_at", "tag", "commit", "paired_with", "pending.id")


def is_live_side(run: Run) -> bool:
    """Return whether the run is one side of live pairs.

    Early files of format 1 got `paired_with` only once the pairs had ended, so an unfinished one is known by its tag.
    """
    return bool(run.paired_with or (run.pending and run.tag in LIVE_TAGS))


def _read_header(path: Path) -> Run | None:
    """Return the few fields that identify a run, or None if the file cannot be read as one."""
    try:
        check_starts_as_json(path, "a run file")
        return msgspec.json.decode(read_bytes(path, MAX_RUN_BYTES).removeprefix(codecs.BOM_UTF8), type=_RunHeader)
    except (UsageError, ValueError, RecursionError):
        return None


def run_files(output_dir: Path) -> list[Path]:
    """Return the run files in the folder, oldest first. A file that was renamed is sorted by the run id in it."""

    def sort_key(path: Path) -> tuple[list[int], bool]:
        has_original_name = bool(re.fullmatch(r"run_(\d{8}_\d{6}(_\d+)?|\d{1,4})", path.stem))
        header = None if has_original_name else _read_header(path)
        numbers = re.findall(r"\d{1,20}", header.run_id if header else path.stem)
        return [int(number) for number in numbers], has_original_name

    return sorted(output_dir.glob("run_*.json"), key=sort_key)


def _distinct_runs(output_dir: Path) -> Iterator[tuple[Path, Run | None]]:
    """Yield each run file with its header, newest first and without copies.

    A file that cannot be read is yielded without a header, so that the caller who opens it reports the cause.
    """
    seen = set()
    for path in reversed(run_files(output_dir)):
        if not (header := _read_header(path)):
            yield path, None
            continue
        identity, original = _identity(path, header), run_path(output_dir, header.run_id)
        original_header = _read_header(original) if original != path else None
        is_copy = original_header and _identity(original, original_header) == identity
        if not is_copy and identity not in seen:
            seen.add(identity)
            yield path, header


def _identity(path: Path, header: Run) -> tuple[str, str]:
    """Return a key that is equal for copies of the same run file."""
    return header.run_id, header.started_at or digest(read_bytes(path).decode("utf-8-sig"))


def find_run(name: str, output_dir: Path) -> Path:
    """Return the run file that `name` stands for, or raise UsageError.

    The name is a path, a run id, `last`, `previous`, or a tag or commit, which stands for its newest run.
    """
    candidates = [
        Path(os.path.expanduser(name)),
        output_dir / name,
        output_dir / f"{name}.json",
        run_path(output_dir, name),
    ]
    files = list(filter(os.path.isfile, candidates))
    if file := next(filter(_read_header, files), None):
        return file
    if position := {"last": 1, "previous": 2}.get(name):
        return _nth_newest_run(name, position, output_dir)
    tags = []
    for path, header in _distinct_runs(output_dir):
        if header and header.tag == name:
            return path
        if header and len(name) >= SHORT_COMMIT and (header.commit or "").startswith(name) and not is_live_side(header):
            files.append(path)
        tags.append((header and header.tag) or "")
    if files:
        return files[0]
    if os.path.isdir(name) and Path(name).name != name:
        raise UsageError(f"{name} is a folder. Name a run file in it.")
    if name.endswith(".json"):
        raise UsageError(f"no such run file: {name}")
    hint = did_you_mean(name, ["last", "previous", *tags])
    raise UsageError(f"'{name}' is not a run file, nor a run id or tag in {output_dir}.{hint}")


def _nth_newest_run(name: str, position: int, output_dir: Path) -> Path:
    """Return the run at `position`, counting from 1 for the newest.

    Sides of live pairs are not counted: they were timed in slices beside another process, so they make no baseline.
    """
    run_count = 0
    for path, header in _distinct_runs(output_dir):
        if header and is_live_side(header):
            continue
        run_count += 1
        if run_count == position:
            return path
    others = ", besides copies and sides of live pairs" if len(run_files(output_dir)) > run_count else ""
    raise UsageError(f"there is no '{name}' run: {output_dir} holds {run_count} run file(s){others}.")
