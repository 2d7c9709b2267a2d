"""Keeps home folders and paths into an environment out of what is made for sharing."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from veribench.utils.config import DATA

Shown = TypeVar("Shown")

STARTS = r"(?<![\w.~/\\-])"
SEPARATOR = r"[/\\]+"  # doubled in a repr
# These hold for any machine, since a report may be made again on another.
INSTALLED = re.compile(
    rf"""{STARTS}(?:[A-Za-z]:)?[^\s"'=(:,\[]*[/\\](?:site-packages|dist-packages|python3\.\d+t?){SEPARATOR}"""
)
ANY_HOME = re.compile(
    rf"""{STARTS}(?:/(?:home|Users)/[\w.@-]+|/root\b|[A-Za-z]:{SEPARATOR}Users{SEPARATOR}(?:[^/\\"']+(?=[/\\])|\w+))"""
)
SPACED_FOLDER = r"""(?:(?! -)[^/\\"'])+(?<! )[/\\]"""  # which ends before the next flag or path
FOLDERS = re.compile(rf"""(?<![^\s"'=(])(?:~[/\\]|(?:[A-Za-z]:)?[/\\]{SPACED_FOLDER})(?:{SPACED_FOLDER})*""")
IN_THE_HUB = re.compile(r".*[/\\]models--(.+?)--([^/\\]+)[/\\]snapshots[/\\]\w+[/\\]")


def without_paths(text: str, is_for_here: bool = False) -> str:
    """A path starts at its package, at the working folder or at `~`. Any other stays as it is.

    `is_for_here` leaves other people's home folders, so that on this machine each path still leads to its file.
    """
    if "/" not in text and "\\" not in text:
        return text
    for folder, stand_in in _known_folders(_working_folder(), os.path.expanduser("~")):
        text = folder.sub(stand_in, text)
    return INSTALLED.sub("", text if is_for_here else ANY_HOME.sub("~", text))


def without_folders(text: str) -> str:
    """For what is kept for long: a path outside the working folder shrinks to its last name."""
    return FOLDERS.sub("", without_paths(IN_THE_HUB.sub(r"\1/\2/", text)))


def _working_folder() -> str:
    with contextlib.suppress(OSError):  # it was deleted
        return os.getcwd()
    return ""


@lru_cache(maxsize=1)
def _known_folders(working: str, home: str) -> list[tuple[re.Pattern[str], str]]:
    """The deepest first."""
    inside = {str(DATA.parent): "veribench/", working: ""}
    for prefix in {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}:
        inside |= {prefix: "ENV/", str(Path(prefix, "bin")): "", str(Path(prefix, "Scripts")): ""}
    found = [(folder, SEPARATOR, stand_in) for folder, stand_in in inside.items()]
    found.append((home, r"(?![\w-])", "~"))
    return [
        (re.compile(STARTS + re.escape(folder).replace("\\\\", SEPARATOR) + ending), stand_in)
        for folder, ending, stand_in in sorted(found, key=lambda each: -len(each[0]))
        if len(PureWindowsPath(folder).parts) > 1
    ]


def in_every_text(value: Shown, change: Callable[[str], str]) -> Shown:
    """A copy of nested dataclasses and containers."""
    old: Any = value
    new = old
    if isinstance(old, str):
        new = change(old)
    elif isinstance(old, dict):
        new = {in_every_text(key, change): in_every_text(each, change) for key, each in old.items()}
    elif isinstance(old, list | tuple | set):
        new = type(old)(in_every_text(each, change) for each in old)
    elif dataclasses.is_dataclass(old) and not isinstance(old, type):
        new = dataclasses.replace(old, **{name: in_every_text(each, change) for name, each in vars(old).items()})
    return new  # type: ignore[no-any-return]
