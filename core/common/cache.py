"""The cache of exports, references and downloads. Its folders are keyed on content and are filled atomically."""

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

from veribench.core.common.errors import MachineError
from veribench.core.common.files import as_machine_error, check_disk_space, digest, sha256, user_path, write_atomically

import platformdirs

LAYOUT_VERSION = 3  # raise it when the contents of cached folders change, so that old folders are not used
SHA256 = re.compile("[0-9a-f]{64}")
MIN_MEMOIZED_BYTES = 1_000_000  # a smaller file is hashed again each time


@dataclass
class CacheUsage:
    """What this process has used of the cache, and how long it spent building it."""

    model: str | None = None  # the model that this process works on
    folders: set[Path] = field(default_factory=set)
    building_s: float = 0  # the time spent building folders


usage = CacheUsage()


def cache_dir() -> Path:
    """Return the cache's folder: VERIBENCH_CACHE if that is set, or else the platform's usual place."""
    override = os.environ.get("VERIBENCH_CACHE")
    return user_path(override).absolute() if override else platformdirs.user_cache_path("veribench")


def package_versions(*packages: str) -> dict[str, str]:
    """Return the version of each of the packages that is installed, without importing them."""
    installed = {}
    for package in packages:
        try:
            installed[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return installed


def cached_folder(kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """Return the cache folder for `key`, calling `build` to fill it if it is missing or damaged.

    `kind` names the subfolder of the cache. No process ever sees a folder that is half filled.
    """
    folder = cache_dir() / kind / digest(LAYOUT_VERSION, key, length=24)
    if not is_intact(folder):
        from filelock import FileLock  # slow to import, and a warm cache does not need it

        with contextlib.ExitStack() as stack:
            with _cache_write_errors():
                folder.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder.with_suffix(".lock")))
            if not is_intact(folder):
                started, earlier = time.monotonic(), usage.building_s  # one folder may be built within another
                _build_folder(folder, build)
                usage.building_s = earlier + time.monotonic() - started
    usage.folders.add(folder)
    record_model_name(folder)
    return folder


def record_model_name(folder: Path) -> None:
    """Record beside a cache folder which model it belongs to, for --cache. A failure to write is ignored."""
    label = folder.with_suffix(".model")
    if usage.model and not label.exists():
        with contextlib.suppress(OSError):
            write_atomically(label, usage.model)


def is_intact(folder: Path) -> bool:
    """Return whether the cache folder exists, and each of its files still has the digest that it was built with."""
    try:
        digests = json.loads(folder.with_suffix(".manifest").read_bytes())
        return folder.is_dir() and all(file_digest(folder / name) == value for name, value in digests.items())
    except (OSError, ValueError, AttributeError):
        return False


@contextlib.contextmanager
def _cache_write_errors() -> Iterator[None]:
    """Turn an OSError in the block into a MachineError that names the cache."""
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"cannot write to the cache {cache_dir()}, which VERIBENCH_CACHE can move: {error.strerror}"
        ) from error


def _build_folder(folder: Path, build: Callable[[Path], object]) -> None:
    """Build the contents in a temporary folder, write their manifest, and move them into place."""
    partial = folder.with_suffix(".partial")
    with _cache_write_errors():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
    try:
        try:
            build(partial)
        except Exception as error:
            if machine_error := as_machine_error(error, partial):
                raise machine_error from None
            check_disk_space([cache_dir()])  # before the partial folder is removed, which frees space again
            raise
        check_disk_space([cache_dir()])  # some writers raise no error when a full disk truncates their file
        with _cache_write_errors():
            files = [path for path in partial.rglob("*") if path.is_file()]
            digests = {path.relative_to(partial).as_posix(): sha256(path) for path in files}
            shutil.rmtree(folder, ignore_errors=True)
            write_atomically(folder.with_suffix(".manifest"), json.dumps(digests))
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def content_digest(paths: Iterable[Path]) -> str:
    """Return one digest of the contents of all the files, taken in the order of their paths."""
    return digest([file_digest(path) for path in sorted(paths)])


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. A large file is only hashed again after it has changed."""
    real = path.resolve()
    stat = real.stat()
    if real.parent.name == "blobs" and SHA256.fullmatch(real.name):
        return real.name  # the Hugging Face cache names large files by their SHA-256
    if stat.st_size < MIN_MEMOIZED_BYTES:
        return sha256(real)
    return _memoized_digest(real, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@cache
def _memoized_digest(path: Path, *stamps: int) -> str:
    """Return the SHA-256 of a file, which is kept in the cache under its path, size and timestamps."""
    memo = cache_dir() / "digests" / digest(path, *stamps)
    with contextlib.suppress(OSError, ValueError):
        if SHA256.fullmatch(value := memo.read_text()):
            return value
    value = sha256(path)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs the next run some time
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, value)
    return value
