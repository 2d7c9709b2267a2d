"""A folder of pictures, flat or with a subfolder for each class, or one of audio clips."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from veribench.core.errors import UsageError
from veribench.core.files import read_text
from veribench.core.quality import DataKind
from veribench.utils.datasets.rows import ENDINGS, Row, Source, Stray, media_of

LONGEST_TRANSCRIPT_BYTES = 10_000_000


def open_folder(path: Path) -> Source:
    kinds: Counter[DataKind] = Counter()
    subfolders, has_transcripts, other = set(), False, ""
    for name in _files(path):
        if isinstance(name, str) and (kind := _media(name)):
            kinds[kind] += 1
            subfolders.add(_subfolder(name))
            has_transcripts = has_transcripts or (kind == "audio" and _transcript_of(path / name).is_file())
        else:
            other = other or (name if isinstance(name, str) else name.name)
    if not kinds:
        held = f"only other files, such as {other}" if other else "nothing"
        raise UsageError(
            f"{path} holds {held}. A folder must hold pictures ({' '.join(ENDINGS['images'])}) or audio "
            f"({' '.join(ENDINGS['audio'])}). For a text file, a table or an .npz, name the file itself."
        )
    if kinds["audio"] > kinds["images"]:
        return Source(path, "audio", lambda: _rows(path, "audio"), "transcript" if has_transcripts else None)
    # One subfolder, as in val/images/, is no class.
    return Source(path, "images", lambda: _rows(path, "images"), "label" if len(subfolders - {None}) > 1 else None)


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


def _media(name: str) -> DataKind | None:
    """Hidden files include the `._` twins that macOS leaves, and Jupyter's copies."""
    return None if any(part.startswith((".", "__MACOSX")) for part in name.split("/")) else media_of(name)


def _subfolder(name: str) -> str | None:
    return name.partition("/")[0] if "/" in name else None


def _transcript_of(clip: Path) -> Path:
    return clip.with_suffix(".txt")


def _rows(folder: Path, kind: DataKind) -> Iterator[Row | Stray]:
    for name in _files(folder):
        if isinstance(name, Stray):
            yield name
        elif _media(name) != kind:
            is_a_transcript = kind == "audio" and name.endswith(".txt") and _has_a_clip(folder / name)
            if not is_a_transcript:
                yield Stray(name, "stray")
        elif kind == "images":
            yield Row(name, _subfolder(name), file=str(folder / name))
        else:
            transcript = _transcript_of(folder / name)
            said = read_text(transcript, LONGEST_TRANSCRIPT_BYTES).strip() if transcript.is_file() else None
            yield Row(name, said, file=str(folder / name))


def _has_a_clip(transcript: Path) -> bool:
    return any(transcript.with_suffix(e).exists() for ending in ENDINGS["audio"] for e in (ending, ending.upper()))
