"""Match each label of the data to one of the model's classes. A wrong match would give a wrong accuracy."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from veribench.core.analysis.quality.text_matching import normalize_class_name, parse_whole_number
from veribench.core.common.errors import PlanningError
from veribench.core.common.formatting import abbreviated_list

SYNSET = re.compile(r"n\d{8}")
PLACEHOLDER = re.compile(r"LABEL_\d+")

TRUTH_VALUES = {"false": 0, "true": 1}
MAX_SINGLE_DIGIT_CLASSES = 10  # with more classes, "10" sorts before "2"

Match = dict[str, int]  # each label's class index


class Labels(NamedTuple):
    """All the labels that occur in a data set."""

    names: list[str]  # sorted
    order: list[str]  # the file's own list of classes, if it has one
    are_folders: bool  # whether the labels are the names of subfolders


@dataclass(frozen=True)
class LabelMatch:
    """One mapping from the data's labels to the model's classes."""

    classes: Match
    count: int  # the number of the model's classes
    guess: str | None = None  # what is assumed, in words, if the mapping is not certain


def candidate_matches(labels: Labels, classes: Sequence[str]) -> list[LabelMatch]:
    """Return the one certain match of labels to classes, or guesses that the model's answers must confirm.

    Raise PlanningError if no match is possible.
    """
    names, count = labels.names, len(classes)
    are_numbers = all(parse_whole_number(name) is not None for name in names)
    if are_numbers and set(names) <= set(classes) and len(set(classes)) == count:
        by_name = {name: classes.index(name) for name in names}
        may_be_indices = not (labels.are_folders or labels.order) and max(map(_as_int, names)) < count
        by_index = {name: _as_int(name) for name in names}
        if may_be_indices and by_index != by_name:
            return [LabelMatch(by_name, count, "the labels are their names"), _index_guess(by_index, count)]
        return [LabelMatch(by_name, count)]
    is_numbered = are_numbers and not _are_all_named(names, classes)
    if is_numbered and labels.are_folders and (matches := _match_numbered_folders(names, count)):
        return matches
    if is_numbered and len(labels.order) == count and labels.order != list(map(str, range(count))):
        # The file's classes are named by numbers, which may be the model's indices or only names.
        matches = (
            [_index_guess({name: _as_int(name) for name in names}, count)]
            if max(map(_as_int, labels.order)) < count
            else []
        )
        guess = f"they are in the file's order ({abbreviated_list(labels.order)})"
        return [*matches, LabelMatch({name: labels.order.index(name) for name in names}, count, guess)]
    try:
        return [LabelMatch(match_labels(names, classes), count)]
    except PlanningError:
        if match := _match_by_position(labels, classes):
            return [match]
        raise


def _as_int(name: str) -> int:
    return parse_whole_number(name) or 0


def _index_guess(match: Match, count: int) -> LabelMatch:
    return LabelMatch(match, count, "the labels are their indices")


def _are_all_named(labels: Collection[str], classes: Sequence[str]) -> bool:
    tables = _lookup_tables(classes)
    return all(_classes_named(label, tables) for label in labels)


def _match_numbered_folders(names: list[str], count: int) -> list[LabelMatch]:
    """Return the possible matches for class folders that are named by numbers.

    A folder's number may be its class index. But training on folders numbers the classes in the order that their names
    sort as text.
    """
    numbers = {name: _as_int(name) for name in names}
    if count <= MAX_SINGLE_DIGIT_CLASSES and 0 in numbers.values() and max(numbers.values()) < count:
        return [LabelMatch(numbers, count)]
    matches = [_index_guess(numbers, count)] if max(numbers.values()) < count else []
    for all_folders in (names, *([str(first + n) for n in range(count)] for first in (0, 1))):
        if len(all_folders) == count and set(names) <= set(all_folders):
            indices = {name: n for n, name in enumerate(sorted(all_folders))}
            if (match := {name: indices[name] for name in names}) not in [known.classes for known in matches]:
                matches.append(LabelMatch(match, count, "they are the folders in sorted order"))
    return matches


def _match_by_position(labels: Labels, classes: Sequence[str]) -> LabelMatch | None:
    """Return a match by order for labels that do not name the classes, or None.

    The order is that of the file's class list, False before True, or the sorted folder names.
    """
    names, count, is_nameless = labels.names, len(classes), all(map(PLACEHOLDER.fullmatch, classes))
    if len(labels.order) == count == len(set(labels.order)):
        same_position = sum(
            normalize_class_name(a) == normalize_class_name(b) for a, b in zip(labels.order, classes, strict=True)
        )
        shared = len(set(map(normalize_class_name, labels.order)) & set(map(normalize_class_name, classes)))
        guess = (
            None
            if shared == same_position > count / 2
            else f"they are in the file's order ({abbreviated_list(labels.order)})"
        )
        match = {name: labels.order.index(name) for name in names}
        return LabelMatch(match, count, guess) if 2 * same_position >= shared else None
    if count == 2 and {name.casefold() for name in names} <= TRUTH_VALUES.keys():
        guess = None if is_nameless else f"True means {classes[1]}"
        return LabelMatch({name: TRUTH_VALUES[name.casefold()] for name in names}, count, guess)
    if labels.are_folders and is_nameless and len(names) == count:  # as torchvision's ImageFolder numbers them
        guess = f"they are the folders in sorted order ({abbreviated_list(names)})"
        return LabelMatch({name: n for n, name in enumerate(names)}, count, guess)
    return None


def match_labels(labels: Collection[str], classes: Sequence[str]) -> Match:
    """Match each label by its name, or else all by their indices. Raise PlanningError if that is in doubt."""
    tables = _lookup_tables(classes)
    by_name = {label: _classes_named(label, tables) for label in sorted(labels)}
    by_index = {label: n for label in labels if (n := parse_whole_number(label)) is not None and n < len(classes)}
    candidates = [{label: indices[0] for label, indices in by_name.items() if indices}, by_index]
    complete = [candidate for candidate in candidates if len(candidate) == len(labels)]
    if ambiguous := next((label for label, indices in by_name.items() if len(indices) > 1), None):
        which = " and ".join(f"{n} ({classes[n]})" for n in by_name[ambiguous][:3])
        raise _mismatch_error(f"the label {ambiguous} is ambiguous: it fits classes {which}", labels, classes)
    if len(complete) == 2 and (
        label := next((name for name in by_name if complete[0][name] != complete[1][name]), None)
    ):
        meanings = (
            f"the class named {classes[complete[0][label]]}, or class {by_index[label]}, {classes[by_index[label]]}"
        )
        raise _mismatch_error(f"the label {label} is ambiguous: it may mean {meanings}", labels, classes)
    if not complete:
        unmatched = sorted(set(labels) - max(candidates, key=len).keys())
        raise _mismatch_error(f"no class of the model matches {abbreviated_list(unmatched)}", labels, classes)
    return complete[0]


def _classes_named(label: str, tables: list[dict[str, list[int]]]) -> list[int]:
    """Return the indices of the classes that a label names, from the strictest lookup table that has it."""
    exact, normalized, parts = tables
    return exact.get(label) or normalized.get(normalize_class_name(label)) or parts.get(normalize_class_name(label), [])


def _lookup_tables(classes: Sequence[str]) -> list[dict[str, list[int]]]:
    """Return three tables from a name to class indices, from the strictest to the loosest.

    They hold the exact names; the names in any spelling; and parts of names, such as either side of `tench, Tinca
    tinca` or of `4 stars`.
    """
    exact, normalized, parts = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, name in enumerate(classes):
        exact[name].append(index)
        normalized[normalize_class_name(name)].append(index)
        for part in set(map(normalize_class_name, [*name.split(","), *_number_and_rest(name)])):
            parts[part].append(index)
    return [exact, normalized, parts]


def _number_and_rest(name: str) -> Sequence[str]:
    match = re.fullmatch(r"(\d+) (.+)", name)
    return match.groups() if match else ()


def _mismatch_error(cause: str, labels: Collection[str], classes: Sequence[str]) -> PlanningError:
    """Return the error for labels that cannot be matched, which shows both the labels and the classes."""
    is_nameless = all(PLACEHOLDER.fullmatch(name) for name in classes)
    class_list = (
        f"have no names, and are numbered 0 to {len(classes) - 1}"
        if is_nameless
        else f"are {abbreviated_list(classes)}"
    )
    unlabelled = "If -1 marks a row that has no label, empty those fields. " if "-1" in labels else ""
    return PlanningError(
        f"{cause}. The data's labels are {abbreviated_list(sorted(labels))}. The model's classes {class_list}. "
        f"{unlabelled}Label the data with the model's own names, or with its indices from 0."
    )
