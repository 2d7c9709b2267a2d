"""A built-in workload's parameters, given as flags or through --script-args."""

import argparse
import os
import shlex
import subprocess
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from veribench.core.common.arguments import Parser, count, non_negative_number, positive_int
from veribench.core.common.errors import UsageError
from veribench.utils.config import PARAM_TYPES

# MERGED: Between a command line as text and its words.


def split_words(text: str, flag: str) -> list[str]:
    try:
        # A backslash in a Windows path is no escape.
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError as error:
        raise UsageError(f"cannot read {flag} {text!r}: {str(error).lower()}.") from error


def join(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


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
