"""Splits and joins command lines, and parses the workloads' parameters, which all travel in --script-args."""

import argparse
import itertools
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any, NoReturn

from veribench.core.common.arguments import Parser, non_negative_int, non_negative_number, positive_int
from veribench.core.common.errors import UsageError
from veribench.utils.config import PARAM_TYPES, registry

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


def _parse_switch(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() == "true"


def parse_params(words: list[str], defaults: Mapping[str, Any]) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the distinct values that `words` give to each workload parameter, and the words that are left over.

    `defaults` maps each parameter to its default, or to the name of its type if it has no default. A switch without
    values is true. If a parameter is given twice, the later values replace the earlier ones.
    """
    if not words:
        return {}, []
    parser = _RaisingParser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, default in defaults.items():
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", nargs="*", type=_parse_switch)
        else:
            kind = default if default in PARAM_TYPES else type(default).__name__
            parser.add_argument(f"--{name}", nargs="+", type=_PARSERS[kind])
    parsed, rest = parser.parse_known_args(words)
    if min(getattr(parsed, "max_tokens", [2])) < 2:
        parser.error("--max_tokens must be 2 or more, since decoding starts at the second token")
    return {name: list(dict.fromkeys(values)) or [True] for name, values in vars(parsed).items()}, rest


def param_combinations(values: Mapping[str, list[Any]], defaults: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the `params` of a spec for each combination of the values.

    A switch that is off, as it is by default, is left out, so that its cell keeps the id that it has without the flag.
    """
    for combination in itertools.product(*values.values()):
        pairs = zip(values, combination, strict=True)
        yield {name: value for name, value in pairs if not (value is False and defaults[name] is False)}


def builtin_params() -> dict[str, tuple[Any, list[str]]]:
    """Return each parameter that has a flag and a config key, with a default of its and the workloads that take it.

    A plugin's parameters have neither, since they might have the name of another setting.
    """
    params: dict[str, tuple[Any, list[str]]] = {}
    for use_case, workload in registry().workloads.items():
        backends = [name for name in workload.frameworks if not registry().backends[name].distribution]
        if not workload.distribution:
            defaults = {name: value for each in backends for name, value in workload.backend_params(each).items()}
            for name, default in defaults.items():
                params.setdefault(name, (default, []))[1].append(use_case)
    return params


def pop_param_words(settings: dict[str, Any]) -> list[str]:
    """Remove the workload parameters from the settings of a config or of the API, and return them as flags.

    `{"seq_len": [16, 64]}` gives `--seq_len 16 64`. Several values may also be one text, as in `16, 64`.
    """
    words = []
    for name in [name for name in builtin_params() if name in settings]:
        if (given := settings.pop(name)) is None:
            continue
        values = re.findall(r"[^,;\s]+", given) if isinstance(given, str) else given
        values = values.tolist() if hasattr(values, "tolist") else values
        values = values if isinstance(values, list | tuple | range) else [values]
        if not all(isinstance(value, str | Number) and not str(value).startswith("--") for value in values):
            raise UsageError(f"{name} takes one value or a list of values, not {given!r:.80}.")
        if values:
            words += [f"--{name}", *map(str, values)]
    return words
