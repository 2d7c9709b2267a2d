"""Reads the relevance labels in a table of queries and passages."""

import math
from collections.abc import Collection, Sequence

from veribench.core.common.errors import PlanningError
from veribench.utils.datasets.labels import TRUTH_VALUES


def parse_relevance(label: str, path: object) -> float:
    """Return the relevance that a label of the table at `path` stands for. Raise PlanningError if it is none."""
    try:
        grade = float(TRUTH_VALUES.get(label.casefold(), label.replace(",", ".")))
    except ValueError:
        grade = math.nan
    if not 0 <= grade < math.inf:
        cause = "is negative" if grade < 0 else "is no number"
        raise PlanningError(
            f"the relevance label {label!r:.60} in {path} {cause}. Give 0 for an irrelevant passage and more for a "
            "more relevant one, or leave the labels out with --columns label="
        )
    return grade


def lists_candidates(grades_by_query: Collection[Sequence[float | None]]) -> bool:
    """Return whether most queries list candidates, given the relevance of each one's passages, or None if unlabelled.

    If not, the table holds only the right passages, and an embedding model must find them among those of all queries.
    """
    has_a_choice = [len(grades) > 1 and (len(set(grades)) > 1 or not grades[0]) for grades in grades_by_query]
    return 2 * sum(has_a_choice) >= len(has_a_choice)
