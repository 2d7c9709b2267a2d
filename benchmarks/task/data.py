"""The part of a task that takes the user's data from raw samples to answers."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from veribench.benchmarks.base.state import Arrays
from veribench.benchmarks.samples.encoders import ArrayEncoder, Encoder
from veribench.benchmarks.samples.loading import Samples, load_samples
from veribench.benchmarks.samples.reference_libraries import Answer, LibraryModel
from veribench.benchmarks.task.model import TaskModel
from veribench.core.common.errors import SkipModel
from veribench.core.schema.quality import DataSet
from veribench.core.schema.scores import ScoreKind, Similarity
from veribench.utils.inputs.data_inputs import arrays_by_input
from veribench.utils.models import hub_files

import numpy as np


class TaskData:
    """How a task is scored on `--data`: its preprocessing, its quality measure, and its reference call.

    As it is, it takes an .npz with an array for each input, and measures the error against the reference's outputs.
    To take texts or images, subclass it, override `raw_encoder`, and name the subclass in `Task.data_class`.
    """

    score_kind: ClassVar[ScoreKind] = "forward"  # which quality measure applies

    def __init__(self, task: TaskModel) -> None:
        self.task = task

    def raw_encoder(self) -> Encoder | None:
        """Return the model's preprocessing of texts or images, or None if it takes only ready-made arrays."""
        return None

    def load_samples(self, data: DataSet) -> Samples:
        """Return the samples that the model is run on. By default there is one for each row that planning drew."""
        return load_samples(data)

    def encoder(self, samples: Samples) -> Encoder:
        """Return the preprocessing for this data. Raise SkipModel if the model cannot take it."""
        if encoder := self.raw_encoder():
            return encoder
        names = self.task.state["input_names"]
        if not samples.data.arrays:
            raise SkipModel(f"this workload has no preprocessing, so give --data as an .npz of {', '.join(names)}")
        return ArrayEncoder(arrays_by_input(samples.data, names))

    def load_library_model(self, device: str) -> LibraryModel | None:
        """Load the model as its own library runs it, from a raw sample to the answer.

        Return None if there is no such library, or if the task's module and encoder are the library's own.
        """
        return None

    def library(self, device: str = "cpu") -> LibraryModel | None:
        """Return what `load_library_model` does, or None for random weights, which no library can load."""
        return None if self.task.spec.weights == "random" else self.load_library_model(device)

    def make_batch(self, encoded: list[Arrays]) -> Arrays:
        """Stack encoded samples into one batch, repeating them if there are fewer than `batch_size`."""
        rows = [encoded[row % len(encoded)] for row in range(max(self.batch_size, len(encoded)))]
        batch = {name: np.stack([row[name] for row in rows]) for name in self.task.state["input_names"]}
        return batch | {name: batch[name].astype(dtype, copy=False) for name, dtype in self._float_dtypes.items()}

    @cached_property
    def _float_dtypes(self) -> dict[str, Any]:
        return {name: rows.dtype for name, rows in self.task.inputs(1).items() if rows.dtype.kind == "f"}

    def split_answers(self, outputs: list[np.ndarray], encoded: list[Arrays]) -> list[Answer]:
        """Split the outputs for one batch into an answer for each of its encoded samples."""
        return [[np.asarray(output[row]) for output in outputs] for row in range(len(encoded))]

    def as_deployed(self, answer: Answer) -> Answer:
        """Return an answer without what only its quality measure needs, such as a detector's faint boxes."""
        return answer

    def arrays_to_score(self, answer: Answer) -> list[np.ndarray]:
        """Return one answer in the layout that its quality measure reads, for a measure that has its own layout."""
        return answer

    def class_names(self) -> list[str]:
        """Return the names of the model's classes in order, or an empty list if they are unknown."""
        return self.task.state.get("classes") or self.task.state.get("labels", [])

    @property
    def similarity(self) -> Similarity:
        """Return how an embedding model compares a query's vector with a passage's."""
        return "cosine"

    @property
    def may_be_classifier(self) -> bool:
        """Return whether an output may be a choice of one class. Multi-label and multi-target models make none."""
        if self.task.state["loader"] != "transformers":
            return True
        problem_type = hub_files.read_model_config(Path(self.task.state["folder"])).get("problem_type")
        return problem_type in (None, "single_label_classification") or len(self.class_names()) == 1

    @property
    def may_mix_rows(self) -> bool:
        """Return whether a row's answer may depend on the rest of its batch.

        Dynamic int8 scales a batch by its largest value, and a user's variant may do anything.
        """
        return self.task.spec.precision_info.scales_per_batch or bool(self.task.spec.variant_source)

    @property
    def batch_size(self) -> int:
        """Return the batch size for scoring: the cell's if its rows affect each other, and otherwise 1."""
        return self.task.batch_size if self.task.state.get("mixes_rows") else 1
