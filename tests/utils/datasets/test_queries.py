"""Tables of queries and passages: their columns, their draw, and the labels that planning refuses."""

from collections import Counter

from veribench.benchmarks.samples.loading import load_samples
from veribench.benchmarks.samples.queries import as_separate_texts
from veribench.core.common.errors import UsageError

import pytest

from helpers import MINILM, plan
from labelled_data import drawn, save_table

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
HEADER = ["query", "passage", "relevance"]
ROWS = [(f"query {n % 30}", f"passage {n}", n % 4) for n in range(210)]


def planned(flags, rows=ROWS, header=HEADER):
    save_table("q.csv", rows, header)
    (cell,) = plan(f"--data q.csv --framework pytorch --batch_size 1 {flags}").cells
    return cell


def test_queries_are_drawn_whole_and_apart_from_those_that_calibrate():
    save_table("q.csv", ROWS, HEADER)
    (data, rows), (_, held_out) = drawn("q.csv", 190), drawn("q.csv", 20, held_out=True)
    assert (data.samples, set(Counter(row.text for row in rows).values())) == (189, {7})
    assert not {row.text for row in rows} & {row.text for row in held_out}
    assert drawn("q.csv", data.samples)[0] == data


def test_a_table_of_queries_chooses_reranking_by_its_names_or_by_the_users():
    cell = planned(f"--model {RERANKER}")
    assert (cell.spec.use_case, cell.spec.data.target) == ("reranking", "label")
    assert cell.data_notes[1] == "They hold 30 queries, and each ranks its own passages."
    named = planned(f"--model {RERANKER} --columns query=q passage=answer label=grade", header=["q", "answer", "grade"])
    assert (named.spec.use_case, named.spec.data.digest) == ("reranking", cell.spec.data.digest)
    assert (
        planned(f"--model {RERANKER}", header=["sentence1", "sentence2", "label"]).spec.use_case
        == "text_classification"
    )


def test_an_embedding_model_searches_all_passages_if_only_the_right_ones_are_listed():
    assert (
        "each ranks all their passages" in planned(f"--model {MINILM}", [(q, p, 1) for q, p, _ in ROWS]).data_notes[1]
    )


def test_queries_whose_candidates_are_all_irrelevant_still_list_candidates():
    rows = [(query, passage, int(number == 0)) for number, (query, passage, _) in enumerate(ROWS)]
    cell = planned(f"--model {MINILM}", rows)
    assert "each ranks its own passages" in cell.data_notes[1]
    assert not as_separate_texts(load_samples(cell.spec.data), "", "").corpus


@pytest.mark.parametrize(
    ("flags", "rows", "header", "cause"),
    [
        (RERANKER, [*ROWS, ("q", "p", "high")], HEADER, r"the relevance label 'high' in .*q\.csv is no number"),
        (MINILM, [*ROWS, ("q", "p", -1)], HEADER, r"the relevance label '-1' in .*q\.csv is negative"),
        (RERANKER, [(q, p, 0) for q, p, _ in ROWS], HEADER, r"every relevance label in .*q\.csv is 0"),
        (RERANKER, ROWS[:30], HEADER, r"no query in .*q\.csv has two passages of different relevance"),
        (RERANKER, ROWS, ["query", "passage", "score"], "Add --columns label=score"),
        (f"{RERANKER} --use-case reranking", ROWS, ["text1", "text2", "label"], "--columns query=text1 passage=text2"),
        (MINILM, ROWS, ["text1", "text2", "label"], "or --columns query=text1 passage=text2 to rank"),
        (f"{MINILM} --use-case reranking", ROWS, HEADER, "is a BertModel, and reranking needs"),
    ],
)
def test_a_table_that_cannot_be_ranked_gets_its_cause(flags, rows, header, cause):
    with pytest.raises(UsageError, match=cause):
        planned(f"--model {flags}", rows, header)
