"""A folder of Parquet shards, or of images or audio with answers in subfolders, .txt files or a metadata file."""

import bisect
import itertools
import os
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from veribench.core.common.errors import UsageError
from veribench.core.common.files import read_text
from veribench.core.common.formatting import some_of
from veribench.core.schema.quality import Columns, DataKind
from veribench.utils.datasets.parquet import PARQUET_ENDINGS, parquet_table
from veribench.utils.datasets.rows import ENDINGS, Row, Source, Stray, media_of
from veribench.utils.datasets.tables import TABLE_ENDINGS, open_table, source_of

LONGEST_TRANSCRIPT_BYTES = 10_000_000
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# The words by which Hugging Face's `datasets` knows a split, with the one to score on first.
SPLITS = {
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
    "train": ("train", "training"),
}


def open_folder(path: Path, given: Columns) -> Source:
    kinds: Counter[DataKind] = Counter()
    subfolders: set[str] = set()
    metadata, shards, has_transcripts, other = list[Path](), list[str](), False, ""
    for name in _files(path):
        if isinstance(name, Stray) or _is_hidden(name):
            other = other or (name if isinstance(name, str) else name.name)
        elif kind := media_of(name):
            kinds[kind] += 1
            subfolders.add(name.rpartition("/")[0])
            has_transcripts = has_transcripts or (kind == "audio" and _transcript_of(path / name).is_file())
        elif name.rpartition("/")[2].lower() in METADATA:
            metadata.append(path / name)
        elif name.lower().endswith(PARQUET_ENDINGS):
            shards.append(name)
        else:
            other = other or name
    if shards and len(shards) >= kinds.total():
        return _open_shards(path, sorted(shards), given)
    if not kinds:
        held = f"only other files, such as {other or metadata[0].name}" if other or metadata else "nothing"
        raise UsageError(
            f"{path} holds {held}. A folder must hold pictures ({' '.join(ENDINGS['images'])}), audio "
            f"({' '.join(ENDINGS['audio'])}) or Parquet shards. For another table or an .npz, name the file itself."
        )
    # A subfolder that holds everything, as in val/images/, is no class.
    nested = [Path(each).parts for each in subfolders if each]
    shared = Path(os.path.commonpath(subfolders - {""})).parts if nested else ()
    classes = {parts[len(shared)] for parts in nested if len(parts) > len(shared)}
    _refuse_several_splits(path.joinpath(*shared), classes)
    if kinds["audio"] > kinds["images"]:
        source = Source(path, "audio", lambda: _rows(path, "audio"), "transcript" if has_transcripts else None)
    else:
        source = Source(path, "images", lambda: _rows(path, "images", len(shared)))
        source = replace(source, answers="label", has_class_folders=True) if len(classes) > 1 else source
    if not metadata and _split_of(path.name):
        metadata = [file for name in METADATA if (file := path.parent / name).is_file()]
    described = _with_metadata(source, sorted(metadata), given) if metadata else source
    return described if described.answers or given or not source.answers else source


def _split_of(name: str) -> str | None:
    parts = re.split(r"[-._ 0-9/]+", name.lower())
    return next((split for split, keywords in SPLITS.items() if set(parts) & set(keywords)), None)


def _refuse_several_splits(folder: Path, subfolders: Collection[str]) -> None:
    """Among many classes, one may well be a train and another a test tube."""
    splits = {name: split for name in sorted(subfolders) if (split := _split_of(name))}
    if len(set(splits.values())) > 1 and 2 * len(splits) >= len(subfolders):
        best = min(splits, key=lambda name: list(SPLITS).index(splits[name]))
        raise UsageError(
            f"{folder} holds several splits ({some_of(list(splits))}), which are no classes. "
            f"Name one of them, such as {folder / best}."
        )


def _open_shards(folder: Path, names: list[str], given: Columns) -> Source:
    splits = {_split_of(name): name for name in names}
    if len(splits) == 1 and (partitions := sorted({name.split("/")[0] for name in names if "=" in name.split("/")[0]})):
        raise UsageError(
            f"{folder} is partitioned ({some_of(partitions)}), so that column is in none of its files. "
            "Save it as one Parquet file, or as shards without partitions."
        )
    if len(splits) > 1 or len({os.path.dirname(name) for name in names}) > 1:
        best = next((splits[split] for split in SPLITS if split in splits), names[0])
        pattern = re.sub(r"\d+(-of-\d+[^/]*)?(?=\.\w+$)", "*", best)
        raise UsageError(
            f"{folder} holds the shards of several splits or subsets ({some_of(names)}). "
            f"Name those of one, such as '{folder / pattern}', with the quotation marks."
        )
    return source_of(parquet_table(folder, [folder / name for name in names]), given)


def _with_metadata(folder: Source, files: list[Path], given: Columns) -> Source:
    """Return the files that the metadata lists, with its answers. Those that it does not list are left out."""
    if twins := [(a, b) for a, b in itertools.combinations(files, 2) if a.parent == b.parent]:
        raise UsageError(f"{twins[0][0].parent} has both {twins[0][0].name} and {twins[0][1].name}. Name one file.")
    tables = [source_of(open_table(file, given), given) for file in files]
    if odd := next((each for each in tables if each.kind != folder.kind or each.answers != tables[0].answers), None):
        raise UsageError(f"{odd.path} does not list the folder's {folder.kind} with `file_name` and the same answers.")

    def rows() -> Iterator[Row | Stray]:
        import numpy as np

        listed = array("q")
        for table in tables:
            is_above = not table.path.is_relative_to(folder.path)
            for row in table.read():
                file = os.path.normpath(row.file or "") if isinstance(row, Row) else ""
                if not is_above or Path(file).is_relative_to(folder.path):
                    listed.append(hash(file))
                    yield row
        np.asarray(listed).sort()
        for row in folder.read():
            if isinstance(row, Row):
                place = bisect.bisect_left(listed, key := hash(os.path.normpath(row.file or "")))
                if key not in listed[place : place + 1]:
                    yield Stray(row.name, f"not in {files[0].name}")

    return replace(tables[0], path=folder.path, read=rows)


def _files(folder: Path, inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str | Stray]:
    if (real := os.path.realpath(folder)) in above:
        yield Stray(inside, "a link that leads back")
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from _files(Path(entry.path), f"{inside}{entry.name}/", (*above, real))
                else:
                    yield inside + entry.name if entry.is_file() else Stray(inside + entry.name, "unreadable")
    except OSError:
        yield Stray(inside or folder.name, "unreadable")


def _is_hidden(name: str) -> bool:
    """Hidden files include the `._` twins that macOS leaves, and Jupyter's copies."""
    return any(part.startswith((".", "__MACOSX")) for part in name.split("/"))


def _transcript_of(clip: Path) -> Path:
    return clip.with_suffix(".txt")


def _rows(folder: Path, kind: DataKind, depth: int = 0) -> Iterator[Row | Stray]:
    """The subfolders that name the classes lie `depth` levels down."""
    for name in _files(folder):
        if isinstance(name, Stray):
            yield name
        elif _is_hidden(name) or media_of(name) != kind:
            is_a_transcript = kind == "audio" and name.endswith(".txt") and _has_a_clip(folder / name)
            if not is_a_transcript:
                is_a_table = name.lower().endswith(TABLE_ENDINGS) and not _is_hidden(name)
                yield Stray(
                    name, "stray, unless it holds the answers: then name it as --data" if is_a_table else "stray"
                )
        elif kind == "images":
            yield Row(name, next(iter(name.split("/")[depth:-1]), None), file=str(folder / name))
        else:
            transcript = _transcript_of(folder / name)
            said = read_text(transcript, LONGEST_TRANSCRIPT_BYTES).strip() if transcript.is_file() else None
            yield Row(name, said, file=str(folder / name))


def _has_a_clip(transcript: Path) -> bool:
    return any(transcript.with_suffix(e).exists() for ending in ENDINGS["audio"] for e in (ending, ending.upper()))
