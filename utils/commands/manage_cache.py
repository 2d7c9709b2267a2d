"""The --cache and --clean-cache commands, which show and empty Veribench's cache. They never delete downloads."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import unknown_name_error
from veribench.core.common.files import user_path
from veribench.utils.commands.deletion import confirm_deletion, files_under, format_bytes, remove, total_bytes
from veribench.utils.config import registry, torchvision_models
from veribench.utils.reports.tables import make_table
from veribench.utils.reports.terminal import make_console, print_line, print_table

from filelock import FileLock, Timeout

# An entry is KIND/DIGEST, plus companion files that differ in their suffix. These are the built-in kinds; an entry of
# a plugin's kind is recognised by its manifest.
KINDS = (
    *("aot", "calibration", "ceilings", "data", "digests", "gguf", "hub", "logits", "many_rows", "onnx", "openvino"),
    *("probes", "random", "references", "scores", "tensorrt", "vitisai"),
)
ENTRY_NAME = re.compile(r"([0-9a-f]{16}|[0-9a-f]{24})(\.(manifest|model|lock|partial|json))?")
NO_MODEL = "(no one model)"


@dataclass(frozen=True)
class CacheEntry:
    """One thing that was built into the cache: its path, the model it is for, and the files that may be deleted."""

    path: Path
    model: str
    files: list[Path]

    @property
    def folders(self) -> list[Path]:
        """Return the entry's folder, and the folder of an unfinished build of it."""
        return [self.path, self.path.with_suffix(".partial")]


def _cache_entries() -> Iterator[CacheEntry]:
    """Yield the entries that Veribench or a plugin wrote. Anything else in the cache folder is left out."""
    for kind in sorted(path for path in cache_dir().glob("*") if path.is_dir() and not path.is_symlink()):
        stems = {match[1] for path in kind.iterdir() if (match := ENTRY_NAME.fullmatch(path.name))}
        for path in (kind / stem for stem in sorted(stems)):
            if kind.name in KINDS or (len(path.name) == 24 and path.with_suffix(".manifest").is_file()):
                yield _read_entry(path)


def _read_entry(path: Path) -> CacheEntry:
    model, all_files = NO_MODEL, list(files_under(path))
    built_files = all_files
    with contextlib.suppress(OSError, ValueError):
        model = path.with_suffix(".model").read_text(encoding="utf-8")
    with contextlib.suppress(OSError, ValueError, TypeError):
        built = set(json.loads(path.with_suffix(".manifest").read_bytes()))
        built_files = [file for file in built_files if file.relative_to(path).as_posix() in built]
    # If the folder also holds somebody else's files, the manifest stays, since only it tells those apart.
    suffixes = ("", ".json", ".model", ".manifest") if built_files == all_files else (".model",)
    companions = map(path.with_suffix, suffixes)
    companion_files = [file for file in companions if file.is_file() and not file.is_symlink()]
    return CacheEntry(path, model, [*built_files, *files_under(path.with_suffix(".partial")), *companion_files])


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return user_path(HF_HUB_CACHE)


def _downloaded_bytes(model: str) -> int:
    """Return how much space the model takes in the Hugging Face cache."""
    known = registry().models.get(model) or torchvision_models().get(model)
    repo = (known.repo if known else "/".join(model.split("/")[:2])) or ""
    return total_bytes(files_under(_hub_cache() / f"models--{repo.replace('/', '--')}"))


def show_cache(as_json: bool) -> None:
    """Print where the cache is, and how much space each model takes in it."""
    sizes: defaultdict[str, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
    for entry in _cache_entries():
        sizes[entry.model][entry.path.parent.name] += total_bytes(entry.files)
    totals = {model: sum(by_kind.values()) for model, by_kind in sizes.items()}
    models, total = sorted(totals, key=lambda model: -totals[model]), sum(totals.values())
    downloaded = {model: _downloaded_bytes(model) for model in models}
    if as_json:
        listed = [{"model": model, "bytes": totals[model], "downloaded_bytes": downloaded[model]} for model in models]
        print(json.dumps({"folder": str(cache_dir()), "bytes": total, "models": listed}))
        return
    console = make_console()
    print_line(console, f"The cache is {cache_dir()}, and takes {format_bytes(total)}. VERIBENCH_CACHE moves it.")
    rows = [
        {
            "Model": model,
            "Size": format_bytes(totals[model]),
            "Contents": ", ".join(sorted(sizes[model], key=lambda kind: -sizes[model][kind])),
            "Downloaded": format_bytes(downloaded[model]) if downloaded[model] else "",
        }
        for model in models
    ]
    if rows:
        print_table(console, make_table("", rows, {"Size", "Downloaded"}))
        console.print()
    print_line(console, f"Downloads are kept apart, most in {_hub_cache()}, which other programs share.")
    print_line(console, "--clean-cache empties the cache, or with --model that model's part. It leaves all downloads.")


def clean_cache(models: Sequence[str], yes: bool) -> None:
    """Delete the cache entries of these models, or every entry if none is named. It asks first, unless `yes`."""
    console, entries = make_console(), list(_cache_entries())
    known = dict.fromkeys(entry.model for entry in entries if entry.model != NO_MODEL)
    wanted = [model if model in known else Path(model).name for model in models]
    for model, name in zip(models, wanted, strict=True):
        if name not in known:
            raise unknown_name_error("model in the cache", model, known)
    chosen = [entry for entry in entries if not models or entry.model in wanted]
    if not chosen:
        print_line(console, f"The cache {cache_dir()} is empty.")
        return
    amount = format_bytes(total_bytes(file for entry in chosen for file in entry.files))
    print_line(console, f"{amount} in {cache_dir()} can be deleted. It is built again when it is needed.")
    if confirm_deletion("Delete it?", yes):
        freed = [_remove_unless_busy(entry) for entry in chosen]
        busy = " What a running benchmark is building was left." if None in freed else ""
        print_line(console, f"Deleted {format_bytes(sum(filter(None, freed)))}.{busy}")


def _remove_unless_busy(entry: CacheEntry) -> int | None:
    """Delete the entry and return the bytes freed, or return None if another process is building it."""
    lock, freed = entry.path.with_suffix(".lock"), total_bytes(entry.files)
    try:
        with FileLock(lock, timeout=0):
            remove(entry.files, entry.folders)
    except Timeout:
        return None
    remove([lock], [])
    return freed
