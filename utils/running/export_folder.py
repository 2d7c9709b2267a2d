"""The folder of --export. It is new, empty or an untouched earlier export, so that nothing of the user's is lost."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from veribench.core.errors import UsageError
from veribench.core.files import sha256

MANIFEST = "checksums.json"


def files_in(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(name for name in names if not any(part.startswith(".") for part in name.split("/")))


def check_folder(name: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"--export cannot write to {name}: {existing} is no folder that may be written to.")
    try:
        ours = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        ours = {}
    for file in files_in(folder):
        if (file != MANIFEST or not ours) and (file not in ours or ours[file] != sha256(folder / file)):
            raise UsageError(f"--export would replace {name}, which holds your own {file}. Give a new or empty folder.")
    return folder


@contextlib.contextmanager
def replacing(name: str) -> Iterator[Path]:
    """Gives a folder to fill. Only once that has gone well does it take the place of the earlier export."""
    folder = check_folder(name)
    is_new = not folder.exists()
    (partial := folder / f".partial-{uuid.uuid4().hex[:8]}").mkdir(parents=True)
    try:
        yield partial
        digests = {file: sha256(partial / file) for file in files_in(partial)}
        (partial / MANIFEST).write_text(json.dumps(digests, indent=2))
        for file in files_in(check_folder(name)):
            (folder / file).unlink()
            with contextlib.suppress(OSError):  # it is not empty yet
                (folder / file).parent.rmdir()
        for file in files_in(partial):
            (folder / file).parent.mkdir(exist_ok=True, parents=True)
            (partial / file).rename(folder / file)
    finally:
        shutil.rmtree(partial)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
