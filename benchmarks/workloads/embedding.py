"""Sentence embeddings: a paraphrase must be nearer than an unrelated sentence that shares more words."""

import itertools
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_folder, model_folder, model_folder_with_optional
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.base.tokens import SENTENCE_SETTINGS, read_settings_file, text_settings, tokenize_to_length
from veribench.benchmarks.samples.encoders import Encoder, TextEncoder
from veribench.benchmarks.samples.loading import Samples
from veribench.benchmarks.samples.queries import as_separate_texts
from veribench.benchmarks.samples.reference_libraries import LibraryModel, load_sentence_transformers
from veribench.benchmarks.task import Rerun, Task
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.export import TaskExport
from veribench.benchmarks.task.model import CALIBRATION_ROWS
from veribench.benchmarks.task.usage import ExportTarget, Usage
from veribench.core.common.cache import content_digest
from veribench.core.common.files import digest
from veribench.core.common.notices import WarningKind
from veribench.core.harness import Validator
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import Similarity
from veribench.utils.config import ModelInfo, texts
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

MODULES_FILE = "modules.json"  # sentence-transformers lists a model's steps there
INPUT_NAMES = list(TOKENS[:2])
PASSAGE_PROMPT_NAMES = ("document", "passage", "corpus")  # sentence-transformers takes the first that a model has
MIN_TOKENS_TO_CHECK = 16  # fewer would truncate the sentences of the known answer


class EmbeddingData(TaskData):
    """Scores an embedding model on texts or on queries and passages, against `SentenceTransformer.encode`."""

    score_kind = "embedding"

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return read_settings_file(Path(self.task.state["folder"], SENTENCE_SETTINGS[1]))

    @property
    def similarity(self) -> Similarity:
        name: Similarity = self._settings.get("similarity_fn_name") or "cosine"
        return "dot" if str(name) == "dot_product" else name

    @property
    def search_prompts(self) -> tuple[str, str]:
        """Return the texts that `encode_query` puts before a query, and `encode_document` before a passage."""
        prompts, default = self._settings.get("prompts") or {}, self.task.state["text"]["prompt"]
        passage = next((prompts[name] for name in PASSAGE_PROMPT_NAMES if name in prompts), default)
        return prompts.get("query", default) or "", passage or ""

    @property
    def can_apply_search_prompts(self) -> bool:
        """Return whether those prompts are the default one, or can simply be put before the texts.

        They cannot if the model also has a default prompt, or leaves a prompt's tokens out of its pooling.
        """
        state = self.task.state
        if set(self.search_prompts) == {state["text"]["prompt"]}:
            return True
        poolings = (Path(state["folder"], path, "config.json") for kind, path in state["steps"] if kind == "Pooling")
        return not state["text"]["prompt"] and all(
            read_settings_file(file).get("include_prompt", True) for file in poolings
        )

    @property
    def added_prompts(self) -> tuple[str, str]:
        """Return the search prompts, unless the tokenizer already gets them as the default prompt."""
        return ("", "") if self.task.state["text"]["prompt"] else self.search_prompts

    def load_samples(self, data: DataSet) -> Samples:
        samples = super().load_samples(data)
        return as_separate_texts(samples, *self.added_prompts) if data.has_queries else samples

    def raw_encoder(self) -> Encoder:
        return TextEncoder(self.task.state["folder"], self.task.state["text"], INPUT_NAMES)

    def load_library_model(self, device: str) -> LibraryModel:
        model = load_sentence_transformers("SentenceTransformer", self.task.state["folder"], device)
        return LibraryModel(
            "SentenceTransformer.encode", lambda text: [model.encode([text], show_progress_bar=False)[0]]
        )


class EmbeddingExport(TaskExport):
    """Exports an embedding model with its tokenizer."""

    output_names = ("embedding",)
    accepts_text_pairs = False
    data: EmbeddingData

    def write_usage(self, target: ExportTarget) -> Usage | None:
        usage, (query, passage) = super().write_usage(target), self.data.added_prompts
        if usage and (query or passage):
            usage.notes.append(f"For search, put {query!r} before each query and {passage!r} before each passage.")
        return usage


class Embedding(Task):
    """A sentence-transformers model, with the pooling and the other steps that its own files list."""

    min_rows = 12  # four triples of a sentence, its paraphrase and an unrelated sentence
    dynamic_axes = ("batch", "sequence")
    default_inputs_description = f"{CALIBRATION_ROWS} built-in sentences"
    data_class = EmbeddingData
    export_class = EmbeddingExport

    def fetch(self, model: ModelInfo) -> State:
        listing = model_folder_with_optional(model, self.spec, (MODULES_FILE,), ("tokenizer*",)) / MODULES_FILE
        modules = json.loads(listing.read_bytes())[1:] if listing.is_file() else []
        steps = [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
        patterns = tuple(f"{path}/*" for kind, path in steps if kind in ("Pooling", "Dense"))
        folder = model_folder(model, self.spec, ("tokenizer*", *patterns))
        state = describe_folder(folder, self.spec) | {"steps": steps, "input_origin": "guess"}
        files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
        state["settings_digest"] = digest(state["settings_digest"], content_digest(files))
        state["text"] = text_settings(folder)
        max_tokens = state["text"]["most_tokens"]
        if max_tokens and max_tokens < self.params["seq_len"]:
            state |= {"params": {"seq_len": max_tokens}, "input_origin": "preprocessor"}
        return state

    def build(self) -> Any:
        from veribench.benchmarks.models.sentence_models import SentenceModel

        return SentenceModel(Path(self.state["folder"]), self.state["steps"], self.state["text"], self.spec)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        length = self.params["seq_len"]
        sentences = [sentence for triple in texts()["paraphrases"]["triples"] for sentence in triple]
        pairs = map(" ".join, itertools.permutations(sentences, 2))
        distinct = itertools.islice(itertools.chain(sentences, pairs), rows)
        repeated = [f"{text} " * (length // 6 + 1) for text in distinct]
        return tokenize_to_length(self.state["folder"], self.state["text"], repeated, length, INPUT_NAMES), {}

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        if self.params["seq_len"] < MIN_TOKENS_TO_CHECK:
            return
        later = (rerun(first)[0].copy() for first in range(self.batch_size, self.min_rows, self.batch_size))
        vectors = np.concatenate([outputs[0].copy(), *later])[: self.min_rows].astype(np.float64)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        sentence, paraphrase, unrelated = vectors[0::3], vectors[1::3], vectors[2::3]
        near, far = (sentence * paraphrase).sum(1), (sentence * unrelated).sum(1)
        correct = int((near > far).sum())
        detail = (
            f"the paraphrase is nearer in {correct} of {len(near)}; mean cosines {near.mean():.2f} and {far.mean():.2f}"
        )
        v.expect("known_answer", correct >= len(near) - 1, detail)

    def unverified_assumptions(self, data: DataSet | None) -> Iterator[str]:
        if not self._is_pooling_known:
            yield (
                f"the model has no {MODULES_FILE} that tells how its tokens are pooled. Save it with "
                "sentence-transformers and the pooling that it was trained with, or give --use-case forward to judge "
                "every token's output"
            )
        if data and data.has_queries and not EmbeddingData(self).can_apply_search_prompts:
            yield (
                "Veribench cannot apply this model's prompts for queries and passages. "
                "To judge its vectors alone, give --columns text=NAME text_pair="
            )

    def warnings(self) -> list[str]:
        if self._is_pooling_known:
            return []
        detail = f"the model has no {MODULES_FILE} that names its pooling, so tokens are averaged"
        return [WarningKind.GUESSED_POOLING.message(detail)]

    @property
    def _is_pooling_known(self) -> bool:
        return any(kind == "Pooling" for kind, _ in self.state["steps"])
