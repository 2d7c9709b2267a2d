"""Which of a model's classes each label of the data means. A wrong match would be a wrong accuracy."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from veribench.core.errors import Unplannable
from veribench.core.spelling import plain_name, whole_number
from veribench.utils.datasets.told import some_of

SYNSET = re.compile(r"n\d{8}")
PLACEHOLDER = re.compile(r"LABEL_\d+")

Match = dict[str, int]


def match_labels(labels: Collection[str], classes: Sequence[str], synonyms: Sequence[str] = ()) -> Match:
    """By name or by index. `synonyms` are other names for the classes, in their order."""
    tables = _tables(classes, synonyms)
    by_name = {label: _named(label, tables) for label in sorted(labels)}
    by_index = {label: n for label in labels if (n := whole_number(label)) is not None and n < len(classes)}
    ways = [{label: found[0] for label, found in by_name.items() if found}, by_index]
    whole = [way for way in ways if len(way) == len(labels)]
    if shared := next((label for label, found in by_name.items() if len(found) > 1), None):
        which = " and ".join(f"{n} ({classes[n]})" for n in by_name[shared][:3])
        raise _mismatch(f"the label {shared} is ambiguous: it fits classes {which}", labels, classes)
    if len(whole) == 2 and (label := next((each for each in by_name if whole[0][each] != whole[1][each]), None)):
        meanings = f"the class named {classes[whole[0][label]]}, or class {by_index[label]}, {classes[by_index[label]]}"
        raise _mismatch(f"the label {label} is ambiguous: it may mean {meanings}", labels, classes)
    if not whole:
        unmatched = sorted(set(labels) - max(ways, key=len).keys())
        raise _mismatch(f"no class of the model matches {some_of(unmatched)}", labels, classes)
    return whole[0]


def in_sorted_order(labels: Collection[str], count: int) -> Match | None:
    """As torchvision's ImageFolder numbers its subfolders, if there is one for each class."""
    return {label: n for n, label in enumerate(sorted(labels))} if len(labels) == count else None


def _named(label: str, tables: list[dict[str, list[int]]]) -> list[int]:
    """The classes that it names in the closest way."""
    exact, whole, parts = tables
    return exact.get(label) or whole.get(plain_name(label)) or parts.get(plain_name(label), [])


def _tables(classes: Sequence[str], synonyms: Sequence[str]) -> list[dict[str, list[int]]]:
    """Names as they are; in any spelling; then each of `tench, Tinca tinca`, and the number of `4 stars`."""
    exact, whole, parts = defaultdict(list), defaultdict(list), defaultdict(list)
    for names in (classes, synonyms):
        for n, name in enumerate(names):
            exact[name].append(n)
            whole[plain_name(name)].append(n)
            for part in {*map(plain_name, name.split(",")), *re.findall(r"^(\d+) ", name)}:
                parts[part].append(n)
    return [exact, whole, parts]


def _mismatch(cause: str, labels: Collection[str], classes: Sequence[str]) -> Unplannable:
    is_nameless = all(PLACEHOLDER.fullmatch(name) for name in classes)
    theirs = f"have no names, and are numbered 0 to {len(classes) - 1}" if is_nameless else f"are {some_of(classes)}"
    return Unplannable(
        f"{cause}. The data's labels are {some_of(sorted(labels))}. The model's classes {theirs}. "
        "Label the data with the model's own names, or with its indices from 0."
    )
