"""Choose the columns of a table that hold its texts, files and answers, and flag unused ones that may matter."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veribench.core.analysis.quality.text_matching import normalized_words
from veribench.core.common.errors import UsageError, did_you_mean
from veribench.core.common.formatting import abbreviated_list
from veribench.core.schema.quality import Columns, DataKind, Role
from veribench.utils.datasets.rows import media_kind

# These are the usual names of the columns in each role.
TEXT_COLUMNS = ("text", "sentence", "prompt")
TEXT_PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "doc"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
FILE_COLUMNS = (
    "file",
    "file_name",
    "filename",
    "path",
    "image_file_name",
    "audio_file_name",
    "audio",
    "audio_filepath",
)
IMAGE_COLUMNS = ("image", "img", "image_path")  # used only if there is no text, which they would merely illustrate
LABEL_COLUMNS = ("label", "labels", "class")
LIKELY_LABEL_COLUMNS = ("target", "category", "sentiment")  # just as often metadata beside the real label
RELEVANCE_COLUMNS = ("relevance", "relevant", "is_relevant")  # labels only in a table of pairs of texts
TRANSCRIPT_COLUMNS = ("transcript", "transcription", "text", "sentence")
TEXT_NAMES = {*TEXT_COLUMNS, *(name for pair in TEXT_PAIR_COLUMNS for name in pair)}

NAMED_LIKE_A_LABEL = re.compile(r"(^|_)(labels?|class|target|category|sentiment|gold|y)(_|$)")
# Columns such as ids, dates and sources are not asked about.
METADATA_COLUMN = re.compile(
    r"^(#|no\.?|n|row|unnamed.*|__index.*|)$|(^|_)(id|idx|index|uid|uuid|guid|key|date|time|timestamp|year|at|url|link|"
    r"split|fold|source|lang|language|locale|user|username|author|speaker|width|height|duration|length)$"
)


@dataclass(frozen=True)
class TablePreview:
    """The first records of a table, by column. The columns are chosen from these."""

    values: dict[str, list[Any]]  # without the missing ones
    has_all_records: bool  # whether these are all the records
    media: Mapping[str, DataKind]  # the columns that the file itself declares to hold images or audio


@dataclass(frozen=True)
class ColumnChoice:
    """The kind of data that a table holds, and the column for each role."""

    kind: DataKind
    columns: Columns
    column_warnings: dict[Role, str]  # by role, a message about an unused column that may be meant for it


def normalize_column_name(name: object) -> str:
    """Return a column's name in snake case, so that case, spaces and camelCase make no difference."""
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold().split())


def has_known_column(names: Sequence[str], user_columns: Columns) -> bool:
    """Return whether any of `names` is a usual name for a column of texts or files, or one that the user gave."""
    known = {
        *TEXT_NAMES,
        *FILE_COLUMNS,
        *IMAGE_COLUMNS,
        *(normalize_column_name(name) for name in user_columns.values() if name),
    }
    return not known.isdisjoint(map(normalize_column_name, names))


def has_label_column(names: Sequence[str], user_columns: Columns) -> bool:
    """Return whether any of `names` is the user's name for the column of labels or, without one, a usual name."""
    label = user_columns.get("label")
    known = {normalize_column_name(label)} if label else {*LABEL_COLUMNS, *LIKELY_LABEL_COLUMNS}
    return not known.isdisjoint(map(normalize_column_name, names))


def no_columns_error(path: Path, contents: str) -> UsageError:
    """Return the error for a table with no column of texts or files. `contents` says what it has instead."""
    return UsageError(
        f"{path} has no column `text` or `file`; {contents}. "
        "Name the one to use, as in --columns text=NAME label=NAME. "
        "The roles are text, text_pair, query, passage, file, label and transcript."
    )


def _find_column(name: str, names: Sequence[str], path: Path) -> str | None:
    """Return the table's spelling of the column `name`, or None. Raise UsageError if two columns match."""
    matches = (
        [name]
        if name in names
        else [column for column in names if normalize_column_name(column) == normalize_column_name(name)]
    )
    if len(matches) > 1:
        raise UsageError(f"{path} has two columns named {name}. Remove one.")
    return next(iter(matches), None)


def choose_columns(path: Path, preview: TablePreview, user_columns: Columns) -> ColumnChoice:
    """Return the column for each role, or raise UsageError if the table has none that can be used.

    A role that the user did not name is found by its usual column names. One that the user gave an empty name gets no
    column.
    """
    names = list(preview.values)
    named: Columns = {}
    for given_role, name in user_columns.items():
        column = _find_column(name, names, path) if name else ""
        if column is None:
            raise UsageError(
                f"{path} has no column {name}; it has {abbreviated_list(names)}.{did_you_mean(name, names)}"
            )
        named[given_role] = column

    def usual(candidates: Sequence[str]) -> list[str]:
        """Return the columns that match `candidates`, except those that the user gave a role."""
        matches = (_find_column(name, names, path) for name in candidates)
        return [name for name in matches if name and name not in named.values()]

    texts = _text_columns(preview, named, [pair for pair in map(usual, TEXT_PAIR_COLUMNS) if len(pair) == 2], usual)
    embedded = [
        name for name, values in preview.values.items() if name in preview.media or any(map(_is_embedded, values))
    ]
    embedded = [name for name in embedded if normalize_column_name(name) in (*FILE_COLUMNS, *IMAGE_COLUMNS)] or embedded
    if len(embedded) > 1 and "file" not in named and not named.get("text"):
        raise UsageError(
            f"{path} has files in several columns: {abbreviated_list(embedded)}. Name one with --columns file=NAME."
        )
    files = [*embedded, *usual(FILE_COLUMNS), *([] if texts else usual(IMAGE_COLUMNS))]
    if "file" in named or named.get("text"):
        files = [named["file"]] if named.get("file") else []
    file, kind = _first_media_column(files, preview)
    if not kind and files and (named.get("file") or not texts):
        first = next(iter(preview.values[files[0]]), None)
        raise UsageError(f"the column `{files[0]}` of {path} names no image or audio file: {first!r:.80}.")
    if not kind and not texts:
        raise no_columns_error(path, f"it has {abbreviated_list(names)}")

    columns: Columns = {"file": file} if kind else texts
    answer_role: Role = "transcript" if kind == "audio" else "label"
    unused_roles = [
        given_role for given_role, name in named.items() if name and given_role not in (*columns, answer_role)
    ]
    if unused_roles:
        raise UsageError(f"--columns {unused_roles[0]} does not apply to {path}, which holds {kind or 'text'}.")
    label_names = (*LABEL_COLUMNS, *(RELEVANCE_COLUMNS if "text_pair" in columns else ()), *LIKELY_LABEL_COLUMNS)
    answers = (
        [named[answer_role]] if answer_role in named else usual(TRANSCRIPT_COLUMNS if kind == "audio" else label_names)
    )
    if any(answers):
        columns[answer_role] = answers[0]
    return ColumnChoice(kind or "text", columns, _column_questions(path, preview, columns, named, answer_role))


def _text_columns(
    preview: TablePreview, named: Columns, pairs: list[list[str]], usual: Callable[[Sequence[str]], list[str]]
) -> Columns:
    """Return the column of texts, with the column of second texts if the table holds pairs."""
    pairs = [pair for pair in pairs if preview.values[pair[1]]]
    if "text" in named:
        first, second = named["text"], next(iter(usual(["text_pair"])), "")
    elif pairs and not named.get("text_pair"):
        first, second = pairs[0]
    else:
        first, second = (
            next(iter(usual([*TEXT_COLUMNS, *(pair[0] for pair in TEXT_PAIR_COLUMNS if "text_pair" in named)])), ""),
            "",
        )
    second = named.get("text_pair", second)
    if not first:
        return {}
    return {"text": first, "text_pair": second} if second else {"text": first}


def _is_embedded(value: Any) -> bool:
    """Return whether a value is a file in the form that Hugging Face stores: a dict of its bytes and path."""
    return isinstance(value, dict) and value.keys() >= {"bytes", "path"}


def _first_media_column(names: list[str], preview: TablePreview) -> tuple[str, DataKind | None]:
    """Return the first of the columns that holds images or audio, and which of the two it holds."""
    for name in names:
        if kind := _kind_of_files(name, preview):
            return name, kind
    return "", None


def _kind_of_files(name: str, preview: TablePreview) -> DataKind | None:
    """Return "images" or "audio" for a column of files, by their extensions or else their bytes, or None."""
    if name in preview.media:
        return preview.media[name]
    contents = []
    for value in preview.values[name]:
        path, content = (value["path"], value["bytes"]) if _is_embedded(value) else (value, value)
        if isinstance(path, str) and (kind := media_kind(path.strip())):
            return kind
        if isinstance(content, bytes):
            contents.append(content)
    if not contents:
        return None
    return "images" if any(map(_is_an_image, contents)) else "audio"


def _is_an_image(content: bytes) -> bool:
    from PIL import Image

    try:
        Image.open(io.BytesIO(content))
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def _column_questions(
    path: Path, preview: TablePreview, columns: Columns, named: Columns, answer_role: Role
) -> dict[Role, str]:
    """Return, by role, a message about the unused columns that may hold the text, a second text or the answer."""
    unused = [
        name
        for name, values in preview.values.items()
        if name not in columns.values()
        and values
        and (
            NAMED_LIKE_A_LABEL.search(normalize_column_name(name))
            or not METADATA_COLUMN.search(normalize_column_name(name))
        )
    ]
    texts = [name for name in unused if _looks_like_text(name, preview.values[name])]
    questions: dict[Role, str] = {}
    if "text" in columns and "text_pair" not in named:
        if "text_pair" not in columns and texts:
            questions["text_pair"] = _question(path, texts, "text_pair", "a second text", "text_pair=")
        elif "text" not in named and (
            others := [name for name in texts if normalize_column_name(name) in TEXT_COLUMNS]
        ):
            questions["text_pair"] = _question(path, others, "text", "the text", f"text_pair={columns['text_pair']}")
    if answer_role not in named and normalize_column_name(columns.get(answer_role, "")) not in (
        *LABEL_COLUMNS,
        *RELEVANCE_COLUMNS,
        *TRANSCRIPT_COLUMNS,
    ):
        labels = [name for name in unused if name not in texts and _looks_like_labels(name, preview)]
        others = texts if answer_role == "transcript" else labels
        if others:
            opt_out = f"{answer_role}={columns.get(answer_role, '')}"
            questions[answer_role] = _question(path, others, answer_role, f"the {answer_role}", opt_out)
    return questions


def _question(path: Path, names: list[str], role: Role, meaning: str, opt_out: str) -> str:
    """Return a message that asks about the unused columns `names`, with the --columns to use or ignore one."""
    use, leave = (f'"{argument}"' if " " in argument else argument for argument in (f"{role}={names[0]}", opt_out))
    return (
        f"{path} has a column that may be {meaning} and would not be used: {abbreviated_list(names)}. "
        f"Add --columns {use} to use it, or --columns {leave} to leave it out."
    )


def _looks_like_text(name: str, values: list[Any]) -> bool:
    """Return whether a column seems to hold texts: it has a text's name, or most values have several words."""
    texts = [value for value in values if isinstance(value, str) and any(map(str.isalpha, value))]
    if NAMED_LIKE_A_LABEL.search(normalize_column_name(name)) and 2 * len(set(texts)) <= len(texts):
        return False
    if not texts or normalize_column_name(name) in TEXT_NAMES:
        return bool(texts)
    lengths = [len(text.split() if text.isascii() else normalized_words(text[:200])) for text in texts]
    min_words = 2 if 2 * len(set(texts)) > len(texts) else 3  # a two-word value that repeats is a category
    return 2 * sum(length >= min_words for length in lengths) > len(values)


def _looks_like_labels(name: str, preview: TablePreview) -> bool:
    """Return whether a column seems to hold labels: it has a label's name, or its values repeat."""
    values = preview.values[name]
    if any(isinstance(value, list | dict) or re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(value)) for value in values):
        return False
    min_distinct = 2 if preview.has_all_records else 1  # a table that is sorted by its labels begins with only one
    return bool(NAMED_LIKE_A_LABEL.search(normalize_column_name(name))) or min_distinct <= len(
        set(values)
    ) <= 0.8 * len(values)
