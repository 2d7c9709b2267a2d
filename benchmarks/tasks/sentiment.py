"""Sentiment: a glowing review must come out positive, and a damning one negative."""

import random
import re
from typing import Any

from veribench.benchmarks.scoring.encoders import Encoder, TextEncoder
from veribench.benchmarks.scoring.samples import Samples
from veribench.benchmarks.tasks.preparation import CALIBRATION_ROWS
from veribench.benchmarks.tasks.sources import describe_folder, model_folder
from veribench.benchmarks.tasks.state import Arrays, State
from veribench.benchmarks.tasks.task import Rerun, Task
from veribench.benchmarks.tasks.tokens import INPUTS, full_rows, longest_input
from veribench.core.harness import Validator
from veribench.utils.config import ModelInfo, texts

import numpy as np

MOODS = ("glowing", "damning")


def polarity(label: str, labels: list[str]) -> str | None:
    """The mood that a label stands for. None if it is neutral, no sentiment at all, or as mute as LABEL_1."""
    if stars := re.match(r"([1-5]) stars?", label):
        return None if stars[1] == "3" else MOODS[int(stars[1]) < 3]
    found = re.search(r"\b(pos|neg)(itive|ative)?\b", label.lower())
    return MOODS[found[1] == "neg"] if found else None


class Sentiment(Task):
    fewest_rows = 2
    score_kind = "classes"
    output_names = ("logits",)
    open_axes = ("batch", "sequence")
    stand_ins = f"{CALIBRATION_ROWS} built-in reviews"

    def fetch(self, model: ModelInfo) -> State:
        return describe_folder(model_folder(model, self.spec, ("tokenizer*",)), self.spec) | {"input_origin": "guess"}

    def build(self) -> Any:
        from veribench.benchmarks.tasks.hugging_face import Logits, load

        from transformers import AutoModelForSequenceClassification

        return Logits(load(AutoModelForSequenceClassification, self.state["folder"], self.spec), INPUTS)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        from transformers import AutoTokenizer

        length, config, rng = self.params["seq_len"], module.model.config, random.Random(0)
        tokenizer = AutoTokenizer.from_pretrained(self.state["folder"])
        reviews = [" ".join(rng.choices(texts()["reviews"][MOODS[row % 2]], k=length // 4 + 1)) for row in range(rows)]
        labels = [label for _, label in sorted(config.id2label.items())]
        return full_rows(tokenizer, reviews, length, longest_input(tokenizer, config)), {"labels": labels}

    def encoder(self, samples: Samples, padded: bool) -> Encoder:
        return TextEncoder(samples, self.state["folder"], INPUTS, self.params["seq_len"], padded)

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        labels = self.state["labels"]
        if not set(MOODS) <= {polarity(label, labels) for label in labels}:
            return  # it classifies something else, and is judged by parity alone
        logits = outputs[0]
        for mood, row in zip(MOODS, [logits[0], logits[1] if len(logits) > 1 else rerun(1)[0][0]], strict=True):
            label = labels[int(row.argmax())]
            v.expect(f"{mood}_review", polarity(label, labels) == mood, f"rated {label}")
