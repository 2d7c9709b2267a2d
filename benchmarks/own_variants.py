"""Hands a user's variant the user's own module, rather than the wrapper through which Veribench calls it."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def ways_to_apply(variant: Any, model: Any) -> list[Callable[[Callable[[Any], Any], Any], Any]]:
    """Each takes the function that applies the variant, and the wrapped model. They are to be tried in order.

    Variants used to get the wrapper, and those that were written for it must go on working.
    """
    if not hasattr(type(model), "WRAPS"):
        return [_to_the_whole]
    return [_to_the_whole, _to_the_module] if _expects_the_wrapper(variant, model) else [_to_the_module, _to_the_whole]


def _to_the_whole(apply: Callable[[Any], Any], model: Any) -> Any:
    return apply(model)


def _to_the_module(apply: Callable[[Any], Any], wrapper: Any) -> Any:
    if not hasattr(type(wrapper), "WRAPS"):  # static int8 has left no wrapper
        return apply(wrapper)
    prepared = apply(getattr(wrapper, wrapper.WRAPS))
    if wrapper.only_passes_on:
        return prepared
    delattr(wrapper, wrapper.WRAPS)  # torch lets only a module take a module's place
    setattr(wrapper, wrapper.WRAPS, prepared)
    return wrapper


def _expects_the_wrapper(variant: Any, wrapper: Any) -> bool:
    """Its `prepare` reaches through the wrapper, or calls the model in a way that only the wrapper takes."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(variant.prepare))).body
        parameter = next(iter(inspect.signature(variant.prepare).parameters))
    except (OSError, TypeError, SyntaxError, ValueError, StopIteration):
        return False
    signs = {f"{parameter}.{wrapper.WRAPS}"} | (set() if wrapper.only_passes_on else {"self.inputs"})
    return any(
        (isinstance(node, ast.Attribute) and ast.unparse(node) in signs)
        or (isinstance(node, ast.Constant) and str(node.value).startswith(f"{wrapper.WRAPS}."))
        for node in ast.walk(function)
    )
