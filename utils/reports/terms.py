"""Explain the terms that a report uses. They are defined in data/terms.toml."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache

from veribench.utils.config import DATA
from veribench.utils.reports.document import KeyValues, Section, Table
from veribench.utils.reports.private_paths import map_strings

TERMS = "Terms"


@cache
def _definitions() -> dict[str, dict[str, str]]:
    return tomllib.loads((DATA / "terms.toml").read_text(encoding="utf-8"))


def with_terms(sections: Sequence[Section]) -> list[Section]:
    """Return the sections, followed by one that explains the words and the columns that occur in them."""
    texts: set[str] = set()

    def collect(text: str) -> str:
        texts.add(text)
        return text

    map_strings(list(sections), collect)
    text = "\n".join(texts).lower()
    columns = {
        name for section in sections for block in section.blocks if isinstance(block, Table) for name in block.header
    }
    words = [
        (names, meaning)
        for names, meaning in _definitions()["words"].items()
        if any(re.search(rf"\b{re.escape(name)}", text) for name in names.lower().split(", "))
    ]
    headers = [
        (", ".join(used), meaning)
        for names, meaning in _definitions()["columns"].items()
        if (used := [name for name in names.split(", ") if name in columns])
    ]
    return [*sections, Section(TERMS, [KeyValues(words + headers)])] if words or headers else list(sections)
