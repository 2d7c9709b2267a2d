"""Parse a list of class names, in the forms in which training and labelling tools write one."""

import ast
import re
from typing import Any

MAX_LABELS_BYTES = 10_000_000
INDEX_FIRST = re.compile(r"(?P<index>\d{1,9})(?:\s*[:,;=.)]\s*|\s+-\s+|\s+)(?P<name>.+)")
HEADER = re.compile(r"(\b|_)(id|idx|index|number|name|class|classes|label|labels)(\b|_)", re.IGNORECASE)
INDEX_LAST = re.compile(r"(?P<name>.*?[^\s:,;=])[\s:,;=]{1,9}(?P<index>\d{1,9})")


def parse_class_literal(text: str) -> list[str]:
    """Return the names in a list or a dict as Python prints it, or none if the text is something else."""
    try:
        return names_by_index(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []


def parse_label_file(text: str) -> list[str]:
    """Return the names in a label file: one on each line, with or without its index, or else a list or a dict."""
    if text.lstrip().startswith(("{", "[")) and (names := parse_class_literal(text)):
        return names
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    for pattern in (INDEX_FIRST, INDEX_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        rows = matches[1:] if matches[:1] == [None] and HEADER.search(lines[0]) else matches
        indexed = [(int(row["index"]), _clean_name(row["name"])) for row in rows if row]
        # In `0 stars, 1 star, 2 stars`, the number is part of the name.
        if not 1 < len(indexed) == len(rows) or len({name for _, name in indexed}) <= 0.9 * len(indexed):
            continue
        indexed.sort()
        if [index for index, _ in indexed] == list(range(len(indexed))):
            return [name for _, name in indexed]
        # A label may mean either such a number or the index from 0, so the number stays for matching to notice.
        if pattern is INDEX_FIRST and [index for index, _ in indexed] == list(range(1, len(indexed) + 1)):
            return [f"{index} {name}" for index, name in indexed]
    return list(map(_clean_name, lines))


def _clean_name(name: str) -> str:
    """Return a name without its quotes. A synset before it becomes one of its synonyms."""
    name = re.sub(r"""^(["'])(.*)\1,?$""", r"\2", name)
    return re.sub(r"^(n\d{8})[\s:]+", r"\1, ", name)


def names_by_index(names: Any) -> list[str]:
    """Return the names of a list, of a dict from index to name, or of one from name to index."""
    if isinstance(names, dict):
        is_by_name = all(isinstance(value, int) for value in names.values()) and all(isinstance(k, str) for k in names)
        by_index = {str(value if is_by_name else key): key if is_by_name else value for key, value in names.items()}
        names = [by_index.get(str(index)) for index in range(len(by_index))]
    if not isinstance(names, list) or None in names:
        return []
    return [", ".join(map(str, name)) if isinstance(name, list) else str(name) for name in names]
