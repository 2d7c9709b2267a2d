"""One way of calling any torch model."""

import inspect
from collections.abc import Sequence
from typing import Any

from veribench.core.measure.arrays import leaves

import torch


class PositionalCall(torch.nn.Module):
    """Takes the inputs in order, and hands them on by name where the model knows the names."""

    WRAPS = "model"

    def __init__(self, model: Any, names: list[str], keywords: Sequence[str] = (), **constants: Any) -> None:
        super().__init__()
        self.model = model
        self._constants = constants
        try:
            own = list(inspect.signature(model.forward).parameters)
        except (AttributeError, TypeError, ValueError):
            own = []
        self._names = list(keywords) or (names if set(names) <= set(own) and names != own[: len(names)] else [])

    @property
    def only_passes_on(self) -> bool:
        return not self._names and not self._constants

    @property
    def traceable(self) -> Any:
        return self if self._names else self.model

    def train(self, mode: bool = True) -> "PositionalCall":
        try:
            return super().train(mode)
        except NotImplementedError:  # an exported program stays in the mode that it was exported in
            return self

    def forward(self, *inputs: torch.Tensor) -> Any:
        by_position = len(inputs) - len(self._names)
        named = dict(zip(self._names, inputs[by_position:], strict=True))
        output = self.model(*inputs[:by_position], **named, **self._constants)
        return tuple(leaves(output)) if torch.compiler.is_exporting() else output
