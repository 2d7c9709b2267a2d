"""The part of a task that says how it is exported: its dynamic axes, output names, labels and usage lines."""

from pathlib import Path
from typing import ClassVar

from veribench.benchmarks.samples.encoders import TextEncoder
from veribench.benchmarks.samples.preprocessors import find_class_names
from veribench.benchmarks.task.data import TaskData
from veribench.benchmarks.task.model import TaskModel
from veribench.benchmarks.task.usage import ExportTarget, Usage, array_usage, text_usage
from veribench.utils.inputs.data_inputs import TOKENS
from veribench.utils.models.class_names import LABELS_FILE

DynamicAxes = list[dict[int, str]]  # for each input, the name of each dynamic axis


class TaskExport:
    """What `--export` needs from a task. The runtime writes the model itself.

    As it is, it gives generic usage lines: a tokenizer's for a text model, and otherwise an example of each array.
    For other lines, subclass it, override `write_usage`, and name the subclass in `Task.export_class`.
    """

    output_names: ClassVar[tuple[str, ...]] = ()
    accepts_text_pairs: ClassVar[bool] = True  # an exported text model is also checked on a pair of texts

    def __init__(self, task: TaskModel, data: TaskData) -> None:
        self.task = task
        self.data = data

    def write_usage(self, target: ExportTarget) -> Usage | None:
        """Write the preprocessing files, and return the model card's lines from a raw sample to the answer.

        Return None for a model whose inputs no line can make.
        """
        encoder, inputs = self.data.raw_encoder(), self.task.inputs()
        if isinstance(encoder, TextEncoder) and set(inputs) <= set(TOKENS):
            has_pairs = self.accepts_text_pairs and self.task.spec.data and self.task.spec.data.has_pairs
            return text_usage(
                encoder, self.task, target, bool(has_pairs or encoder.settings["cross_encoder_activation"])
            )
        return array_usage(inputs)

    def write_labels(self, folder: Path, output_sizes: set[int]) -> None:
        """Write the class names, if there are any. For a user's file, their number must match a size of an output."""
        task = self.task
        is_users_file = not task.has_independent_rows or task.state["loader"] == "state_dict"
        names = task.state.get("classes")
        if not names and is_users_file:
            names = find_class_names(task.spec, task.state)
        names = names or self.data.class_names()
        if names and (len(names) in output_sizes or not is_users_file):
            (folder / LABELS_FILE).write_text(
                "".join(" ".join(name.split()) + "\n" for name in names), encoding="utf-8"
            )

    def dynamic_axes_to_try(self) -> list[DynamicAxes]:
        """Return the choices of dynamic axes to try, from the most that are hoped for to the fewest that will do."""
        axes, input_count = self.task.dynamic_axes, len(self.task.state["input_names"])
        return [[dict(enumerate(axes[:count]))] * input_count for count in range(len(axes), 0, -1)]

    def names_of_outputs(self, count: int) -> list[str]:
        """Return a name for each of the exported graph's `count` outputs."""
        if len(self.output_names) == count:
            return list(self.output_names)
        return ["output"] if count == 1 else [f"output_{number}" for number in range(count)]

    @property
    def requires_fixed_batch_size(self) -> bool:
        """Return whether the export must refuse other batch sizes, since its quality was shown only at this one."""
        return self.task.spec.precision_info.scales_per_batch and self.task.needs_conversion
