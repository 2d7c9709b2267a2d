"""Reranking: a cross-encoder must score the passage that answers a query above others that share its words."""

import itertools

from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.base.tokens import tokenize_to_length
from veribench.benchmarks.task import Rerun
from veribench.benchmarks.task.model import CALIBRATION_ROWS
from veribench.benchmarks.workloads.text_classification import Sentiment, SentimentData, input_names
from veribench.core.harness import Validator
from veribench.utils.config import ModelInfo, texts

import numpy as np

QUERIES = 6
PASSAGES = 3  # for each query, of which the first answers it
MIN_TOKENS_TO_CHECK = 32  # fewer would truncate the passages of the known answer


class RerankingData(SentimentData):
    """Scores a cross-encoder by its ranking of each query's passages, against `CrossEncoder.predict`."""

    score_kind = "reranking"


class Reranking(Sentiment):
    """A transformers sequence classifier that scores a query and a passage together, as `CrossEncoder` runs it."""

    min_rows = QUERIES * PASSAGES
    default_inputs_description = f"{CALIBRATION_ROWS} built-in queries with passages"
    data_class = RerankingData

    def fetch(self, model: ModelInfo) -> State:
        state = super().fetch(model)
        default = "Identity" if model.classes else "Sigmoid"  # what CrossEncoder applies to two scores, or to one
        state["text"]["cross_encoder_activation"] = state["text"]["cross_encoder_activation"] or default
        return state

    def make_inputs(self, module: object, rows: int) -> tuple[Arrays, State]:
        length, settings, cases = self.params["seq_len"], self.state["text"], texts()["reranking"]
        own_pairs = ((query, passage) for query, passages in cases.items() for passage in passages)
        passages = list(itertools.chain(*cases.values()))
        other_pairs = (
            (query, f"{first} {second}")
            for (first, second), query in zip(itertools.permutations(passages, 2), itertools.cycle(cases))
        )
        chosen = itertools.islice(itertools.chain(own_pairs, other_pairs), rows)
        pairs = [(query, f"{passage} " * (length // 8 + 1)) for query, passage in chosen]
        return tokenize_to_length(self.state["folder"], settings, pairs, length, input_names(settings)), {}

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        if self.params["seq_len"] < MIN_TOKENS_TO_CHECK:
            return
        later = (rerun(first)[0].copy() for first in range(self.batch_size, self.min_rows, self.batch_size))
        rows = np.concatenate([outputs[0].copy(), *later])[: self.min_rows].astype(np.float64)
        scores = (rows[:, 0] if rows.shape[1] == 1 else rows[:, 1] - rows[:, 0]).reshape(QUERIES, PASSAGES)
        correct = int((scores[:, 0] > scores[:, 1:].max(axis=1)).sum())
        detail = f"the passage that answers the query scores highest in {correct} of {QUERIES}"
        v.expect("known_answer", correct >= QUERIES - 1, detail)
