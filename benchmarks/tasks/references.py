"""A task's inputs and the original model's outputs for them, as they are kept in the cache."""

import json
from dataclasses import dataclass
from pathlib import Path

from veribench.benchmarks.tasks.state import Arrays, State

import numpy as np

INPUTS = "inputs.npz"
OUTPUTS = "outputs.npz"
FACTS = "facts.json"


@dataclass(frozen=True)
class Reference:
    inputs: Arrays
    outputs: list[np.ndarray]  # none where nothing is compared with them
    facts: State

    def save(self, folder: Path) -> None:
        np.savez(folder / INPUTS, *self.inputs.values())
        np.savez(folder / OUTPUTS, *self.outputs)
        (folder / FACTS).write_text(json.dumps(self.facts | {"input_names": list(self.inputs)}))


def read_facts(folder: Path) -> State:
    facts: State = json.loads((folder / FACTS).read_bytes())
    return facts


def read_arrays(file: Path, batch_size: int | None, first_row: int = 0) -> list[np.ndarray]:
    """The stored rows, repeated to fill a batch. With no batch size, the arrays as they are."""
    with np.load(file) as stored:
        found = list(stored.values())
    if batch_size is None:
        return found
    return [np.resize(rows[first_row:], (batch_size, *rows.shape[1:])) for rows in found]
