"""Measures how well a model ranks each query's passages. The query is the unit of every interval."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from veribench.core.analysis.quality.losses import mean_loss, share_lost
from veribench.core.analysis.quality.measures import (
    MIN_SAMPLES_TO_TEST_CHANCE,
    NotComparable,
    QualityMeasures,
    SamplePair,
    unit_rows,
)
from veribench.core.common.notices import WarningKind
from veribench.core.schema.scores import Query, Scores, Similarity

import numpy as np

CUTOFF = 10  # NDCG counts this many of the top passages
TIE_WITHIN = 1e-6  # the reference's scores count as equal if they are this close

# Each takes a query's vector and a matrix of its passages' vectors, and scores the passages. Higher is more similar.
SIMILARITIES: dict[Similarity, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": lambda query, passages: unit_rows(passages) @ unit_rows(query[None])[0],
    "dot": lambda query, passages: passages @ query,
    "euclidean": lambda query, passages: -np.linalg.norm(passages - query, axis=1),
    "manhattan": lambda query, passages: -np.abs(passages - query).sum(axis=1),
}


@dataclass(frozen=True)
class _RankedQuery:
    """The scores that the cell (`actual`) and the reference (`expected`) give to one query's passages."""

    actual: np.ndarray
    expected: np.ndarray
    relevance: np.ndarray | None


def ndcg(scores: np.ndarray, relevance: np.ndarray) -> float:
    """Return the normalised discounted cumulative gain of the top `CUTOFF` passages, from 0 to 1.

    As in scikit-learn, a passage's gain is its relevance, passages with equal scores share their gains, and a query
    without a relevant passage gets 0.
    """
    discounts = 1 / np.log2(np.arange(len(scores)) + 2)
    discounts[CUTOFF:] = 0
    _, tie_groups, group_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    gains = np.repeat(np.bincount(tie_groups, relevance) / group_sizes, group_sizes)
    ideal = float(np.sort(relevance)[::-1] @ discounts)
    return float(gains @ discounts) / ideal if ideal else 0.0


def measure_rankings(pairs: Sequence[SamplePair], candidate: Scores, reference: Scores) -> QualityMeasures:
    """Measure how often the top passage is the reference's, and NDCG too if the passages have relevance labels."""
    queries = list(_ranked_queries({pair.number: pair for pair in pairs}, candidate, reference))
    if not queries:
        raise NotComparable("no query has two passages to rank")
    changed = sum(query.expected[query.actual.argmax()] < query.expected.max() - TIE_WITHIN for query in queries)
    agreement = share_lost(int(changed), len(queries))
    measures = QualityMeasures(
        "top_hit_agreement_percent", agreement, {"top_hit_agreement_percent": 100 - agreement.points}
    )
    labelled = [(query, query.relevance) for query in queries if query.relevance is not None]
    if not labelled:
        return measures
    after = [ndcg(query.actual, relevance) for query, relevance in labelled]
    before = [ndcg(query.expected, relevance) for query, relevance in labelled]
    by_chance = [ndcg(np.zeros(len(relevance)), relevance) for _, relevance in labelled]
    measures.metrics = {"ndcg_at_10": fmean(after)} | measures.metrics
    measures.is_proven = _beats_chance(after, by_chance)
    has_no_signal = np.allclose(before, by_chance) or (
        len(queries) >= MIN_SAMPLES_TO_TEST_CHANCE and not _beats_chance(before, by_chance)
    )
    if has_no_signal:
        detail = (
            f"the reference has an NDCG of {fmean(before):.3f}, and a random order {fmean(by_chance):.3f}. "
            "Check that a higher label means a more relevant passage"
        )
        measures.why_not_kept = detail
        measures.warnings.append(WarningKind.NO_BETTER_THAN_CHANCE.message(detail))
    else:
        measures.name = "ndcg_at_10"
        measures.loss = mean_loss([100 * (old - new) for old, new in zip(before, after, strict=True)])
    return measures


def _beats_chance(values: list[float], by_chance: list[float]) -> bool:
    """Return whether the 95% interval of the queries' gain over a random order lies above zero."""
    gains = [value - chance for value, chance in zip(values, by_chance, strict=True)]
    return len(gains) > 1 and mean_loss(gains).interval[0] > 0


def _ranked_queries(pairs: Mapping[int, SamplePair], candidate: Scores, reference: Scores) -> Iterator[_RankedQuery]:
    """Yield each query that has at least two passages among the `pairs`, which are keyed by their rows' numbers."""
    numbers = {number: place for place, number in enumerate(pairs)}
    actual = np.stack([pair.actual[0].ravel() for pair in pairs.values()])
    expected = np.stack([pair.expected[0].ravel() for pair in pairs.values()])
    actual, expected = (np.nan_to_num(side.astype(np.float64), posinf=0, neginf=0) for side in (actual, expected))
    for query in reference.queries:
        rows = [row for row in reference.corpus or query.passages if row in numbers]
        if len(rows) < 2 or (query.row is not None and query.row not in numbers):
            continue
        places, own_place = [numbers[row] for row in rows], None if query.row is None else numbers[query.row]
        yield _RankedQuery(
            _passage_scores(actual, places, own_place, candidate.similarity),
            _passage_scores(expected, places, own_place, reference.similarity),
            _relevance_of(rows, query),
        )


def _passage_scores(outputs: np.ndarray, passages: list[int], query: int | None, similarity: Similarity) -> np.ndarray:
    """Return a score for each passage: a cross-encoder's own, or the similarity of its vector to the query's."""
    if query is not None:
        # Rounding in a matrix product must not break the tie between equal vectors.
        return SIMILARITIES[similarity](outputs[query], outputs[passages]).round(12)
    scores = outputs[passages]
    return np.asarray(scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0])  # The second is relevant.


def _relevance_of(rows: list[int], query: Query) -> np.ndarray | None:
    """Return the relevance of each row to the query. A passage that is not listed with it has none."""
    if query.relevance is None:
        return None
    by_row = dict(zip(query.passages, query.relevance, strict=True))
    return np.array([by_row.get(row, 0.0) for row in rows])
