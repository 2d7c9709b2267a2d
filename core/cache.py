"""The cache of exports, references and downloads: keyed on content, and filled atomically."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from veribench.core.errors import Failure
from veribench.core.files import digest, sha256, write_atomically

import platformdirs

LAYOUT = 2  # raise it when what a cached folder holds changes, so that old folders are passed over


def cache_dir() -> Path:
    chosen = os.environ.get("VERIBENCH_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("veribench")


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
    """The folder for `key`. `build` fills it the first time; nobody sees it half-filled."""
    folder = cache_dir() / kind / digest(LAYOUT, key, length=24)
    if folder.is_dir():
        return folder
    from filelock import FileLock  # slow to import, and a warm cache does not need it

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Failure(
            f"cannot write to the cache {cache_dir()}: {error.strerror}. Set VERIBENCH_CACHE to another folder"
        ) from error
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def content_digest(paths: Iterable[Path]) -> str:
    return digest([_file_digest(path) for path in sorted(paths)])


def _file_digest(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # the Hugging Face cache names large files by their SHA-256
    stat = real.stat()
    memo = cache_dir() / "digests" / digest(real, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if memo.is_file():
        return memo.read_text()
    value = sha256(real)
    memo.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(memo, value)
    return value
