"""What preparing a task leaves for its rounds: a state of JSON values, and the reference arrays in the cache."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from veribench.core.schema import ShapeOrigin

import numpy as np

Arrays = dict[str, np.ndarray]
Infer = Callable[[Arrays], list[np.ndarray]]  # runs a model on a batch of named inputs


class PhotoState(TypedDict):
    """The reference photo, and the animal that it shows."""

    name: str
    path: str
    sha256: str
    imagenet_names: list[str]
    animal: str
    box: list[float]


class TextSettings(TypedDict):
    """Everything that decides a text model's tokens, besides its tokenizer."""

    most_tokens: int | None  # the number of tokens that the model reads. A longer text is truncated
    pad_token_id: int
    padding_side: str
    has_token_types: bool
    prompt: str  # it goes before every text
    prompt_tokens: int
    lowercase: bool
    cross_encoder_activation: str | None  # a name in torch.nn. Other models than cross-encoders have None


class BatchChoice(TypedDict):
    """The facts about the batches of the user's texts or clips that a cell times."""

    timed: int
    available: int  # how many batches all the drawn samples make
    typical: int  # the index of a timed batch of median size
    mean_real_size: float  # the tokens or audio frames in a timed batch, without its padding
    padding_percent: float


class State(TypedDict, total=False):
    """What preparing a cell found out. Each key is present only for the tasks and runtimes that use it."""

    # The model.
    loader: str
    architecture: str
    folder: str
    file: str
    random: str  # the file of seeded weights
    is_seeded: bool  # torch is seeded before the model is built, since its weights may come from no file
    params: dict[str, Any]  # the model's own, over the workload's defaults
    steps: list[tuple[str, str]]  # what follows a sentence model's transformer: each one's kind and folder
    text: TextSettings
    left_out: str  # a sentence about the tensors of a checkpoint that the architecture does not use
    own_precision: str  # the precision of the model as the user gave it
    weights_digest: str
    stored_as: str  # the variant of a folder's weights, such as fp16, where it has no plain ones
    settings_digest: str  # all besides the weights that decides what it computes
    parameters: int
    training_operators: list[str]
    disk_gb: float

    # The cell.
    derived: bool  # it runs something made from the user's model, which must match that model
    moved: bool  # it runs that model as it is, but elsewhere than on the CPU, which it must match
    changes_weights: bool  # its variant makes another model, as pruning does
    was_quantized: bool  # the cell quantizes the model, which was not given in that precision
    is_lossy: bool  # `Task.is_lossy`, for the parent
    mixes_rows: bool  # a row's answer may depend on the other rows of this batch, so it is scored at this batch size

    # The inputs.
    inputs: list[dict[str, Any]]  # for a user's model, each input's description with its whole shape
    input_names: list[str]
    batch_is_a_guess: bool  # neither the model nor the user says which axis is the batch
    fixed_inputs: list[str]  # those whose last axis the model's own graph fixes
    inputs_digest: str
    input_origin: ShapeOrigin  # where a built-in task's input shapes came from
    sizes: dict[str, int]  # the size of each of the graph's named dimensions
    calibration: str  # the folder of built-in calibration rows
    calibration_rows: str  # a file of batches from the user's data
    preprocessor: str  # the folder that has a bare model's tokenizer or image processor
    preprocessor_digest: str
    timed_texts: str  # the folder of the batches of the user's texts that are timed
    token_names: list[str]  # the names of the arrays that each of those batches has
    batch_choice: BatchChoice

    # The right answer.
    reference: str  # the folder that `Reference.save` wrote
    reference_is_constant: bool
    why_no_reference: str | None
    sample_outputs: list[str]  # files of expected outputs that came with the model
    photo: PhotoState
    labels: list[str]  # short class names, for the known answer
    classes: list[str]  # whole class names, from the model's own files
    many_rows: str  # a file of inputs, with the original's outputs
    scored_error: float | None  # the relative error against the original when scoring judged the cell
    known_answer_is_waived: bool  # the user's data has judged it
    box: list[float]
    needs_nms: bool
    has_variable_size: bool  # a detector's image processor makes images of several sizes

    # What a runtime other than PyTorch runs.
    onnx: str
    converted: str  # a file in the runtime's own format
    weights_gb: float | None
    recipe: dict[str, Any]
    opens_its_axes: bool  # convert with dynamic axes, for --export or to score samples of any length
    work: dict[str, Any]  # what an untimed, profiled pass executed


# The files in a cache folder.
INPUTS_FILE = "inputs.npz"
OUTPUTS_FILE = "outputs.npz"
FACTS_FILE = "facts.json"


@dataclass(frozen=True)
class Reference:
    """A task's inputs, the original model's outputs for them, and facts to add to the task's state."""

    inputs: Arrays
    outputs: list[np.ndarray]  # empty if nothing is compared with them
    facts: State

    def save(self, folder: Path) -> None:
        """Write the inputs, the outputs and the facts into a cache folder."""
        np.savez(folder / INPUTS_FILE, *self.inputs.values())
        np.savez(folder / OUTPUTS_FILE, *self.outputs)
        (folder / FACTS_FILE).write_text(json.dumps(self.facts | {"input_names": list(self.inputs)}))


def read_facts(folder: Path) -> State:
    """Return the facts that were saved in a cache folder."""
    facts: State = json.loads((folder / FACTS_FILE).read_bytes())
    return facts


def read_arrays(file: Path, batch_size: int | None, first_row: int = 0) -> list[np.ndarray]:
    """Return the arrays in a file, with their rows from `first_row` on repeated to fill a batch.

    With no batch size, return the arrays as they are.
    """
    with np.load(file) as stored:
        arrays = list(stored.values())
    if batch_size is None:
        return arrays
    return [np.resize(rows[first_row:], (batch_size, *rows.shape[1:])) for rows in arrays]
