"""One way of calling any torch model."""

import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any

from veribench.core.worker.arrays import leaves

import torch

LIST_OF_TENSORS = re.compile(r"(typing\.)?(list|sequence)\[(torch\.)?tensor\]", re.IGNORECASE)


def _parameters(model: Any) -> dict[str, str]:
    """Those of `forward`, each with its type as text. `*args` and `**kwargs` are named by their stars."""
    if schema := getattr(getattr(model, "forward", None), "schema", None):  # TorchScript
        return {argument.name: str(argument.type) for argument in schema.arguments[1:]}
    try:
        own = inspect.signature(model.forward).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return {"*": ""}
    stars: dict[object, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {stars.get(each.kind, each.name): str(each.annotation) for each in own}


class PositionalCall(torch.nn.Module):
    """Takes the inputs in order, and hands them on as the model takes them: by name, as lists, or in one dict."""

    WRAPS = "model"

    def __init__(self, model: Any, names: list[str], keywords: Sequence[str] = (), **constants: Any) -> None:
        super().__init__()
        self.model = model
        self._constants = constants
        own = _parameters(model)
        in_order = list(own)[: len(names)]
        by_name = (set(names) <= own.keys() and names != in_order) or list(own) == ["**"]
        self._names = list(keywords) or (names if by_name else [])
        wants_a_dict = len(names) > 1 or "dict" in "".join(own.values()).lower()
        self._keys = names if len(own) == 1 and not own.keys() & {"*", "**"} and wants_a_dict else []
        types = [own.get(name, "") for name in (names if by_name else in_order)]
        self._lists = {position for position, kind in enumerate(types) if LIST_OF_TENSORS.fullmatch(kind)}
        self._in_one_list = bool(self._keys and self._lists)

    def with_lists(self, positions: Collection[int]) -> "PositionalCall":
        self._lists |= set(positions)
        return self

    @property
    def only_passes_on(self) -> bool:
        return not (self._names or self._constants or self._keys or self._lists)

    @property
    def traceable(self) -> Any:
        return self if self._names or self._keys else self.model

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
        if self._lists:
            inputs = [list(each.unbind()) if index in self._lists else each for index, each in enumerate(inputs)]
        if self._keys:
            return self.model(dict(zip(self._keys, inputs, strict=True)))
        by_position = len(inputs) - len(self._names)
        named = dict(zip(self._names, inputs[by_position:], strict=True))
        return self.model(*inputs[:by_position], **named, **self._constants)


class ExportedCall(PositionalCall):
    """A program records how its arguments were nested, and the values of those that are no tensors."""

    def __init__(self, program: Any, names: list[str]) -> None:
        super().__init__(program.module(), [])
        signature = program.graph_signature
        given = [each.arg for each in signature.input_specs if each.kind.name == "USER_INPUT"]
        examples = torch.utils._pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
        self._layout = program.call_spec.in_spec
        self._others = {
            position: argument.value if hasattr(argument, "value") else examples[position]
            for position, argument in enumerate(given)
            if argument.name not in names
        }
        positional, keywords = self._layout.unflatten([0] * len(given))
        self._is_flat = not self._others and not keywords and all(each == 0 for each in positional)

    @property
    def only_passes_on(self) -> bool:
        return self._is_flat

    def _call(self, inputs: Sequence[Any]) -> Any:
        if self._is_flat:
            return self.model(*inputs)
        tensors = iter(inputs)
        flat = [self._others[n] if n in self._others else next(tensors) for n in range(self._layout.num_leaves)]
        positional, keywords = self._layout.unflatten(flat)
        return self.model(*positional, **keywords)
