"""Sentence embeddings: a paraphrase must be nearer than an unrelated sentence that shares more words."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from veribench.benchmarks.base.model_sources import describe_folder, folder_with_any, model_folder
from veribench.benchmarks.base.state import Arrays, State
from veribench.benchmarks.base.tokens import full_rows, text_settings
from veribench.benchmarks.samples.encoders import Encoder, TextEncoder
from veribench.benchmarks.samples.reference_libraries import Library, sentence_transformer
from veribench.benchmarks.workloads.preparation import CALIBRATION_ROWS
from veribench.benchmarks.workloads.task import Rerun, Task
from veribench.core.common.cache import content_digest
from veribench.core.common.files import digest
from veribench.core.common.notices import Caution
from veribench.core.harness import Validator
from veribench.core.schema.quality import DataSet
from veribench.utils.config import ModelInfo, texts
from veribench.utils.inputs.data_inputs import TOKENS

import numpy as np

STEPS = "modules.json"
INPUTS = list(TOKENS[:2])
SHORTEST_TO_CHECK = 16  # tokens; fewer would cut the sentences short


class Embedding(Task):
    fewest_rows = 12
    score_kind = "embedding"
    output_names = ("embedding",)
    open_axes = ("batch", "sequence")
    stand_ins = f"{CALIBRATION_ROWS} built-in sentences"

    def fetch(self, model: ModelInfo) -> State:
        folder = folder_with_any(model, self.spec, (STEPS,), ("tokenizer*",))
        listed = json.loads((folder / STEPS).read_bytes())[1:] if (folder / STEPS).is_file() else []
        steps = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
        parts = tuple(f"{path}/*" for kind, path in steps if kind in ("Pooling", "Dense"))
        folder = model_folder(model, self.spec, ("tokenizer*", *parts))
        state = describe_folder(folder, self.spec) | {"steps": steps, "input_origin": "guess"}
        files = (file for pattern in parts for file in folder.glob(pattern) if file.is_file())
        state["settings_digest"] = digest(state["settings_digest"], content_digest(files))
        state["text"] = text_settings(folder)
        if (most := state["text"]["most_tokens"]) and most < self.params["seq_len"]:
            state |= {"params": {"seq_len": most}, "input_origin": "preprocessor"}
        return state

    def build(self) -> Any:
        from veribench.benchmarks.models.sentence_models import SentenceModel

        return SentenceModel(Path(self.state["folder"]), self.state["steps"], self.state["text"], self.spec)

    def make_inputs(self, module: Any, rows: int) -> tuple[Arrays, State]:
        length = self.params["seq_len"]
        sentences = [sentence for triple in texts()["paraphrases"]["triples"] for sentence in triple]
        pairs = map(" ".join, itertools.permutations(sentences, 2))
        filled = [f"{text} " * (length // 6 + 1) for text in itertools.islice(itertools.chain(sentences, pairs), rows)]
        return full_rows(self.state["folder"], self.state["text"], filled, length, INPUTS), {}

    def raw_encoder(self) -> Encoder:
        return TextEncoder(self.state["folder"], self.state["text"], INPUTS)

    def open_library(self, device: str) -> Library:
        return sentence_transformer(self.state["folder"], device)

    def guesses(self, data: DataSet | None) -> Iterator[str]:
        if not self._pooling_is_known:
            yield (
                f"the model has no {STEPS} that tells how its tokens are pooled. Save it with sentence-transformers "
                "and the pooling that it was trained with, or give --use-case forward to judge every token's output"
            )

    @property
    def _pooling_is_known(self) -> bool:
        return any(kind == "Pooling" for kind, _ in self.state["steps"])

    def check(self, outputs: list[np.ndarray], v: Validator, rerun: Rerun) -> None:
        if self.params["seq_len"] < SHORTEST_TO_CHECK:
            return
        later = (rerun(first)[0].copy() for first in range(self.batch_size, self.fewest_rows, self.batch_size))
        vectors = np.concatenate([outputs[0].copy(), *later])[: self.fewest_rows].astype(np.float64)
        sentence, paraphrase, unrelated = (
            (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).reshape(-1, 3, vectors.shape[1]).swapaxes(0, 1)
        )
        near, far = (sentence * paraphrase).sum(1), (sentence * unrelated).sum(1)
        right = int((near > far).sum())
        detail = (
            f"the paraphrase is nearer in {right} of {len(near)}; mean cosines {near.mean():.2f} and {far.mean():.2f}"
        )
        v.expect("known_answer", right >= len(near) - 1, detail)

    def warnings(self) -> list[str]:
        if self._pooling_is_known:
            return []
        return [Caution.GUESSED_POOLING.saying(f"the model has no {STEPS} that tells it, so tokens are averaged")]
