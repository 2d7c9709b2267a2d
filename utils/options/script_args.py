"""Splits and joins command lines, and parses a built-in workload's parameters out of --script-args."""

import argparse
import os
import shlex
import subprocess
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from veribench.core.common.arguments import Parser, non_negative_int, non_negative_number, positive_int
from veribench.core.common.errors import UsageError
from veribench.utils.config import PARAM_TYPES

_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": positive_int,
    "count": non_negative_int,
    "float": non_negative_number,
    "str": str,
}


def split_words(text: str, flag: str) -> list[str]:
    """Split a command line into words, as a shell does. `flag` names where the text came from, for the error."""
    try:
        # A backslash in a Windows path is not an escape character.
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError as error:
        raise UsageError(f"cannot read {flag} {text!r}: {str(error).lower()}.") from error


def join_words(words: list[str]) -> str:
    """Join words into a command line, quoted for this platform's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


class _RaisingParser(Parser):
    """A parser that raises UsageError rather than printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.")


def parse_params(words: list[str], defaults: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the workload parameters that `words` set, and the words that are left over.

    `defaults` maps each parameter to its default, or to the name of its type if it has no default.
    """
    if not words:
        return {}, []
    parser = _RaisingParser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, default in defaults.items():
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", action="store_true")
        else:
            kind = default if default in PARAM_TYPES else type(default).__name__
            parser.add_argument(f"--{name}", type=_PARSERS[kind])
    parsed, rest = parser.parse_known_args(words)
    if getattr(parsed, "max_tokens", 2) < 2:
        parser.error("--max_tokens must be 2 or more, since decoding starts at the second token")
    return vars(parsed), rest
