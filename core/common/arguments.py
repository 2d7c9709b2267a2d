"""The argument parser that every command shares, and the functions that parse its values."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from veribench.core.common.errors import did_you_mean

LARGEST_NUMBER = 10**9


class Parser(argparse.ArgumentParser):
    """An argument parser for which underscores and hyphens in flags are interchangeable.

    The value of a flag in `passthrough_flags` may itself begin with a hyphen, as in `--script-args "--width 512"`.
    """

    def __init__(self, *args: Any, passthrough_flags: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_abbrev = False
        self._passthrough_flags = passthrough_flags

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Rewrite each flag to the spelling with which it was declared, and parse the arguments."""
        spelling = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        words, rewritten = iter(sys.argv[1:] if args is None else args), []
        for word in words:
            name, equals, value = word.partition("=")
            flag = spelling.get(name.replace("_", "-"), name)
            if flag in self._passthrough_flags and not equals:
                following = next(words, None)
                if following is not None:  # joined to its flag, argparse cannot mistake it for another flag
                    equals, value = "=", following
            rewritten.append(flag + equals + value)
        return super().parse_known_args(rewritten, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the arguments. An unknown flag is an error that suggests the closest known one."""
        parsed, extra = self.parse_known_args(args, namespace)
        if extra:
            hint = did_you_mean(extra[0].partition("=")[0], self._option_string_actions) if extra[0][:1] == "-" else ""
            self.error(f"unrecognized arguments: {' '.join(extra)}.{hint}")
        return parsed


def positive_int(text: str) -> int:
    """Parse a whole number from 1 to LARGEST_NUMBER."""
    if not text.isdecimal() or not non_negative_int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return non_negative_int(text)


def non_negative_int(text: str) -> int:
    """Parse a whole number from 0 to LARGEST_NUMBER."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, 0 or more")
    if float(text) > LARGEST_NUMBER:
        raise argparse.ArgumentTypeError(f"a number of {len(text)} digits is over the limit of {LARGEST_NUMBER:,}")
    return int(text)


def positive_number(text: str) -> float:
    """Parse a finite number above 0."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")
    return value


def non_negative_number(text: str) -> float:
    """Parse a finite number that is 0 or more."""
    return 0.0 if re.fullmatch(r"0+(\.0*)?", text) else positive_number(text)


def percentage(text: str) -> float:
    """Parse a percentage that is 0 or more, with or without the % sign."""
    return non_negative_number(text.removesuffix("%"))


def device_name(text: str, other_kinds: Sequence[str] = ()) -> str:
    """Parse a device, and return its standard spelling.

    `cuda` and `rocm` both become `cuda:0`, as PyTorch calls them. `other_kinds` are the devices that backends add.
    """
    kinds = list(dict.fromkeys(["cpu", "mps", "cuda", *other_kinds]))
    match = re.fullmatch(r"(\w+)(?:[:.](\d{1,4}))?", text.lower())
    kind, number = (match[1], match[2]) if match else ("", None)
    if kind in ("cuda", "rocm"):
        return f"cuda:{int(number or 0)}"
    if kind not in kinds or (number and kind in ("cpu", "mps")):
        hint = did_you_mean(text, kinds) or f" Use one of: {', '.join(kinds)}."
        raise argparse.ArgumentTypeError(f"unknown device '{text}'.{hint}")
    return f"{kind}:{int(number)}" if number else kind
