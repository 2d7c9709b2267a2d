"""Which of a model's classes each label of the data means. A wrong match would be a wrong accuracy."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from veribench.core.analysis.quality.text_matching import plain_name, whole_number
from veribench.core.common.errors import Unplannable
from veribench.core.common.formatting import some_of

SYNSET = re.compile(r"n\d{8}")
PLACEHOLDER = re.compile(r"LABEL_\d+")

TRUTH_VALUES = {"false": 0, "true": 1}
MOST_SORTED_AS_NUMBERS = 10  # beyond that, 10 sorts before 2

Match = dict[str, int]


class Labels(NamedTuple):
    """The labels that occur anywhere in some data."""

    names: list[str]  # sorted
    order: list[str]  # of the classes in the file's own list, if it has one
    are_folders: bool


@dataclass(frozen=True)
class LabelMatch:
    """The class of each label."""

    classes: Match
    count: int  # of the model's classes
    guess: str | None = None  # in words, if the order of the classes is one


def ways_to_match(labels: Labels, classes: Sequence[str]) -> list[LabelMatch]:
    """Return how the labels fit the classes: in one certain way, or in guesses that the model's answers must confirm.

    Raise Unplannable if there is no way.
    """
    names, count = labels.names, len(classes)
    are_numbers = all(whole_number(name) is not None for name in names)
    if are_numbers and set(names) <= set(classes) and len(set(classes)) == count:
        by_name = {name: classes.index(name) for name in names}
        may_be_indices = not (labels.are_folders or labels.order) and max(map(_int, names)) < count
        if may_be_indices and (by_index := {name: _int(name) for name in names}) != by_name:
            return [LabelMatch(by_name, count, "the labels are their names"), _by_index(by_index, count)]
        return [LabelMatch(by_name, count)]
    is_numbered = are_numbers and not _are_all_named(names, classes)
    if is_numbered and labels.are_folders and (ways := _of_numbered_folders(names, count)):
        return ways
    if is_numbered and len(labels.order) == count and labels.order != list(map(str, range(count))):
        # The file's classes are named by numbers, which may be the model's indices or only names.
        ways = [_by_index({name: _int(name) for name in names}, count)] if max(map(_int, labels.order)) < count else []
        guess = f"they are in the file's order ({some_of(labels.order)})"
        return [*ways, LabelMatch({name: labels.order.index(name) for name in names}, count, guess)]
    try:
        return [LabelMatch(match_labels(names, classes), count)]
    except Unplannable:
        if way := _by_position(labels, classes):
            return [way]
        raise


def _int(name: str) -> int:
    return whole_number(name) or 0


def _by_index(match: Match, count: int) -> LabelMatch:
    return LabelMatch(match, count, "the labels are their indices")


def _are_all_named(labels: Collection[str], classes: Sequence[str]) -> bool:
    tables = _tables(classes)
    return all(_named(label, tables) for label in labels)


def _of_numbered_folders(names: list[str], count: int) -> list[LabelMatch]:
    """A folder's number may be its class's index. But training on folders numbers them in sorted order, as text."""
    numbers = {name: _int(name) for name in names}
    if count <= MOST_SORTED_AS_NUMBERS and 0 in numbers.values() and max(numbers.values()) < count:
        return [LabelMatch(numbers, count)]
    ways = [_by_index(numbers, count)] if max(numbers.values()) < count else []
    for every in (names, *([str(first + n) for n in range(count)] for first in (0, 1))):
        if len(every) == count and set(names) <= set(every):
            places = {name: n for n, name in enumerate(sorted(every))}
            if (match := {name: places[name] for name in names}) not in [way.classes for way in ways]:
                ways.append(LabelMatch(match, count, "they are the folders in sorted order"))
    return ways


def _by_position(labels: Labels, classes: Sequence[str]) -> LabelMatch | None:
    """For labels that do not name the classes, but have an order of their own."""
    names, count, is_nameless = labels.names, len(classes), all(map(PLACEHOLDER.fullmatch, classes))
    if len(labels.order) == count == len(set(labels.order)):
        in_place = sum(plain_name(a) == plain_name(b) for a, b in zip(labels.order, classes, strict=True))
        shared = len(set(map(plain_name, labels.order)) & set(map(plain_name, classes)))
        guess = None if shared == in_place > count / 2 else f"they are in the file's order ({some_of(labels.order)})"
        match = {name: labels.order.index(name) for name in names}
        return LabelMatch(match, count, guess) if 2 * in_place >= shared else None
    if count == 2 and {name.casefold() for name in names} <= TRUTH_VALUES.keys():
        guess = None if is_nameless else f"True means {classes[1]}"
        return LabelMatch({name: TRUTH_VALUES[name.casefold()] for name in names}, count, guess)
    if labels.are_folders and is_nameless and len(names) == count:  # as torchvision's ImageFolder numbers them
        guess = f"they are the folders in sorted order ({some_of(names)})"
        return LabelMatch({name: n for n, name in enumerate(names)}, count, guess)
    return None


def match_labels(labels: Collection[str], classes: Sequence[str]) -> Match:
    """Match each label by its name, or else all by their indices. Raise Unplannable if that is in doubt."""
    tables = _tables(classes)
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


def _named(label: str, tables: list[dict[str, list[int]]]) -> list[int]:
    """The classes that it names in the closest way."""
    exact, whole, parts = tables
    return exact.get(label) or whole.get(plain_name(label)) or parts.get(plain_name(label), [])


def _tables(classes: Sequence[str]) -> list[dict[str, list[int]]]:
    """Names as they are; in any spelling; then each of `tench, Tinca tinca`, and either half of `4 stars`."""
    exact, whole, parts = defaultdict(list), defaultdict(list), defaultdict(list)
    for n, name in enumerate(classes):
        exact[name].append(n)
        whole[plain_name(name)].append(n)
        for part in set(map(plain_name, [*name.split(","), *_number_and_rest(name)])):
            parts[part].append(n)
    return [exact, whole, parts]


def _number_and_rest(name: str) -> Sequence[str]:
    return found.groups() if (found := re.fullmatch(r"(\d+) (.+)", name)) else ()


def _mismatch(cause: str, labels: Collection[str], classes: Sequence[str]) -> Unplannable:
    is_nameless = all(PLACEHOLDER.fullmatch(name) for name in classes)
    theirs = f"have no names, and are numbered 0 to {len(classes) - 1}" if is_nameless else f"are {some_of(classes)}"
    unlabelled = "If -1 marks a row that has no label, empty those fields. " if "-1" in labels else ""
    return Unplannable(
        f"{cause}. The data's labels are {some_of(sorted(labels))}. The model's classes {theirs}. "
        f"{unlabelled}Label the data with the model's own names, or with its indices from 0."
    )
