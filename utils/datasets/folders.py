"""Read a folder of images, audio or Parquet shards.

The answers for images and audio come from class subfolders, .txt transcripts or a metadata file.
"""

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
from veribench.core.common.formatting import abbreviated_list
from veribench.core.schema.quality import Columns, DataKind
from veribench.utils.datasets.parquet import PARQUET_EXTENSIONS, parquet_table
from veribench.utils.datasets.rows import MEDIA_EXTENSIONS, DataSource, Row, UnusableRow, media_kind
from veribench.utils.datasets.tables import TABLE_EXTENSIONS, open_table, table_source

MAX_TRANSCRIPT_BYTES = 10_000_000
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# Hugging Face's `datasets` recognises a split by these words. The best split to score on comes first.
SPLITS = {
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
    "train": ("train", "training"),
}


def open_folder(path: Path, user_columns: Columns) -> DataSource:
    """Open a folder as a source of whatever it holds most of: Parquet shards, images or audio.

    Raise UsageError if it holds none of them, or several splits.
    """
    kinds: Counter[DataKind] = Counter()
    subfolders: set[str] = set()
    metadata, shards, has_transcripts, other_file = list[Path](), list[str](), False, ""
    for name in _walk(path):
        if isinstance(name, UnusableRow) or _is_hidden(name):
            other_file = other_file or (name if isinstance(name, str) else name.name)
        elif kind := media_kind(name):
            kinds[kind] += 1
            subfolders.add(name.rpartition("/")[0])
            has_transcripts = has_transcripts or (kind == "audio" and _transcript_of(path / name).is_file())
        elif name.rpartition("/")[2].lower() in METADATA_FILES:
            metadata.append(path / name)
        elif name.lower().endswith(PARQUET_EXTENSIONS):
            shards.append(name)
        else:
            other_file = other_file or name
    if shards and len(shards) >= kinds.total():
        return _open_shards(path, sorted(shards), user_columns)
    if not kinds:
        contents = (
            f"only other files, such as {other_file or metadata[0].name}" if other_file or metadata else "nothing"
        )
        raise UsageError(
            f"{path} holds {contents}. A folder must hold images ({' '.join(MEDIA_EXTENSIONS['images'])}), audio "
            f"({' '.join(MEDIA_EXTENSIONS['audio'])}) or Parquet shards. "
            "For another table or an .npz, name the file itself."
        )
    # A subfolder that holds everything, as in val/images/, is not a class.
    nested = [Path(subfolder).parts for subfolder in subfolders if subfolder]
    common_parts = Path(os.path.commonpath(subfolders - {""})).parts if nested else ()
    classes = {parts[len(common_parts)] for parts in nested if len(parts) > len(common_parts)}
    _refuse_several_splits(path.joinpath(*common_parts), classes)
    if kinds["audio"] > kinds["images"]:
        source = DataSource(path, "audio", lambda: _rows(path, "audio"), "transcript" if has_transcripts else None)
        source = replace(source, is_ordered_by_name=True)
    else:
        source = DataSource(path, "images", lambda: _rows(path, "images", len(common_parts)))
        if len(classes) > 1:
            source = replace(source, answers="label", has_class_folders=True)
    if not metadata and _split_of(path.name):
        metadata = [path.parent / name for name in METADATA_FILES if (path.parent / name).is_file()]
    from_metadata = _with_metadata(source, sorted(metadata), user_columns) if metadata else source
    # Metadata without answers does not hide those of the folder, unless the user named columns.
    return from_metadata if from_metadata.answers or user_columns or not source.answers else source


def _split_of(name: str) -> str | None:
    """Return the split that a file's or folder's name mentions, or None."""
    parts = re.split(r"[-._ 0-9/]+", name.lower())
    return next((split for split, keywords in SPLITS.items() if set(parts) & set(keywords)), None)


def _refuse_several_splits(folder: Path, subfolders: Collection[str]) -> None:
    """Raise UsageError if the subfolders are splits such as train and test, and not classes.

    At least half must look like splits, since among many classes one may well be "train" and another "test tube".
    """
    splits = {name: split for name in sorted(subfolders) if (split := _split_of(name))}
    if len(set(splits.values())) > 1 and 2 * len(splits) >= len(subfolders):
        best = min(splits, key=lambda name: list(SPLITS).index(splits[name]))
        raise UsageError(
            f"{folder} holds several splits ({abbreviated_list(list(splits))}), which are not classes. "
            f"Name one of them, such as {folder / best}."
        )


def _open_shards(folder: Path, names: list[str], user_columns: Columns) -> DataSource:
    """Open Parquet shards as one table. Raise UsageError if they are partitioned or from several splits."""
    splits = {_split_of(name): name for name in names}
    partitions = sorted({name.split("/")[0] for name in names if "=" in name.split("/")[0]})
    if len(splits) == 1 and partitions:
        raise UsageError(
            f"{folder} is partitioned ({abbreviated_list(partitions)}), so that column is in none of its files. "
            "Save it as one Parquet file, or as shards without partitions."
        )
    if len(splits) > 1 or len({os.path.dirname(name) for name in names}) > 1:
        best = next((splits[split] for split in SPLITS if split in splits), names[0])
        pattern = re.sub(r"\d+(-of-\d+[^/]*)?(?=\.\w+$)", "*", best)
        raise UsageError(
            f"{folder} holds the shards of several splits or subsets ({abbreviated_list(names)}). "
            f"Name those of one, such as '{folder / pattern}', with the quotation marks."
        )
    return table_source(parquet_table(folder, [folder / name for name in names]), user_columns)


def _with_metadata(folder: DataSource, files: list[Path], user_columns: Columns) -> DataSource:
    """Return a source of the files that the metadata lists, with its answers. Other files are left out."""
    for first, second in itertools.combinations(files, 2):
        if first.parent == second.parent:
            raise UsageError(f"{first.parent} has both {first.name} and {second.name}. Name one file.")
    tables = [table_source(open_table(file, user_columns), user_columns) for file in files]
    for table in tables:
        if table.kind != folder.kind or table.answers != tables[0].answers:
            raise UsageError(
                f"{table.path} must list the folder's {folder.kind} in a column `file_name`, "
                "with the same kind of answers as any other metadata file."
            )

    def rows() -> Iterator[Row | UnusableRow]:
        import numpy as np

        listed = array("q")  # hashes of the paths, which take less memory than a set of them
        for table in tables:
            is_in_parent = not table.path.is_relative_to(folder.path)
            for row in table.read():
                file = os.path.normpath(row.file or "") if isinstance(row, Row) else ""
                if not is_in_parent or Path(file).is_relative_to(folder.path):
                    listed.append(hash(file))
                    yield row
        np.asarray(listed).sort()
        for row in folder.read():
            if isinstance(row, Row):
                key = hash(os.path.normpath(row.file or ""))
                position = bisect.bisect_left(listed, key)
                if key not in listed[position : position + 1]:
                    yield UnusableRow(row.name, f"not in {files[0].name}")

    return replace(tables[0], path=folder.path, read=rows)


def _walk(folder: Path, prefix: str = "", ancestors: tuple[str, ...] = ()) -> Iterator[str | UnusableRow]:
    """Yield the relative path of every file under `folder`, or an Unusable for a link loop or an unreadable entry."""
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        yield UnusableRow(prefix, "a link to a parent folder")
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", (*ancestors, real_path))
                else:
                    yield prefix + entry.name if entry.is_file() else UnusableRow(prefix + entry.name, "unreadable")
    except OSError:
        yield UnusableRow(prefix or folder.name, "unreadable")


def _is_hidden(name: str) -> bool:
    """Return whether a path is hidden, as macOS's `._` files and Jupyter's checkpoints are."""
    return any(part.startswith((".", "__MACOSX")) for part in name.split("/"))


def _transcript_of(clip: Path) -> Path:
    return clip.with_suffix(".txt")


def _rows(folder: Path, kind: DataKind, depth: int = 0) -> Iterator[Row | UnusableRow]:
    """Yield a row for each file of this kind, and an Unusable for any other file but a transcript.

    The subfolders that name the classes lie `depth` levels down.
    """
    for name in _walk(folder):
        if isinstance(name, UnusableRow):
            yield name
        elif _is_hidden(name) or media_kind(name) != kind:
            is_a_transcript = kind == "audio" and name.endswith(".txt") and _has_audio_file(folder / name)
            if not is_a_transcript:
                is_a_table = name.lower().endswith(TABLE_EXTENSIONS) and not _is_hidden(name)
                yield UnusableRow(
                    name, "stray, unless it holds the answers: then name it as --data" if is_a_table else "stray"
                )
        elif kind == "images":
            yield Row(name, next(iter(name.split("/")[depth:-1]), None), file=str(folder / name))
        else:
            transcript = _transcript_of(folder / name)
            text = read_text(transcript, MAX_TRANSCRIPT_BYTES).strip() if transcript.is_file() else None
            yield Row(name, text, file=str(folder / name))


def _has_audio_file(transcript: Path) -> bool:
    return any(
        transcript.with_suffix(e).exists() for ending in MEDIA_EXTENSIONS["audio"] for e in (ending, ending.upper())
    )
