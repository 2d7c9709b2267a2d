"""Checks a model card's lines from raw samples to the answer, against the model as its own library runs it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from veribench.benchmarks.base.outputs import split_by_sample
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.export.usage_code import UsageCheck
from veribench.benchmarks.quality.dataset_scoring import make_predictor
from veribench.benchmarks.samples.encoders import Encoder, Sample, TextEncoder, read_batches
from veribench.benchmarks.samples.reference_libraries import Answer, LibraryModel, errors_by_sample
from veribench.benchmarks.task import Task
from veribench.benchmarks.task.parity import parity_bound
from veribench.benchmarks.task.usage import Usage
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.precision import PRECISIONS
from veribench.utils.config import texts
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.models.downloads import reference_photo

import numpy as np

USER_SAMPLES = 3  # the number of the user's samples that are checked
MAX_TEXT_TOKENS = 1024  # the long text exceeds the model's limit, unless that is higher than this


@dataclass(frozen=True)
class RawBatch:
    """One batch of raw samples."""

    name: str  # for messages and the model card
    samples: list[Sample]


class RawSampleCheck:
    """The check of an export on raw texts or images.

    Run its `usage_checks` after the model card's lines in a fresh process, and give the results to `judge`.
    """

    def __init__(self, task: Task, usage: Usage, encoder: Encoder) -> None:
        self._task = task
        self._usage = usage
        self._encoder = encoder
        self._cases = list(self._text_cases(encoder) if isinstance(encoder, TextEncoder) else self._image_cases())
        self._cases += self._user_cases()

    @property
    def usage_checks(self) -> list[UsageCheck]:
        """Return a check for each case. Its result is the model's inputs, its outputs, and the final answers."""
        results = f"[inputs, outputs, {self._usage.answers}]"
        return [UsageCheck(self._variables(case), self._usage.steps, results) for case in self._cases]

    def judge(self, results: list[Any], scored_model: Infer) -> list[str]:
        """Raise Failure if the export disagrees. Return what was checked, in sentences. Call it in the export's folder.

        A lossy model is not near enough to its library to show a small mistake. So its lines must give the library's
        answers around the original model, and its file must give the outputs of the model that was scored.
        """
        task, library = self._task, self._task.data.library() or self._original_as_library()
        expected = [[task.data.as_deployed(library.answer(sample)) for sample in case.samples] for case in self._cases]
        names = ", ".join(dict.fromkeys(case.name for case in self._cases))
        bound, against = task.spec.parity_bound or PRECISIONS["fp32"].parity_bound, f"against {library.name}"
        if not task.is_lossy:
            error = self._check_answers([answers for _, _, answers in results], expected, bound, against)
            return [f"From raw samples to the answer, its relative error {against} is {error:.2g}, on: {names}."]
        error = self._check_answers(
            list(self._run_lines_with(task.reference.load_original())), expected, bound, against
        )
        return [
            f"Around the original model, these lines have a relative error of {error:.2g} {against}, on: {names}.",
            self._check_lossy_outputs(results, scored_model),
        ]

    def _check_lossy_outputs(self, results: list[Any], scored_model: Infer) -> str:
        """Compare the exported model's outputs with the scored model's, and return the sentence that says so."""
        task = self._task
        try:
            expected = [self._at_timed_batch_size(scored_model)(inputs) for inputs, _, _ in results]
            against = "against the model that was measured"
        except Skip:  # It was exported again for these shapes, and only the original takes them too.
            original = self._at_timed_batch_size(task.reference.load_original())
            expected = [original(inputs) for inputs, _, _ in results]
            against = "against the model in fp32"
        actual = [task.parity_outputs(outputs) for _, outputs, _ in results]
        errors = errors_by_sample(actual, list(map(task.parity_outputs, expected)))
        _require_within(errors, [case.name for case in self._cases], parity_bound(task), against)
        return f"On those, its relative error {against} is {errors.max():.2g}."

    def _check_answers(
        self, batches: list[list[np.ndarray]], expected: list[list[Answer]], bound: float, against: str
    ) -> float:
        """Return the worst relative error of any sample's answer. Raise Failure if it is above the bound."""
        actual, names = [], []
        for case, outputs, case_expected in zip(self._cases, batches, expected, strict=True):
            rows = split_by_sample(
                outputs, len(outputs[0]) if self._task.has_independent_rows else self._usage.fixed_batch_size or 1
            )
            actual += [self._without_padding(*pair) for pair in zip(rows, case_expected, strict=False)]
            names += [case.name] * len(case_expected)
        errors = errors_by_sample(actual, list(itertools.chain(*expected)))
        _require_within(errors, names, bound, against)
        return float(errors.max())

    def _without_padding(self, actual: Answer, expected: Answer) -> Answer:
        """Return the answer cut to the expected shape. A graph with a fixed length also has outputs for padding."""
        if self._task.has_variable_length or self._usage.input_kind == "image" or len(actual) != len(expected):
            return actual
        return [a[tuple(map(slice, b.shape))] if a.ndim == b.ndim else a for a, b in zip(actual, expected, strict=True)]

    def _run_lines_with(self, infer: Infer) -> Iterator[list[np.ndarray]]:
        """Run the model card's steps in this process around another model, and yield each case's answers."""
        namespace: dict[str, Any] = {"run": self._at_timed_batch_size(infer)}
        exec("\n".join(self._usage.setup), namespace)
        for case in self._cases:
            namespace |= self._variables(case)
            exec("\n".join(self._usage.steps), namespace)
            yield eval(self._usage.answers, namespace)

    def _at_timed_batch_size(self, infer: Infer) -> Infer:
        """Wrap `infer` to repeat one sample to the timed batch size, where the user's model may take no other."""
        size = self._task.batch_size
        if self._task.has_independent_rows or self._usage.fixed_batch_size:
            return lambda inputs: [output.copy() for output in infer(dict(inputs))]

        def infer_repeated(inputs: Arrays) -> list[np.ndarray]:
            outputs = infer({name: rows.repeat(size, 0) for name, rows in inputs.items()})
            return [output[:1].copy() if output.shape[:1] == (size,) else output.copy() for output in outputs]

        return infer_repeated

    def _original_as_library(self) -> LibraryModel:
        """Return the original model with the task's own preprocessing, for a model that has no separate library."""
        task = self._task
        original, postprocess = task.reference.load_original(), task.postprocessor() or list

        def infer(inputs: Arrays) -> list[np.ndarray]:
            return [np.asarray(output) for output in postprocess(original(inputs))]

        def padded_length(longest: int) -> int:
            return longest if task.has_variable_length else int(task.inputs()[TOKENS[0]].shape[-1])

        predict = make_predictor(task, self._encoder, infer, padded_length)
        name = "the original with its own preprocessing"
        if task.state["loader"] in ("timm", "torchvision"):
            name = f"{task.state['loader']}'s transforms and model"
        return LibraryModel(name, lambda sample: predict([sample])[0])

    def _variables(self, case: RawBatch) -> dict[str, Any]:
        """Return the variable that replaces the model card's example with this case."""
        if self._usage.input_kind == "image":
            return {"image": case.samples[0]}
        count = self._usage.fixed_batch_size or len(case.samples)
        return {"texts": list(itertools.islice(itertools.cycle(case.samples), count))}

    def _text_cases(self, encoder: TextEncoder) -> Iterator[RawBatch]:
        """Yield the texts that expose mistakes in padding, truncation and token types."""
        task, settings, passage = self._task, encoder.settings, texts()["language"]["passage"]
        timed_length = task.inputs()[TOKENS[0]].shape[-1]
        tokens = max(timed_length, min(settings["most_tokens"] or 2 * timed_length, MAX_TEXT_TOKENS))
        sentences = [*itertools.chain(*texts()["reviews"].values()), *passage.split(". ")]
        long_text = " ".join(itertools.islice(itertools.cycle(" ".join(sentences).split()), tokens + 16))
        singles = {"a very short text": "Hi", "a sentence": sentences[1], "a text longer than was timed": long_text}
        question = "Where does the town lie?"
        pairs = {
            "a very short pair": ("Hi", "Yes"),
            "a pair of texts": (question, passage.partition(".")[0]),
            "a pair longer than was timed": (question, long_text),
        }
        samples: dict[str, Sample] = dict(pairs if self._usage.input_kind == "pairs" else singles)
        if task.has_independent_rows and not self._usage.fixed_batch_size:
            yield RawBatch("a padded batch", list(samples.values())[:2])
        if task.export.accepts_text_pairs and not (settings["prompt"] or settings["lowercase"]):
            samples["a pair of texts"] = pairs["a pair of texts"]
        yield from (RawBatch(name, [sample]) for name, sample in samples.items())

    def _image_cases(self) -> Iterator[RawBatch]:
        """Yield the images that expose mistakes in resizing and cropping."""
        from PIL import Image

        photo = Image.open(reference_photo("none").path).convert("RGB")
        photo.thumbnail((900, 900))
        tall = photo.crop((photo.width // 4, 0, photo.width * 3 // 4, photo.height))
        size = self._usage.image_size
        for name, image in {"a photo": photo, "a tall crop": tall, "a tiny image": photo.resize((23, 17))}.items():
            yield RawBatch(name, [image.resize(size) if size else image])

    def _user_cases(self) -> list[RawBatch]:
        """Return a case for each of the user's first raw samples, if there are any."""
        data = self._task.spec.data
        if not data or data.arrays:
            return []
        samples = self._task.data.load_samples(data)
        batch = next(read_batches(samples, self._encoder, range(len(samples.rows)), USER_SAMPLES))
        return [RawBatch(f"{len(batch)} of your samples", [sample]) for sample in batch.values()]


def _require_within(errors: np.ndarray, names: list[str], bound: float, against: str) -> None:
    """Raise Failure, naming the worst case, unless every error is within the bound. NaN is not."""
    if not errors.max() <= bound:
        detail = f"its relative error {against} is {errors.max():.2g}, and the bound is {bound:g}"
        raise Failure(f"the copy is wrong on {names[int(errors.argmax())]}: {detail}")
