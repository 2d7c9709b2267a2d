"""Arranges a table of queries and passages as a model scores it: pair by pair, or text by text."""

from collections import defaultdict
from dataclasses import replace

from veribench.benchmarks.samples.loading import Samples
from veribench.core.common.errors import PlanningError, SkipModel
from veribench.core.schema.scores import Query
from veribench.utils.datasets.relevance import lists_candidates, parse_relevance
from veribench.utils.datasets.rows import Row


def queries_of_pairs(samples: Samples) -> list[Query]:
    """Return each query with the numbers of its rows. Raise SkipModel if a label is no relevance."""
    by_query = defaultdict[str | None, list[int]](list)
    for number, row in enumerate(samples.rows):
        by_query[row.text].append(number)
    try:
        grades = {label: parse_relevance(label, samples.data.path) for label in samples.labels.names}
    except PlanningError as error:
        raise SkipModel(str(error).removesuffix(".")) from error
    return [
        Query(passages=rows, relevance=[grades[samples.rows[row].answer or ""] for row in rows] if grades else None)
        for rows in by_query.values()
    ]


def as_separate_texts(samples: Samples, query_prompt: str, passage_prompt: str) -> Samples:
    """Return samples with a row for each distinct query and passage after its prompt, and the queries over those rows.

    If the table holds only the right passages for its queries, each query searches them all.
    """
    rows: dict[str, Row] = {}
    for pair in samples.rows:
        for place, text in enumerate([f"{query_prompt}{pair.text}", f"{passage_prompt}{pair.text_pair}"]):
            order = 2 * pair.order + place
            if text not in rows or order < rows[text].order:
                rows[text] = Row(pair.name, text=text, order=order)
    numbers, queries = {text: number for number, text in enumerate(rows)}, []
    for query in queries_of_pairs(samples):
        pairs = [samples.rows[row] for row in query.passages]
        passages = [numbers[f"{passage_prompt}{pair.text_pair}"] for pair in pairs]
        queries.append(
            Query(row=numbers[f"{query_prompt}{pairs[0].text}"], passages=passages, relevance=query.relevance)
        )
    has_a_choice = lists_candidates([query.relevance or [None] * len(set(query.passages)) for query in queries])
    corpus = [] if has_a_choice else sorted({row for query in queries for row in query.passages})
    return replace(samples, rows=list(rows.values()), queries=queries, corpus=corpus)
