"""A model as its own library runs it, from a raw sample to the answer.

Quality and exports are compared with this. It shares no wrapper and no preprocessing with the rest of Veribench,
so that it shows their mistakes.
"""

import importlib.util
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from veribench.benchmarks.samples.encoders import Sample
from veribench.core.analysis.quality.row_errors import RowErrors
from veribench.core.common.errors import SkipModel
from veribench.core.worker.arrays import arrays
from veribench.utils.models.hub_files import loading_options

import numpy as np

Answer = list[np.ndarray]  # the outputs for one sample, without a batch axis


@dataclass(frozen=True)
class LibraryModel:
    """One model, loaded by its library in fp32."""

    name: str  # the name of the call, for messages and the model card
    answer: Callable[[Sample], Answer]


def errors_by_sample(actual: Sequence[Answer], expected: Sequence[Answer]) -> np.ndarray:
    """Return the relative error of each sample's worst output. Outputs that differ in number or size have 1."""
    errors = RowErrors()
    for answer, reference in zip(actual, expected, strict=True):
        errors.add(answer if len(answer) == len(reference) else [np.zeros(0)] * len(reference), reference, {})
    return errors.by_row()


def load_sentence_transformers(class_name: str, folder: str, device: str) -> Any:
    """Load the model in fp32 with that class of sentence-transformers. Raise SkipModel if it is not installed."""
    if not importlib.util.find_spec("sentence_transformers"):
        raise SkipModel(
            "its answers are checked against sentence-transformers, which is not installed. "
            "Run `pip install sentence-transformers`"
        )
    import sentence_transformers
    import torch

    options = {"dtype": torch.float32, **loading_options(folder)}
    return getattr(sentence_transformers, class_name)(
        folder, device=device, model_kwargs=options, local_files_only=True
    )


def load_transformers_text_model(
    model_class: Any, folder: str, device: str, max_tokens: int | None, only_logits: bool
) -> LibraryModel:
    """Load a text model with `model_class` and its tokenizer. Texts are truncated at `max_tokens`, its limit."""
    from transformers import AutoTokenizer

    tokenizer, call = (
        AutoTokenizer.from_pretrained(folder),
        _transformers_model(model_class, folder, device, only_logits),
    )

    def answer(text: Sample) -> Answer:
        texts = text if isinstance(text, tuple) else (text,)
        return call(tokenizer(*texts, truncation=bool(max_tokens), max_length=max_tokens, return_tensors="pt"))

    return LibraryModel("transformers' tokenizer and model", answer)


def load_transformers_image_model(model_class: Any, folder: str, device: str, only_logits: bool) -> LibraryModel:
    """Load an image model with `model_class` and its image processor."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder)
    call = _transformers_model(model_class, folder, device, only_logits)
    return LibraryModel(
        "transformers' image processor and model", lambda image: call(processor(image, return_tensors="pt"))
    )


def _transformers_model(model_class: Any, folder: str, device: str, only_logits: bool) -> Callable[[Any], Answer]:
    """Load the model, and return the function from one sample's preprocessed inputs to its answer."""
    import torch

    model = model_class.from_pretrained(folder, dtype=torch.float32, **loading_options(folder)).to(device).eval()
    settings = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    @torch.no_grad()
    def call(inputs: Any) -> Answer:
        output = model(**inputs.to(device), **settings)
        outputs = arrays(output.logits if only_logits else output)
        return [np.asarray(array[0]) if array.shape[:1] == (1,) else array for array in outputs]

    return call
