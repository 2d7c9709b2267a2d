"""Selects the files of a Hugging Face repository or folder that make up its model, and checks that all are there."""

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
# These are second copies of the weights, and what training left behind.
UNNEEDED_FILES = re.compile(r"consolidated|training_args|optimizer\.|scheduler\.bin|openvino|\.(non_ema|ema)[.-]")
VARIANTS = ("fp32", "bf16", "fp16")  # the most exact first
SHARD = re.compile(r"-\d+-of-\d+\.")


def _variant_of(name: str) -> str | None:
    """Return the precision in a weights file's name, such as fp16, which Hugging Face calls its variant."""
    return next((variant for variant in VARIANTS if re.search(rf"\.{variant}[.-]", name)), None)


def _candidates(names: Sequence[str]) -> list[str]:
    """Return the settings and weights files, in all variants, at the depth where a model keeps them."""
    depth = int(PIPELINE_INDEX in names)  # A pipeline keeps each part in a folder.
    names = [n for n in names if n == PIPELINE_INDEX or (n.count("/") == depth and not UNNEEDED_FILES.search(n))]
    return [name for name in names if name.endswith(SETTINGS + WEIGHTS) and not name.startswith("safety_checker/")]


def _variants_by_folder(names: Sequence[str]) -> dict[PurePosixPath, set[str | None]]:
    variants: defaultdict[PurePosixPath, set[str | None]] = defaultdict(set)
    for name in _candidates(names):
        if name.endswith(WEIGHTS):
            variants[PurePosixPath(name).parent].add(_variant_of(name))
    return variants


def _variant_needed(names: Sequence[str]) -> str | None:
    """Return the variant to load, or None if every part has plain weights.

    The libraries then load that variant for every part that has it.
    """
    lacking = [kinds for kinds in _variants_by_folder(names).values() if None not in kinds]
    return next((variant for variant in VARIANTS if lacking and all(variant in kinds for kinds in lacking)), None)


def required_files(names: Sequence[str]) -> list[str]:
    """Return the files that a model needs: its settings, and one copy of its weights, as safetensors if possible."""
    variant, by_folder = _variant_needed(names), _variants_by_folder(names)

    def is_of_that_copy(name: str) -> bool:
        has_the_variant = variant in by_folder.get(PurePosixPath(name).parent, ())
        is_of_weights = name.endswith(WEIGHTS) or ".index." in name
        return _variant_of(name) == (variant if has_the_variant and is_of_weights else None)

    kept = list(filter(is_of_that_copy, _candidates(names)))
    with_safetensors = {Path(name).parent for name in kept if name.endswith(".safetensors")}
    return [name for name in kept if not (".bin" in name and Path(name).parent in with_safetensors)]


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")] if path.is_file()]


def weight_files(folder: Path) -> list[Path]:
    """Return the files of the one copy of the weights that is loaded from a folder."""
    return [folder / name for name in required_files(_names_in(folder)) if name.endswith(WEIGHTS)]


def loading_options(folder: Path | str) -> dict[str, str]:
    """Return the arguments that make `from_pretrained` load the files of `weight_files`."""
    variant = _variant_needed(_names_in(Path(folder)))
    return {"variant": variant} if variant else {}


def read_model_config(folder: Path) -> dict[str, Any]:
    """Return a pipeline's index, or else the folder's config.json."""
    index = folder / PIPELINE_INDEX
    return dict(json.loads((index if index.is_file() else folder / "config.json").read_bytes()))


def pipeline_parts(index: dict[str, Any]) -> dict[str, list[str]]:
    """Return the library and class of each part of a pipeline, by folder. The safety checker is never loaded."""
    parts = {name: part for name, part in index.items() if isinstance(part, list) and part and part[0]}
    return {name: part for name, part in parts.items() if name != "safety_checker"}


def has_complete_weights(folder: Path) -> bool:
    """Return whether a folder holds all of its model's weights, and none of them truncated."""
    names = required_files(_names_in(folder))
    if PIPELINE_INDEX not in names:
        return _has_all_weights(folder, names) and not truncated_files(folder)
    for part in pipeline_parts(read_model_config(folder)):
        part_files = [name.partition("/")[2] for name in names if name.startswith(f"{part}/")]
        if not (folder / part).is_dir() or (
            "config.json" in part_files and not _has_all_weights(folder / part, part_files)
        ):
            return False
    return not truncated_files(folder)


def _has_all_weights(folder: Path, names: Sequence[str]) -> bool:
    """Return whether every weights file is there. Shards are numbered from 0 or 1, so their index must be read."""
    present = {name for name in names if name.endswith(WEIGHTS)}
    if not any(map(SHARD.search, present)):
        return bool(present)
    try:
        indexes = [json.loads((folder / name).read_bytes()) for name in names if ".index." in name]
        return any(set(index["weight_map"].values()) <= present for index in indexes)
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def truncated_files(folder: Path) -> list[Path]:
    """Return the safetensors files that are shorter than their headers say."""
    return [
        file for file in weight_files(folder) if file.suffix == ".safetensors" and not is_complete_safetensors(file)
    ]


def is_complete_safetensors(file: Path) -> bool:
    """Return whether a safetensors file is at least as long as its header says."""
    with file.open("rb") as opened:
        header_bytes = int.from_bytes(opened.read(8), "little")
        try:
            header = json.loads(opened.read(min(header_bytes, MAX_HEADER_BYTES)))
            data_bytes = max(
                (tensor["data_offsets"][1] for tensor in header.values() if "data_offsets" in tensor), default=0
            )
        except (ValueError, TypeError, AttributeError):
            return False
    return file.stat().st_size >= 8 + header_bytes + data_bytes
