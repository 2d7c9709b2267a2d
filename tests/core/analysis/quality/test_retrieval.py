"""NDCG and the agreement on the top hit, against scikit-learn and figures worked out by hand."""

from veribench.core.analysis.quality.assessment import assess
from veribench.core.analysis.quality.retrieval import ndcg
from veribench.core.schema import Spec
from veribench.core.schema.scores import Query, Scores, write_row

import numpy as np
import pytest
from sklearn.metrics import ndcg_score


def scores_of(name, outputs, **fields):
    with open(name, "wb") as file:
        for output in outputs:
            write_row(file, [np.array(-1), np.atleast_1d(np.asarray(output, np.float32))])
    return Scores(file=name, **fields)


def rerank(actual, expected, relevance=None):
    """Assess a cross-encoder from matrices with a row for each query."""
    count, width = np.shape(actual)
    queries = [
        Query(passages=range(width * n, width * (n + 1)), relevance=None if relevance is None else relevance[n])
        for n in range(count)
    ]
    sides = (scores_of(n, np.ravel(s), kind="reranking", queries=queries) for n, s in [("a", actual), ("e", expected)])
    return assess(Spec(), *sides, "reference")


def test_ndcg_equals_scikit_learns_with_ties_grades_and_no_relevant_passage():
    rng = np.random.default_rng(0)
    for size in [*range(2, 40)] * 5:
        scores, relevance = rng.normal(size=size).round(rng.integers(3)), rng.integers(4, size=size) * (size % 7 > 0)
        assert ndcg(scores, relevance) == pytest.approx(ndcg_score([relevance], [scores], k=10), abs=1e-12)


@pytest.mark.parametrize(("noise", "verdict"), [(0.01, "kept"), (1, "lost")])
def test_the_loss_of_ndcg_is_judged_by_query(noise, verdict):
    rng = np.random.default_rng(0)
    relevance = rng.integers(3, size=(500, 15))
    expected = (relevance + rng.normal(size=relevance.shape)).astype(np.float32)
    actual = (expected + rng.normal(0, noise, relevance.shape)).astype(np.float32)
    assessment, (before, after) = (
        rerank(actual, expected, relevance),
        (ndcg_score(relevance, s, k=10) for s in (expected, actual)),
    )
    quality = assessment.quality
    assert (quality.verdict, quality.measure, quality.samples, quality.unit) == (verdict, "ndcg_at_10", 500, "query")
    assert (assessment.metrics["ndcg_at_10"], quality.loss) == pytest.approx((after, 100 * (before - after)))
    same_top = (actual.argmax(axis=1) == expected.argmax(axis=1)).mean()
    assert assessment.metrics["top_hit_agreement_percent"] == pytest.approx(100 * same_top)


def test_without_labels_the_top_hit_is_judged_and_either_of_two_equal_ones_counts():
    assessment = rerank([[1, 2, 0], [1, 2, 0], [5, 0, 1], [0, 1, 5]], [[3, 3, 0], [3, 2, 0], [9, 1, 0], [1, 0, 9]])
    assert (assessment.quality.measure, assessment.metrics) == (
        "top_hit_agreement_percent",
        {"top_hit_agreement_percent": 75},
    )


def test_labels_that_run_the_wrong_way_never_give_kept():
    expected = np.random.default_rng(0).normal(size=(500, 5))
    assessment = rerank(expected * 1.1, expected, (-expected).argsort().argsort())  # The best passage has rank 0.
    assert (assessment.quality.verdict, assessment.quality.measure) == ("undecided", "top_hit_agreement_percent")
    assert "a higher label means a more relevant passage" in assessment.warnings[0]


@pytest.mark.parametrize(("similarity", "wanted"), [("cosine", 1), ("dot", 1 / np.log2(3)), ("euclidean", 1)])
def test_an_embedding_model_ranks_by_its_own_similarity(similarity, wanted):
    fields = {
        "kind": "embedding",
        "similarity": similarity,
        "queries": [Query(row=0, passages=[1, 2], relevance=[1, 0])],
    }
    scores = scores_of("vectors", [[1, 0], [1, 0.1], [5, 5]], **fields)
    assert assess(Spec(), scores, scores, "itself").metrics == {"ndcg_at_10": pytest.approx(wanted)}


def test_a_query_that_searches_all_passages_takes_the_unlisted_ones_for_irrelevant():
    queries = [Query(row=0, passages=[2], relevance=[1]), Query(row=1, passages=[3], relevance=[1])]
    scores = scores_of(
        "vectors", [[1, 0], [1, 0.2], [1, 0.1], [0, 1]], kind="embedding", queries=queries, corpus=[2, 3]
    )
    assert assess(Spec(), scores, scores, "itself").metrics["ndcg_at_10"] == pytest.approx((1 + 1 / np.log2(3)) / 2)
