"""Hands a user's variant the user's own module, rather than the wrapper through which Veribench calls it.

Variants used to get the wrapper, and those that were written for it must go on working.
"""

import ast
import inspect
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Way = Callable[[Callable[[Any], Any], Any], Any]


def ways_to_apply(variant: Any, model: Any) -> list[Way]:
    """Each takes the function that applies the variant, and the wrapped model. They are to be tried in order."""
    if not hasattr(type(model), "WRAPS"):
        return [to_the_whole]
    return [to_the_whole, to_the_module] if _expects_the_wrapper(variant, model) else [to_the_module, to_the_whole]


def to_the_whole(apply: Callable[[Any], Any], model: Any) -> Any:
    return apply(model)


def to_the_module(apply: Callable[[Any], Any], wrapper: Any) -> Any:
    if not hasattr(type(wrapper), "WRAPS"):  # static int8 has left no wrapper
        return apply(wrapper)
    prepared = apply(getattr(wrapper, wrapper.WRAPS))
    if wrapper.only_passes_on:
        return prepared
    delattr(wrapper, wrapper.WRAPS)  # torch lets only a module take a module's place
    setattr(wrapper, wrapper.WRAPS, prepared)
    return wrapper


def is_refusal(variant: Any, error: Exception) -> bool:
    """The variant's own code raised it on purpose, so a second way would only hide it."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return last.filename == _file_of(variant) and "raise" in (last.line or "").split()


def is_ambiguous(wrapper: Any) -> bool:
    """`model.model` may be the user's module, or a part of it."""
    return hasattr(type(wrapper), "WRAPS") and hasattr(getattr(wrapper, wrapper.WRAPS), wrapper.WRAPS)


def _expects_the_wrapper(variant: Any, wrapper: Any) -> bool:
    """Its code reaches through the wrapper, or calls the model in a way that only the wrapper takes."""
    nodes = [node for statement in _code_of(variant) for node in ast.walk(statement)]
    signs = set() if wrapper.only_passes_on else {"self.inputs"}
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        # The first parameter of a method is the variant itself.
        parameters = function.args.args[1:2] if function.col_offset else function.args.args[:1]
        signs |= {f"{parameter.arg}.{wrapper.WRAPS}" for parameter in parameters}
    return any(
        (isinstance(node, ast.Attribute) and ast.unparse(node) in signs)
        or (isinstance(node, ast.Constant) and str(node.value).startswith(f"{wrapper.WRAPS}."))
        for node in nodes
    )


def _file_of(variant: Any) -> str | None:
    code = getattr(inspect.unwrap(getattr(variant, "prepare", variant)), "__code__", None)
    return code.co_filename if code else None


def _code_of(variant: Any) -> Iterator[ast.stmt]:
    """Its class, and the functions and constants of its file that the class uses."""
    try:
        statements = ast.parse(Path(_file_of(variant) or "").read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    classes = {each.__name__ for each in type(variant).__mro__}
    wanted: list[ast.stmt] = [each for each in statements if isinstance(each, ast.ClassDef) and each.name in classes]
    others: dict[str, ast.stmt] = {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
    others |= {ast.unparse(each.targets[0]): each for each in statements if isinstance(each, ast.Assign)}
    while wanted:
        yield (statement := wanted.pop())
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        wanted += [others.pop(name) for name in names & others.keys()]
