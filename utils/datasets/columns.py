"""Chooses the columns of a table that hold its texts, files and right answers, and notices those that it may miss."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.core.analysis.quality.text_matching import words
from veribench.core.common.errors import UsageError, suggestion
from veribench.core.common.formatting import some_of
from veribench.core.schema.quality import Columns, DataKind, Role
from veribench.utils.datasets.rows import media_of

TEXTS = ("text", "sentence", "prompt")
PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
FILES = ("file", "file_name", "filename", "path", "image_file_name", "audio_file_name", "audio", "audio_filepath")
PICTURES = ("image", "img", "image_path")  # beside a text, these only illustrate it
LABELS = ("label", "labels", "class")
LIKELY_LABELS = ("target", "category", "sentiment")  # as often, these only describe a sample that has another label
TRANSCRIPTS = ("transcript", "transcription", "text", "sentence")
NAMES_OF_TEXTS = {*TEXTS, *(name for pair in PAIRS for name in pair)}

NAMED_LIKE_A_LABEL = re.compile(r"(^|_)(labels?|class|target|category|sentiment|gold|y)(_|$)")
BOOKKEEPING = re.compile(
    r"^(#|no\.?|n|row|unnamed.*|__index.*|)$|(^|_)(id|idx|index|uid|uuid|guid|key|date|time|timestamp|year|at|url|link|"
    r"split|fold|source|lang|language|locale|user|username|author|speaker|width|height|duration|length)$"
)


@dataclass(frozen=True)
class Start:
    """The first records of a table, by column."""

    values: dict[str, list[Any]]  # without the missing ones
    is_whole: bool  # the table has no more records
    media: Mapping[str, DataKind]  # the columns that the file itself declares to hold images or audio


@dataclass(frozen=True)
class Choice:
    kind: DataKind
    columns: Columns
    doubts: dict[Role, str]  # for a role, the message that asks about a column which may have it


def plain(name: object) -> str:
    """Return a column's name without what people type differently: case, spaces and a camel's humps."""
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold().split())


def is_a_header(names: Sequence[str], given: Columns) -> bool:
    known = {*NAMES_OF_TEXTS, *FILES, *PICTURES, *(plain(name) for name in given.values() if name)}
    return not known.isdisjoint(map(plain, names))


def no_columns(path: Path, found: str) -> UsageError:
    return UsageError(
        f"{path} has no column `text` or `file`; {found}. Name the one to use, as in --columns text=NAME label=NAME. "
        "The roles are text, text_pair, file, label and transcript."
    )


def find_column(name: str, names: Sequence[str], path: Path) -> str | None:
    """Return the table's own spelling of `name`."""
    found = [name] if name in names else [each for each in names if plain(each) == plain(name)]
    if len(found) > 1:
        raise UsageError(f"{path} has two columns named {name}. Remove one.")
    return next(iter(found), None)


def choose_columns(path: Path, start: Start, given: Columns) -> Choice:
    """A role that is not `given` goes by its usual names. One that is given as an empty name has no column."""
    names = list(start.values)
    named: Columns = {}
    for each, name in given.items():
        if (found := name and find_column(name, names, path)) is None:
            raise UsageError(f"{path} has no column {name}; it has {some_of(names)}.{suggestion(name, names)}")
        named[each] = found

    def usual(candidates: Sequence[str]) -> list[str]:
        found = (find_column(name, names, path) for name in candidates)
        return [name for name in found if name and name not in named.values()]

    texts = _texts(start, named, [pair for pair in map(usual, PAIRS) if len(pair) == 2], usual)
    embedded = [name for name, values in start.values.items() if name in start.media or any(map(_is_embedded, values))]
    embedded = [name for name in embedded if plain(name) in (*FILES, *PICTURES)] or embedded
    if len(embedded) > 1 and "file" not in named and not named.get("text"):
        raise UsageError(
            f"{path} has files in several columns: {some_of(embedded)}. Name one with --columns file=NAME."
        )
    files = [*embedded, *usual(FILES), *([] if texts else usual(PICTURES))]
    if "file" in named or named.get("text"):
        files = [named["file"]] if named.get("file") else []
    file, kind = next(((name, kind) for name in files for kind in [_kind_of_files(name, start)] if kind), ("", None))
    if not kind and files and (named.get("file") or not texts):
        first = next(iter(start.values[files[0]]), None)
        raise UsageError(f"the column `{files[0]}` of {path} names no picture or audio file: {first!r:.80}.")
    if not kind and not texts:
        raise no_columns(path, f"it has {some_of(names)}")

    columns: Columns = {"file": file} if kind else texts
    role: Role = "transcript" if kind == "audio" else "label"
    if idle := [each for each, name in named.items() if name and each not in (*columns, role)]:
        raise UsageError(f"--columns {idle[0]} does not apply to {path}, which holds {kind or 'text'}.")
    answers = [named[role]] if role in named else usual(TRANSCRIPTS if kind == "audio" else (*LABELS, *LIKELY_LABELS))
    if any(answers):
        columns[role] = answers[0]
    return Choice(kind or "text", columns, _doubts(path, start, columns, named, role))


def _texts(
    start: Start, named: Columns, pairs: list[list[str]], usual: Callable[[Sequence[str]], list[str]]
) -> Columns:
    pairs = [pair for pair in pairs if start.values[pair[1]]]
    if "text" in named:
        first, second = named["text"], next(iter(usual(["text_pair"])), "")
    elif pairs and not named.get("text_pair"):
        first, second = pairs[0]
    else:
        first, second = next(iter(usual([*TEXTS, *(pair[0] for pair in PAIRS if "text_pair" in named)])), ""), ""
    second = named.get("text_pair", second)
    return {} if not first else {"text": first, "text_pair": second} if second else {"text": first}


def _is_embedded(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"bytes", "path"}


def _kind_of_files(name: str, start: Start) -> DataKind | None:
    if name in start.media:
        return start.media[name]
    contents = []
    for value in start.values[name]:
        path, content = (value["path"], value["bytes"]) if _is_embedded(value) else (value, value)
        if isinstance(path, str) and (kind := media_of(path.strip())):
            return kind
        contents += [content] if isinstance(content, bytes) else []
    return None if not contents else "images" if any(map(_is_an_image, contents)) else "audio"


def _is_an_image(content: bytes) -> bool:
    from PIL import Image

    try:
        Image.open(io.BytesIO(content))
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def _doubts(path: Path, start: Start, columns: Columns, named: Columns, answer: Role) -> dict[Role, str]:
    unused = [
        name
        for name, values in start.values.items()
        if name not in columns.values()
        and values
        and (NAMED_LIKE_A_LABEL.search(plain(name)) or not BOOKKEEPING.search(plain(name)))
    ]
    texts = [name for name in unused if _is_like_a_text(name, start.values[name])]
    doubts: dict[Role, str] = {}
    if "text" in columns and "text_pair" not in named:
        if "text_pair" not in columns and texts:
            doubts["text_pair"] = _question(path, texts, "text_pair", "a second text", "text_pair=")
        elif "text" not in named and (others := [name for name in texts if plain(name) in TEXTS]):
            doubts["text_pair"] = _question(path, others, "text", "the text", f"text_pair={columns['text_pair']}")
    if answer not in named and plain(columns.get(answer, "")) not in (*LABELS, *TRANSCRIPTS):
        labels = [name for name in unused if name not in texts and _is_like_a_label(name, start)]
        if others := texts if answer == "transcript" else labels:
            otherwise = f"{answer}={columns.get(answer, '')}"
            doubts[answer] = _question(path, others, answer, f"the {answer}", otherwise)
    return doubts


def _question(path: Path, names: list[str], role: Role, meaning: str, otherwise: str) -> str:
    use, leave = (f'"{word}"' if " " in word else word for word in (f"{role}={names[0]}", otherwise))
    return (
        f"{path} has a column that may be {meaning} and would not be used: {some_of(names)}. "
        f"Add --columns {use} to use it, or --columns {leave} to leave it out."
    )


def _is_like_a_text(name: str, values: list[Any]) -> bool:
    texts = [value for value in values if isinstance(value, str) and any(map(str.isalpha, value))]
    if NAMED_LIKE_A_LABEL.search(plain(name)) and 2 * len(set(texts)) <= len(texts):
        return False
    if not texts or plain(name) in NAMES_OF_TEXTS:
        return bool(texts)
    lengths = [len(text.split() if text.isascii() else words(text[:200])) for text in texts]
    fewest_words = 2 if 2 * len(set(texts)) > len(texts) else 3  # a name of two words that recurs is a category
    return 2 * sum(length >= fewest_words for length in lengths) > len(values)


def _is_like_a_label(name: str, start: Start) -> bool:
    values = start.values[name]
    if any(isinstance(value, list | dict) or re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(value)) for value in values):
        return False
    fewest = 2 if start.is_whole else 1  # a table that is sorted by its labels begins with only one
    return bool(NAMED_LIKE_A_LABEL.search(plain(name))) or fewest <= len(set(values)) <= 0.8 * len(values)
