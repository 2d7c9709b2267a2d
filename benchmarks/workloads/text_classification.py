"""Sentiment: a glowing review must come out positive, and a damning one negative."""

import random
import re
from typing import Any

from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.base.tokens import full_rows, text_settings
from veribench.benchmarks.samples.drawn import Samples
from veribench.benchmarks.samples.encoders import Encoder, TextEncoder
from veribench.benchmarks.samples.reference_libraries import Library, cross_encoder, transformers_text
from veribench.benchmarks.workloads.preparation import CALIBRATION_ROWS
from veribench.benchmarks.workloads.task import Rerun, Task
from veribench.core.common.errors import Unavailable
from veribench.core.harness import Validator
from veribench.utils.config import ModelInfo, texts
from veribench.utils.inputs.data_inputs import TOKENS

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
    open_axes = ("batch", "sequence")
    stand_ins = f"{CALIBRATION_ROWS} built-in reviews"

    def fetch(self, model: ModelInfo) -> State:
        folder = model_folder(model, self.spec, ("tokenizer*",))
        return describe_folder(folder, self.spec) | {"input_origin": "guess", "text": text_settings(folder)}

    def build(self) -> Any:
        from veribench.benchmarks.models.hugging_face import Logits, load

        from transformers import AutoModelForSequenceClassification

        model, text = load(AutoModelForSequenceClassification, self.state["folder"], self.spec), self.state["text"]
        model.config.pad_token_id = text["pad_token_id"]  # a decoder without one refuses any batch of several rows
        return Logits(model, self._input_names, text["cross_encoder_activation"])

    def names_of_outputs(self, count: int) -> list[str]:
        return ["logits" if self.state["text"]["cross_encoder_activation"] in (None, "Identity") else "scores"]

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        length, rng = self.params["seq_len"], random.Random(0)
        reviews = [" ".join(rng.choices(texts()["reviews"][MOODS[row % 2]], k=length // 4 + 1)) for row in range(rows)]
        labels = [label for _, label in sorted(module.model.config.id2label.items())]
        return full_rows(self.state["folder"], self.state["text"], reviews, length, self._input_names), {
            "labels": labels
        }

    @property
    def _input_names(self) -> list[str]:
        return list(TOKENS if self.state["text"]["has_token_types"] else TOKENS[:2])

    def raw_encoder(self) -> Encoder:
        return TextEncoder(self.state["folder"], self.state["text"], self._input_names)

    def encoder(self, samples: Samples) -> Encoder:
        if self.state["text"]["cross_encoder_activation"] and not samples.data.has_pairs:
            raise Unavailable(
                f"it is a cross-encoder, which scores pairs of texts, and {samples.data.name} holds none. "
                "Name them with --columns text=NAME text_pair=NAME"
            )
        return self.raw_encoder()

    def open_library(self, device: str) -> Library:
        from transformers import AutoModelForSequenceClassification

        folder, text = self.state["folder"], self.state["text"]
        if text["cross_encoder_activation"]:
            return cross_encoder(folder, device)
        return transformers_text(
            AutoModelForSequenceClassification, folder, device, text["most_tokens"], only_logits=True
        )

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        labels = self.state["labels"]
        if not set(MOODS) <= {polarity(label, labels) for label in labels}:
            return  # it classifies something else, and is judged by parity alone
        logits = outputs[0]
        for mood, row in zip(MOODS, [logits[0], logits[1] if len(logits) > 1 else rerun(1)[0][0]], strict=True):
            label = labels[int(row.argmax())]
            v.expect(f"{mood}_review", polarity(label, labels) == mood, f"rated {label}")
