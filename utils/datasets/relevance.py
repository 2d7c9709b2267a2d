"""Reads the relevance labels in a table of queries and passages."""

import math
from collections.abc import Sequence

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


def lists_candidates(choices_by_query: Sequence[int]) -> bool:
    """Return whether most queries have passages to tell apart, given how many passages or grades each one has.

    If not, the table holds only the right passages, and an embedding model must find them among those of all queries.
    """
    return 2 * sum(count > 1 for count in choices_by_query) >= len(choices_by_query)
