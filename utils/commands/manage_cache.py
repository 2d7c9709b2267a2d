"""--cache and --clean-cache."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from veribench.core.common.cache import cache_dir
from veribench.core.common.errors import unknown
from veribench.core.common.files import user_path
from veribench.utils.commands.deleting import bytes_of, files_under, is_confirmed, remove, size_in_words
from veribench.utils.config import registry, torchvision_models
from veribench.utils.reports.tables import table_of
from veribench.utils.reports.terminal import make_console, print_table, say

from filelock import FileLock, Timeout

# An entry is KIND/DIGEST, with companions that differ in their ending. A plug-in's kind is known by its manifests.
KINDS = (
    *("aot", "calibration", "data", "digests", "gguf", "hub", "many_rows", "onnx", "openvino", "probes", "random"),
    *("references", "scores", "tensorrt", "vitisai"),
)
ENTRY = re.compile(r"([0-9a-f]{16}|[0-9a-f]{24})(\.(manifest|model|lock|partial|json))?")
SHARED = "(no one model)"


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str
    files: list[Path]

    @property
    def folders(self) -> list[Path]:
        return [self.path, self.path.with_suffix(".partial")]


def entries() -> Iterator[Entry]:
    for kind in sorted(path for path in cache_dir().glob("*") if path.is_dir() and not path.is_symlink()):
        stems = {match[1] for path in kind.iterdir() if (match := ENTRY.fullmatch(path.name))}
        for path in (kind / stem for stem in sorted(stems)):
            if kind.name in KINDS or (len(path.name) == 24 and path.with_suffix(".manifest").is_file()):
                yield _entry(path)


def _entry(path: Path) -> Entry:
    model, everything = SHARED, list(files_under(path))
    inside = everything
    with contextlib.suppress(OSError, ValueError):
        model = path.with_suffix(".model").read_text(encoding="utf-8")
    with contextlib.suppress(OSError, ValueError, TypeError):
        built = set(json.loads(path.with_suffix(".manifest").read_bytes()))
        inside = [file for file in inside if file.relative_to(path).as_posix() in built]
    # Beside somebody else's files the manifest stays, which is what tells them from ours.
    endings = ("", ".json", ".model", ".manifest") if inside == everything else (".model",)
    companions = map(path.with_suffix, endings)
    beside = [file for file in companions if file.is_file() and not file.is_symlink()]
    return Entry(path, model, [*inside, *files_under(path.with_suffix(".partial")), *beside])


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return user_path(HF_HUB_CACHE)


def _downloaded_bytes(model: str) -> int:
    known = registry().models.get(model) or torchvision_models().get(model)
    repo = (known.repo if known else "/".join(model.split("/")[:2])) or ""
    return bytes_of(files_under(_hub_cache() / f"models--{repo.replace('/', '--')}"))


def show_cache(as_json: bool) -> None:
    sizes: defaultdict[str, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
    for entry in entries():
        sizes[entry.model][entry.path.parent.name] += bytes_of(entry.files)
    models = sorted(sizes, key=lambda model: -sum(sizes[model].values()))
    total, downloaded = sum(sum(each.values()) for each in sizes.values()), {m: _downloaded_bytes(m) for m in models}
    if as_json:
        found = [{"model": m, "bytes": sum(sizes[m].values()), "downloaded_bytes": downloaded[m]} for m in models]
        print(json.dumps({"folder": str(cache_dir()), "bytes": total, "models": found}))
        return
    console = make_console()
    say(console, f"The cache is {cache_dir()}, and takes {size_in_words(total)}. VERIBENCH_CACHE moves it.")
    rows = [
        {"Model": model, "Size": size_in_words(sum(sizes[model].values()))}
        | {"Of": ", ".join(sorted(sizes[model], key=lambda kind: -sizes[model][kind]))}
        | {"Downloaded": size_in_words(downloaded[model]) if downloaded[model] else ""}
        for model in models
    ]
    if rows:
        print_table(console, table_of("", rows, {"Size", "Downloaded"}))
        console.print()
    say(console, f"Downloads are kept apart, most in {_hub_cache()}, which other programs share.")
    say(console, "--clean-cache empties the cache, or with --model that model's part. It leaves all downloads.")


def clean_cache(models: Sequence[str], yes: bool) -> None:
    console, found = make_console(), list(entries())
    known = dict.fromkeys(entry.model for entry in found if entry.model != SHARED)
    wanted = [model if model in known else Path(model).name for model in models]
    for model, name in zip(models, wanted, strict=True):
        if name not in known:
            raise unknown("model in the cache", model, known)
    if not (chosen := [entry for entry in found if not models or entry.model in wanted]):
        say(console, f"The cache {cache_dir()} is empty.")
        return
    amount = size_in_words(bytes_of(file for entry in chosen for file in entry.files))
    say(console, f"{amount} in {cache_dir()} can go. It is built again when it is needed.")
    if is_confirmed("Delete it?", yes):
        freed = [_remove_unless_busy(entry) for entry in chosen]
        busy = " What a running benchmark is building was left." if None in freed else ""
        say(console, f"Deleted {size_in_words(sum(filter(None, freed)))}.{busy}")


def _remove_unless_busy(entry: Entry) -> int | None:
    """Returns the bytes that it freed."""
    lock, freed = entry.path.with_suffix(".lock"), bytes_of(entry.files)
    try:
        with FileLock(lock, timeout=0):
            remove(entry.files, entry.folders)
    except Timeout:
        return None
    remove([lock], [])
    return freed
