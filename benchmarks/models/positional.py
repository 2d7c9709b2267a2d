"""Wraps any torch model so that it takes its inputs by position."""

import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any

from veribench.core.worker.arrays import leaves

import torch

LIST_OF_TENSORS = re.compile(r"(typing\.)?(list|sequence)\[(torch\.)?tensor\]", re.IGNORECASE)


def _parameters(model: Any) -> dict[str, str]:
    """Return the parameters of `forward`, each with its type as text.

    `*args` and `**kwargs` are named by their stars.
    """
    if schema := getattr(getattr(model, "forward", None), "schema", None):  # TorchScript
        return {argument.name: str(argument.type) for argument in schema.arguments[1:]}
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return {"*": ""}
    stars: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {stars.get(parameter.kind, parameter.name): str(parameter.annotation) for parameter in parameters}


class PositionalCall(torch.nn.Module):
    """Takes the inputs in order, and passes them on as the model takes them: by name, as lists, or in one dict."""

    WRAPPED_ATTRIBUTE = "model"  # the attribute that holds the module which a user's variant is given

    def __init__(self, model: Any, names: list[str], keywords: Sequence[str] = (), **constants: Any) -> None:
        super().__init__()
        self.model = model
        self._constants = constants
        parameters = _parameters(model)
        in_order = list(parameters)[: len(names)]
        by_name = (set(names) <= parameters.keys() and names != in_order) or list(parameters) == ["**"]
        self._names = list(keywords) or (names if by_name else [])
        wants_a_dict = len(names) > 1 or "dict" in "".join(parameters.values()).lower()
        self._dict_keys = names if len(parameters) == 1 and not parameters.keys() & {"*", "**"} and wants_a_dict else []
        types = [parameters.get(name, "") for name in (names if by_name else in_order)]
        self._list_positions = {position for position, kind in enumerate(types) if LIST_OF_TENSORS.fullmatch(kind)}
        self._in_one_list = bool(self._dict_keys and self._list_positions)

    def with_lists(self, positions: Collection[int]) -> "PositionalCall":
        """Pass the inputs at these positions as lists of tensors, one for each row. Return this wrapper."""
        self._list_positions |= set(positions)
        return self

    @property
    def is_passthrough(self) -> bool:
        """Return whether the wrapper calls the model with its own arguments unchanged."""
        return not (self._names or self._constants or self._dict_keys or self._list_positions)

    @property
    def traceable(self) -> Any:
        """Return the module to trace: the model itself, unless it needs its inputs by name or in a dict."""
        return self if self._names or self._dict_keys else self.model

    def train(self, mode: bool = True) -> "PositionalCall":
        try:
            return super().train(mode)
        except NotImplementedError:  # an exported program stays in the mode that it was exported in
            return self

    def forward(self, *inputs: torch.Tensor) -> Any:
        output = self._call(inputs)
        return tuple(leaves(output)) if torch.compiler.is_exporting() else output

    def _call(self, inputs: Sequence[Any]) -> Any:
        if self._in_one_list:
            return self.model(list(inputs))
        if self._list_positions:
            inputs = [
                list(tensor.unbind()) if index in self._list_positions else tensor
                for index, tensor in enumerate(inputs)
            ]
        if self._dict_keys:
            return self.model(dict(zip(self._dict_keys, inputs, strict=True)))
        by_position = len(inputs) - len(self._names)
        named = dict(zip(self._names, inputs[by_position:], strict=True))
        return self.model(*inputs[:by_position], **named, **self._constants)


class ExportedCall(PositionalCall):
    """Calls a `torch.export` program, with the nesting and the non-tensor arguments that it has recorded."""

    def __init__(self, program: Any, names: list[str]) -> None:
        super().__init__(program.module(), [])
        signature = program.graph_signature
        arguments = [item.arg for item in signature.input_specs if item.kind.name == "USER_INPUT"]
        examples = torch.utils._pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
        self._layout = program.call_spec.in_spec
        self._constants_by_position = {
            position: argument.value if hasattr(argument, "value") else examples[position]
            for position, argument in enumerate(arguments)
            if argument.name not in names
        }
        positional, keywords = self._layout.unflatten([0] * len(arguments))
        self._is_flat = not self._constants_by_position and not keywords and all(item == 0 for item in positional)

    @property
    def is_passthrough(self) -> bool:
        return self._is_flat

    def _call(self, inputs: Sequence[Any]) -> Any:
        if self._is_flat:
            return self.model(*inputs)
        tensors = iter(inputs)
        flat = [
            self._constants_by_position[n] if n in self._constants_by_position else next(tensors)
            for n in range(self._layout.num_leaves)
        ]
        positional, keywords = self._layout.unflatten(flat)
        return self.model(*positional, **keywords)
