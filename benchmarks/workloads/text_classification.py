"""Text classification: a sentiment model must rate a glowing review as positive, and a damning one as negative."""

import random
import re
from typing import Any, ClassVar

from veribench.benchmarks.base.model_sources import describe_folder, model_folder
from veribench.benchmarks.base.state import Arrays, State, TextSettings
from veribench.benchmarks.base.tokens import text_settings, tokenize_to_length
from veribench.benchmarks.samples.encoders import Encoder, TextEncoder
from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.reference_libraries import (
    LibraryModel,
    load_sentence_transformers,
    load_transformers_text_model,
)
from veribench.benchmarks.task import Rerun, Task
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.export import TaskExport
from veribench.benchmarks.task.model import CALIBRATION_ROWS
from veribench.core.common.errors import SkipModel
from veribench.core.harness import Validator
from veribench.core.schema.scores import ScoreKind
from veribench.utils.config import ModelInfo, texts
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

POSITIVE, NEGATIVE = SENTIMENTS = ("glowing", "damning")  # these also name the built-in reviews and the checks


def sentiment_of_label(label: str) -> str | None:
    """Return the sentiment that a class name stands for, or None if it is neutral or says nothing, as LABEL_1."""
    if stars := re.match(r"([1-5]) stars?", label):
        return {"1": NEGATIVE, "2": NEGATIVE, "4": POSITIVE, "5": POSITIVE}.get(stars[1])
    if word := re.search(r"\b(pos|neg)(itive|ative)?\b", label.lower()):
        return POSITIVE if word[1] == "pos" else NEGATIVE
    return None


def input_names(settings: TextSettings) -> list[str]:
    """Return the names of a sequence classifier's inputs, in order."""
    return list(TOKENS if settings["has_token_types"] else TOKENS[:2])


class SentimentData(TaskData):
    """Scores a text classifier by its accuracy on texts, or on pairs of texts."""

    score_kind: ClassVar[ScoreKind] = "classes"

    def raw_encoder(self) -> Encoder:
        state = self.task.state
        return TextEncoder(state["folder"], state["text"], input_names(state["text"]))

    def encoder(self, samples: Samples) -> Encoder:
        if self.task.state["text"]["cross_encoder_activation"] and not samples.data.has_pairs:
            raise SkipModel(
                f"it is a cross-encoder, which scores pairs of texts, and {samples.data.name} holds none. "
                "Name them with --columns text=NAME text_pair=NAME"
            )
        return self.raw_encoder()

    def load_library_model(self, device: str) -> LibraryModel:
        from transformers import AutoModelForSequenceClassification

        folder, settings = self.task.state["folder"], self.task.state["text"]
        if settings["cross_encoder_activation"]:
            predict = load_sentence_transformers("CrossEncoder", folder, device).predict
            return LibraryModel("CrossEncoder.predict", lambda pair: [predict([pair], show_progress_bar=False).ravel()])
        return load_transformers_text_model(
            AutoModelForSequenceClassification, folder, device, settings["most_tokens"], only_logits=True
        )


class SentimentExport(TaskExport):
    """Exports a text classifier with its tokenizer."""

    def names_of_outputs(self, count: int) -> list[str]:
        return ["logits" if self.task.state["text"]["cross_encoder_activation"] in (None, "Identity") else "scores"]


class Sentiment(Task):
    """A transformers sequence classifier or cross-encoder. Only one that rates sentiment has a known answer."""

    min_rows = 2
    dynamic_axes = ("batch", "sequence")
    default_inputs_description = f"{CALIBRATION_ROWS} built-in reviews"
    data_class = SentimentData
    export_class = SentimentExport

    def fetch(self, model: ModelInfo) -> State:
        folder = model_folder(model, self.spec, ("tokenizer*",))
        return describe_folder(folder, self.spec) | {"input_origin": "guess", "text": text_settings(folder)}

    def build(self) -> Any:
        from veribench.benchmarks.models.hugging_face import LogitsWrapper, load_transformers_model

        from transformers import AutoModelForSequenceClassification

        model, settings = (
            load_transformers_model(AutoModelForSequenceClassification, self.state["folder"], self.spec),
            self.state["text"],
        )
        model.config.pad_token_id = settings["pad_token_id"]  # A decoder without one refuses a batch of several rows.
        return LogitsWrapper(model, input_names(settings), settings["cross_encoder_activation"])

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        length, settings, rng = self.params["seq_len"], self.state["text"], random.Random(0)
        sentences = texts()["reviews"]
        reviews = [" ".join(rng.choices(sentences[SENTIMENTS[row % 2]], k=length // 4 + 1)) for row in range(rows)]
        labels = [label for _, label in sorted(module.model.config.id2label.items())]
        return tokenize_to_length(self.state["folder"], settings, reviews, length, input_names(settings)), {
            "labels": labels
        }

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        labels = self.state["labels"]
        if not set(SENTIMENTS) <= {sentiment_of_label(label) for label in labels}:
            return  # It classifies something else, and is judged by parity alone.
        logits = outputs[0]
        rows = [logits[0], logits[1] if len(logits) > 1 else rerun(1)[0][0]]
        for sentiment, row in zip(SENTIMENTS, rows, strict=True):
            label = labels[int(row.argmax())]
            v.expect(f"{sentiment}_review", sentiment_of_label(label) == sentiment, f"rated {label}")
