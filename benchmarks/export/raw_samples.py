"""Checks a card's lines from raw samples to the answer, against the model as its own library runs it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from veribench.benchmarks.base.outputs import by_sample
from veribench.benchmarks.base.state import Arrays, Infer
from veribench.benchmarks.export.preprocessing import Usage
from veribench.benchmarks.export.usage_code import Trial
from veribench.benchmarks.quality import on_data
from veribench.benchmarks.samples.drawn import samples_of
from veribench.benchmarks.samples.encoders import Encoder, Sample, TextEncoder
from veribench.benchmarks.samples.reference_libraries import Answer, Library, errors_by_sample
from veribench.benchmarks.workloads.task import Task
from veribench.core.common.errors import Failure, Skip
from veribench.core.common.precision import PRECISIONS
from veribench.utils.config import texts
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.models.downloads import reference_photo

import numpy as np

USERS_SAMPLES = 3
LONGEST_TEXT = 1024  # tokens. The long text passes the model's limit, unless that is higher than this


@dataclass(frozen=True)
class Case:
    """One batch of raw samples."""

    name: str  # for messages and the card
    samples: list[Sample]


class RawSampleCheck:
    """Run its `trials` after the card's lines in a fresh process, and give the results to `judge`."""

    def __init__(self, task: Task, usage: Usage, encoder: Encoder) -> None:
        self._task = task
        self._usage = usage
        self._encoder = encoder
        self._cases = list(self._texts(encoder) if isinstance(encoder, TextEncoder) else self._pictures())
        self._cases += self._of_the_user()

    @property
    def trials(self) -> list[Trial]:
        results = f"[inputs, outputs, {self._usage.answers}]"
        return [Trial(self._variables(case), self._usage.steps, results) for case in self._cases]

    def judge(self, results: list[Any], scored: Infer) -> list[str]:
        """Raise Failure if the export disagrees. Return what was checked, in sentences. Call it in the export's folder.

        A lossy model is not near enough to its library to show a small mistake. So its lines must give the library's
        answers around the original model, and its file must give the outputs of the model that was scored.
        """
        task, library = self._task, self._task.library() or self._original_with_its_preprocessing()
        wanted = [list(map(library.answer, case.samples)) for case in self._cases]
        shipped = [answers for _, _, answers in results]
        names = ", ".join(dict.fromkeys(case.name for case in self._cases))
        bound, against = task.spec.parity_bound or PRECISIONS["fp32"].parity_bound, f"against {library.name}"
        if not task.is_lossy:
            error = self._worst(shipped, wanted, bound, against)
            return [f"From raw samples to the answer, its relative error {against} is {error:.2g}, on: {names}."]
        error = self._worst(list(self._answers_with(task.original_outputs())), wanted, bound, against)
        found = [f"Around the original model, these lines have a relative error of {error:.2g} {against}, on: {names}."]
        try:
            expected, whose = [self._at_its_batch(scored)(inputs) for inputs, _, _ in results], "that was measured"
        except Skip:  # it was exported again for these shapes, and only the original takes them too
            original = self._at_its_batch(task.original_outputs())
            expected, whose = [original(inputs) for inputs, _, _ in results], "in fp32"
        errors = errors_by_sample(
            [task.for_parity(outputs) for _, outputs, _ in results], list(map(task.for_parity, expected))
        )
        self._require(errors, [case.name for case in self._cases], task.parity_bound, f"against the model {whose}")
        return [*found, f"On those, its relative error against the model {whose} is {errors.max():.2g}."]

    def _worst(self, answers: list[list[np.ndarray]], wanted: list[list[Answer]], bound: float, against: str) -> float:
        got, names = [], []
        for case, outputs, theirs in zip(self._cases, answers, wanted, strict=True):
            rows = by_sample(outputs, len(outputs[0]) if self._task.by_rows else self._usage.rows or 1)
            got += [self._without_padding(*both) for both in zip(rows, theirs, strict=False)]
            names += [case.name] * len(theirs)
        errors = errors_by_sample(got, list(itertools.chain(*wanted)))
        self._require(errors, names, bound, against)
        return float(errors.max())

    @staticmethod
    def _require(errors: np.ndarray, names: list[str], bound: float, against: str) -> None:
        if not errors.max() <= bound:
            detail = f"its relative error {against} is {errors.max():.2g}, and the bound is {bound:g}"
            raise Failure(f"the copy is wrong on {names[int(errors.argmax())]}: {detail}")

    def _without_padding(self, got: Answer, wanted: Answer) -> Answer:
        """A graph with a fixed length also has outputs for the padding that follows a text."""
        if self._task.takes_any_length or self._usage.takes == "picture" or len(got) != len(wanted):
            return got
        return [a[tuple(map(slice, b.shape))] if a.ndim == b.ndim else a for a, b in zip(got, wanted, strict=True)]

    def _answers_with(self, infer: Infer) -> Iterator[list[np.ndarray]]:
        """Run the card's steps in this process, around another model."""
        names: dict[str, Any] = {"run": self._at_its_batch(infer)}
        exec("\n".join(self._usage.setup), names)
        for case in self._cases:
            exec("\n".join(self._usage.steps), names := names | self._variables(case))
            yield eval(self._usage.answers, names)

    def _at_its_batch(self, infer: Infer) -> Infer:
        """The user's own model may take only the batch size that was timed, so one sample is repeated to fill it."""
        size = self._task.batch_size

        def repeating(inputs: Arrays) -> list[np.ndarray]:
            outputs = infer({name: rows.repeat(size, 0) for name, rows in inputs.items()})
            return [each[:1].copy() if each.shape[:1] == (size,) else each.copy() for each in outputs]

        is_needed = not self._task.by_rows and not self._usage.rows
        return repeating if is_needed else lambda inputs: [each.copy() for each in infer(dict(inputs))]

    def _original_with_its_preprocessing(self) -> Library:
        """Stand in for a library, where the model has none that Veribench's own call does not already use."""
        task = self._task
        original, postprocess = task.original_outputs(), task.postprocessor() or list

        def infer(inputs: Arrays) -> list[np.ndarray]:
            return [np.asarray(each) for each in postprocess(original(inputs))]

        def padded_length(longest: int) -> int:
            return longest if task.takes_any_length else int(task.inputs()[TOKENS[0]].shape[-1])

        answers = on_data.answering(task, self._encoder, infer, padded_length)
        library = task.state["loader"] if task.state["loader"] in ("timm", "torchvision") else None
        name = f"{library}'s transforms and model" if library else "the original with its own preprocessing"
        return Library(name, lambda sample: answers([sample])[0])

    def _variables(self, case: Case) -> dict[str, Any]:
        if self._usage.takes == "picture":
            return {"picture": case.samples[0]}
        return {"texts": list(itertools.islice(itertools.cycle(case.samples), self._usage.rows or len(case.samples)))}

    def _texts(self, encoder: TextEncoder) -> Iterator[Case]:
        task, passage = self._task, texts()["language"]["passage"]
        timed = task.inputs()[TOKENS[0]].shape[-1]
        tokens = max(timed, min(encoder.settings["most_tokens"] or 2 * timed, LONGEST_TEXT))
        sentences = [*itertools.chain(*texts()["reviews"].values()), *passage.split(". ")]
        long = " ".join(itertools.islice(itertools.cycle(" ".join(sentences).split()), tokens + 16))
        singles = {"a very short text": "Hi", "a sentence": sentences[1], "a text longer than was timed": long}
        question = "Where does the town lie?"
        pairs = {
            "a very short pair": ("Hi", "Yes"),
            "a pair of texts": (question, passage.partition(".")[0]),
            "a pair longer than was timed": (question, long),
        }
        found: dict[str, Sample] = dict(pairs if self._usage.takes == "pairs" else singles)
        if task.by_rows and not self._usage.rows:
            yield Case("a padded batch", list(found.values())[:2])
        takes_pairs_too = task.score_kind != "embedding" and not (
            encoder.settings["prompt"] or encoder.settings["lowercase"]
        )
        found |= {"a pair of texts": pairs["a pair of texts"]} if takes_pairs_too else {}
        yield from (Case(name, [sample]) for name, sample in found.items())

    def _pictures(self) -> Iterator[Case]:
        from PIL import Image

        photo = Image.open(reference_photo("none").path).convert("RGB")
        photo.thumbnail((900, 900))
        tall = photo.crop((photo.width // 4, 0, photo.width * 3 // 4, photo.height))
        for name, picture in {"a photo": photo, "a tall crop": tall, "a tiny image": photo.resize((23, 17))}.items():
            yield Case(name, [picture.resize(size) if (size := self._usage.picture_size) else picture])

    def _of_the_user(self) -> list[Case]:
        if not (data := self._task.spec.data) or data.arrays:
            return []
        batch = next(on_data.batches(samples_of(data), self._encoder, range(data.samples), USERS_SAMPLES))
        return [Case(f"{len(batch)} of your samples", [sample]) for sample in batch.values()]
