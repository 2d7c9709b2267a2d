"""A built-in workload's parameters, given as flags or through --script-args."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from veribench.core.arguments import Parser, count, non_negative_number, positive_int
from veribench.core.errors import UsageError
from veribench.utils.config import PARAM_TYPES

_TYPES: dict[str, Callable[[str], Any]] = {
    "int": positive_int,
    "count": count,
    "float": non_negative_number,
    "str": str,
}


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.")


def parse_params(words: list[str], defaults: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The parameters among `defaults` that `words` set, and the words that name none of them."""
    if not words:
        return {}, []
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, default in defaults.items():
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", action="store_true")
        else:
            kind = default if default in PARAM_TYPES else type(default).__name__
            parser.add_argument(f"--{name}", type=_TYPES[kind])
    parsed, rest = parser.parse_known_args(words)
    if getattr(parsed, "max_tokens", 2) < 2:
        parser.error("--max_tokens must be 2 or more, since decoding starts at the second token")
    return vars(parsed), rest
