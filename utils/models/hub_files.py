"""Which files of a Hugging Face repository or folder make up its model, and whether they are all there."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

MAX_HEADER_BYTES = 100_000_000  # of a safetensors file, as its format says
PIPELINE_INDEX = "model_index.json"
WEIGHTS = (".safetensors", ".bin")
SETTINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".codes", ".spm", ".tokenizer", ".bpe", ".vocab")
# Second copies of the weights, and what training left behind.
SURPLUS = re.compile(r"consolidated|training_args|optimizer\.|scheduler\.bin|openvino|\.(non_ema|ema)[.-]")
VARIANTS = ("fp32", "bf16", "fp16")  # the most exact first
SHARD = re.compile(r"-\d+-of-\d+\.")


def _variant_of(name: str) -> str | None:
    return next((each for each in VARIANTS if re.search(rf"\.{each}[.-]", name)), None)


def _candidates(names: Sequence[str]) -> list[str]:
    depth = int(PIPELINE_INDEX in names)  # a pipeline keeps each part in a folder
    names = [n for n in names if n == PIPELINE_INDEX or (n.count("/") == depth and not SURPLUS.search(n))]
    return [name for name in names if name.endswith(SETTINGS + WEIGHTS) and not name.startswith("safety_checker/")]


def _variants_by_folder(names: Sequence[str]) -> dict[PurePosixPath, set[str | None]]:
    found: defaultdict[PurePosixPath, set[str | None]] = defaultdict(set)
    for name in _candidates(names):
        if name.endswith(WEIGHTS):
            found[PurePosixPath(name).parent].add(_variant_of(name))
    return found


def _variant_needed(names: Sequence[str]) -> str | None:
    """Only where some part has no plain weights. The libraries then take it for every part that has it."""
    lacking = [kinds for kinds in _variants_by_folder(names).values() if None not in kinds]
    return next((each for each in VARIANTS if lacking and all(each in kinds for kinds in lacking)), None)


def wanted(names: Sequence[str]) -> list[str]:
    """Settings, and one copy of the weights: safetensors where there are any."""
    variant, by_folder = _variant_needed(names), _variants_by_folder(names)

    def is_of_that_copy(name: str) -> bool:
        has_the_variant = variant in by_folder.get(PurePosixPath(name).parent, ())
        is_of_weights = name.endswith(WEIGHTS) or ".index." in name
        return _variant_of(name) == (variant if has_the_variant and is_of_weights else None)

    kept = list(filter(is_of_that_copy, _candidates(names)))
    safe = {Path(name).parent for name in kept if name.endswith(".safetensors")}
    return [name for name in kept if not (".bin" in name and Path(name).parent in safe)]


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")] if path.is_file()]


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in wanted(_names_in(folder)) if name.endswith(WEIGHTS)]


def loading_options(folder: Path | str) -> dict[str, str]:
    """For `from_pretrained`, so that it loads the files that `weight_files` gives."""
    return {"variant": variant} if (variant := _variant_needed(_names_in(Path(folder)))) else {}


def config_in(folder: Path) -> dict[str, Any]:
    index = folder / PIPELINE_INDEX
    return dict(json.loads((index if index.is_file() else folder / "config.json").read_bytes()))


def pipeline_parts(index: dict[str, Any]) -> dict[str, list[str]]:
    """Each part's folder, with its library and class. The safety checker is never loaded."""
    parts = {name: part for name, part in index.items() if isinstance(part, list) and part and part[0]}
    return {name: part for name, part in parts.items() if name != "safety_checker"}


def is_whole(folder: Path) -> bool:
    names = wanted(_names_in(folder))
    if PIPELINE_INDEX not in names:
        return _has_all_weights(folder, names) and not truncated(folder)
    for part in pipeline_parts(config_in(folder)):
        own = [name.partition("/")[2] for name in names if name.startswith(f"{part}/")]
        if not (folder / part).is_dir() or ("config.json" in own and not _has_all_weights(folder / part, own)):
            return False
    return not truncated(folder)


def _has_all_weights(folder: Path, names: Sequence[str]) -> bool:
    """Shards may be numbered from 0 or from 1, so only their index tells how many there are."""
    present = {name for name in names if name.endswith(WEIGHTS)}
    if not any(map(SHARD.search, present)):
        return bool(present)
    try:
        indexes = [json.loads((folder / name).read_bytes()) for name in names if ".index." in name]
        return any(set(index["weight_map"].values()) <= present for index in indexes)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def truncated(folder: Path) -> list[Path]:
    return [file for file in weight_files(folder) if file.suffix == ".safetensors" and not is_as_long_as_it_says(file)]


def is_as_long_as_it_says(file: Path) -> bool:
    with file.open("rb") as opened:
        header_bytes = int.from_bytes(opened.read(8), "little")
        try:
            header = json.loads(opened.read(min(header_bytes, MAX_HEADER_BYTES)))
            data_bytes = max((each["data_offsets"][1] for each in header.values() if "data_offsets" in each), default=0)
        except (ValueError, TypeError, AttributeError):
            return False
    return file.stat().st_size >= 8 + header_bytes + data_bytes
