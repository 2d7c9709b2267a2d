"""The cache of exports, references and downloads: keyed on content, and filled atomically."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from veribench.core.common.errors import MachineTrouble
from veribench.core.common.files import check_room, digest, sha256, trouble_behind, user_path, write_atomically

import platformdirs

LAYOUT = 3  # raise it when what a cached folder holds changes, so that old folders are passed over
SHA256 = re.compile("[0-9a-f]{64}")
REMEMBERED_FROM_BYTES = 1_000_000


@dataclass
class Usage:
    """Of the cache by this process."""

    model: str | None = None  # that it works for
    folders: set[Path] = field(default_factory=set)
    building_s: float = 0


usage = Usage()


def cache_dir() -> Path:
    chosen = os.environ.get("VERIBENCH_CACHE")
    return user_path(chosen).absolute() if chosen else platformdirs.user_cache_path("veribench")


def versions(*packages: str) -> dict[str, str]:
    """The installed ones among `packages`, without importing them."""
    found = {}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def cached_folder(kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """The folder for `key`. `build` fills it the first time, and again if it is damaged. Nobody sees it half-filled."""
    folder = cache_dir() / kind / digest(LAYOUT, key, length=24)
    if not is_whole(folder):
        from filelock import FileLock  # slow to import, and a warm cache does not need it

        with contextlib.ExitStack() as stack:
            with _writing():
                folder.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder.with_suffix(".lock")))
            if not is_whole(folder):
                started, earlier = time.monotonic(), usage.building_s  # one folder may be built within another
                _fill(folder, build)
                usage.building_s = earlier + time.monotonic() - started
    usage.folders.add(folder)
    name_its_model(folder)
    return folder


def name_its_model(folder: Path) -> None:
    """For --cache. A cache that cannot be written does without."""
    if usage.model and not (label := folder.with_suffix(".model")).exists():
        with contextlib.suppress(OSError):
            write_atomically(label, usage.model)


def is_whole(folder: Path) -> bool:
    """Each file is as it was built."""
    try:
        digests = json.loads(folder.with_suffix(".manifest").read_bytes())
        return folder.is_dir() and all(file_digest(folder / name) == value for name, value in digests.items())
    except (OSError, ValueError, AttributeError):
        return False


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineTrouble(
            f"cannot write to the cache {cache_dir()}, which VERIBENCH_CACHE can move: {error.strerror}"
        ) from error


def _fill(folder: Path, build: Callable[[Path], object]) -> None:
    partial = folder.with_suffix(".partial")
    with _writing():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
    try:
        try:
            build(partial)
        except Exception as error:
            if trouble := trouble_behind(error, partial):
                raise trouble from None
            check_room([cache_dir()])  # now, since removing the remains makes room again
            raise
        check_room([cache_dir()])  # some writers say nothing when they are cut short
        with _writing():
            files = [path for path in partial.rglob("*") if path.is_file()]
            digests = {path.relative_to(partial).as_posix(): sha256(path) for path in files}
            shutil.rmtree(folder, ignore_errors=True)
            write_atomically(folder.with_suffix(".manifest"), json.dumps(digests))
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def content_digest(paths: Iterable[Path]) -> str:
    return digest([file_digest(path) for path in sorted(paths)])


def file_digest(path: Path) -> str:
    real = path.resolve()
    stat = real.stat()
    if real.parent.name == "blobs" and SHA256.fullmatch(real.name):
        return real.name  # the Hugging Face cache names large files by their SHA-256
    if stat.st_size < REMEMBERED_FROM_BYTES:
        return sha256(real)
    return _remembered_digest(real, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@cache
def _remembered_digest(path: Path, *stamps: int) -> str:
    memo = cache_dir() / "digests" / digest(path, *stamps)
    with contextlib.suppress(OSError, ValueError):
        if SHA256.fullmatch(value := memo.read_text()):
            return value
    value = sha256(path)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs the next run some time
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, value)
    return value
