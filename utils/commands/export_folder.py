"""Guards and fills the folder of --export.

The folder must be new, empty, or an unchanged earlier export, so that none of the user's files is ever lost.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import sha256, user_path, write_atomically
from veribench.core.schema import Spec
from veribench.utils.models.user_files import paths_read
from veribench.utils.options.request import Request
from veribench.utils.planning.backend import Backend
from veribench.utils.planning.plan import Plan, make_plan
from veribench.utils.reports.model_card import MODEL_CARD, lists_file

MANIFEST = "checksums.json"
STAGING = ".partial-" + "[0-9a-f]" * 8  # a glob for the folders in which an export is put together
# These two files are in a staging folder. The journal lists each file that the export is about to remove or move in.
JOURNAL, LOCK = ".journal", ".lock"


def files_in(folder: Path) -> list[str]:
    """Return the relative paths of all the files under a folder, except hidden ones."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(name for name in names if not any(part.startswith(".") for part in name.split("/")))


def check_folder(name: str) -> Path:
    """Return the export folder's absolute path.

    Raise UsageError if it cannot be written to, or if an export would replace a file of the user's.
    """
    folder = Path(os.path.abspath(user_path(name)))
    existing = next(location for location in (folder, *folder.parents) if os.path.lexists(location))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"--export cannot write to {name}: {existing} is not a writable folder.")
    replaceable = _exported_files(folder)
    for staging in folder.glob(STAGING):
        replaceable |= _read_journal(staging)
    # The manifest comes last, so that the error names a more recognisable file if there is one.
    for file in sorted(files_in(folder), key=lambda file: file == MANIFEST):
        if not (folder / file).is_file() or (file, sha256(folder / file)) not in replaceable:
            raise UsageError(f"--export would replace {name}, which holds your own {file}. Give a new or empty folder.")
    return folder


def check_inputs_are_outside(name: str, specs: Iterable[Spec], output_dir: Path) -> None:
    """Raise UsageError if the export folder holds the results or a file that the run reads, even an exported one."""
    folder = user_path(name).resolve()
    if output_dir.resolve().is_relative_to(folder):
        raise UsageError(f"--export would replace {name}, which holds the run's results. Give another folder.")
    for path in paths_read(specs):
        if any(location.is_relative_to(folder) for location in (path.resolve(), path.parent.resolve())):
            raise UsageError(f"--export would replace {name}, and this run reads {path} from it. Give another folder.")


def plan_local_run(request: Request, backends: Mapping[str, Backend], output_dir: Path, dry_run: bool) -> Plan:
    """Plan a run on this machine. An export that would overwrite a file is refused here, before any measuring."""
    if request.export:
        check_folder(request.export)
    plan = make_plan(request, backends, dry_run=dry_run)
    if request.export:
        check_inputs_are_outside(request.export, (cell.spec for cell in plan.cells), output_dir)
    return plan


def _exported_files(folder: Path) -> set[tuple[str, str]]:
    """Return the name and digest of each file that an earlier export wrote.

    Anybody may keep a checksums.json, so a file counts only if a model card from Veribench lists it too.
    """
    try:
        digests = dict(json.loads((folder / MANIFEST).read_bytes()))
        exported = {(file, digest) for file, digest in digests.items() if _is_listed_in_model_card(folder / file)}
    except (OSError, ValueError, TypeError):
        return set()
    return exported | {(MANIFEST, sha256(folder / MANIFEST))} if exported else exported


def _is_listed_in_model_card(file: Path) -> bool:
    model_card = file.with_name(MODEL_CARD)
    return model_card.is_file() and lists_file(model_card.read_text(encoding="utf-8"), file.name)


def _read_journal(staging: Path) -> set[tuple[str, str]]:
    """Return the name and digest of each file that an interrupted export was removing or moving in."""
    journal = staging / JOURNAL
    return {(file, digest) for file, digest in json.loads(journal.read_bytes())} if journal.is_file() else set()


@contextlib.contextmanager
def staged_export(name: str) -> Iterator[Path]:
    """Yield a staging folder to fill. Its files replace the earlier export only if the block ends without an error."""
    from filelock import FileLock  # slow to import

    folder = check_folder(name)
    is_new = not folder.exists()
    _remove_killed_exports(folder)
    staging = folder / f".partial-{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        with FileLock(staging / LOCK):
            yield staging
            _move_in(staging, check_folder(name))
    finally:
        _discard(staging)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _move_in(staging: Path, folder: Path) -> None:
    """Replace the folder's files with the staged ones. A journal is written first, in case the process is killed."""
    new = {file: sha256(staging / file) for file in files_in(staging)}
    (staging / MANIFEST).write_text(json.dumps(new, indent=2))
    new[MANIFEST] = sha256(staging / MANIFEST)
    old = {file: sha256(folder / file) for file in files_in(folder)}
    write_atomically(staging / JOURNAL, json.dumps([*old.items(), *new.items()]))
    _remove(old, folder)
    for file in new:
        (folder / file).parent.mkdir(exist_ok=True, parents=True)
        (staging / file).rename(folder / file)
    (staging / JOURNAL).unlink()


def _remove_killed_exports(folder: Path) -> None:
    """Clean up after exports that were killed. Raise UsageError if one is still running."""
    from filelock import FileLock, Timeout

    for staging in list(folder.glob(STAGING)):
        try:
            FileLock(staging / LOCK).acquire(timeout=0).lock.release()
        except Timeout:
            raise UsageError(
                f"another process is exporting to {folder}. Wait for it, or give another folder."
            ) from None
        _discard(staging)


def _discard(staging: Path) -> None:
    """Remove a staging folder. If it was interrupted while moving its files in, remove that partial export too."""
    folder, journal = staging.parent, _read_journal(staging)
    if journal:
        _remove([file for file in files_in(folder) if (file, sha256(folder / file)) in journal], folder)
    shutil.rmtree(staging)


def _remove(files: Iterable[str], folder: Path) -> None:
    for file in files:
        (folder / file).unlink()
        with contextlib.suppress(OSError):  # The folder is not empty yet.
            (folder / file).parent.rmdir()
