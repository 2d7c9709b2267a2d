"""Remove home folders and paths into a Python environment from text that is made for sharing."""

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

Value = TypeVar("Value")

PATH_START = r"(?<![\w.~/\\-])"
SEPARATOR = r"[/\\]+"  # a repr doubles backslashes
# These patterns match on any machine, since a report may be rebuilt on another one.
INSTALL_FOLDER = re.compile(
    rf"""{PATH_START}(?:[A-Za-z]:)?[^\s"'=(:,\[]*[/\\](?:site-packages|dist-packages|python3\.\d+t?){SEPARATOR}"""
)
ANY_HOME = re.compile(
    rf"""{PATH_START}(?:/(?:home|Users)/[\w.@-]+|/root\b|[A-Za-z]:{SEPARATOR}Users{SEPARATOR}(?:[^/\\"']+(?=[/\\])|\w+))"""
)
FOLDER_NAME = r"""(?:(?! -)[^/\\"'])+(?<! )[/\\]"""  # may hold spaces, but ends before the next flag or path
LEADING_FOLDERS = re.compile(rf"""(?<![^\s"'=(])(?:~[/\\]|(?:[A-Za-z]:)?[/\\]{FOLDER_NAME})(?:{FOLDER_NAME})*""")
HUB_SNAPSHOT = re.compile(r".*[/\\]models--(.+?)--([^/\\]+)[/\\]snapshots[/\\]\w+[/\\]")


def without_paths(text: str, is_for_local_use: bool = False) -> str:
    """Return the text with each path made relative to its package, the working folder or `~`.

    Other paths stay as they are. `is_for_local_use` keeps other users' home folders, so that every path leads to its
    file on this machine.
    """
    if "/" not in text and "\\" not in text:
        return text
    for folder, replacement in _known_folders(_working_folder(), os.path.expanduser("~")):
        text = folder.sub(replacement, text)
    return INSTALL_FOLDER.sub("", text if is_for_local_use else ANY_HOME.sub("~", text))


def without_folders(text: str) -> str:
    """Return the text with each path outside the working folder cut down to its last name.

    This suits files that are kept for long, such as baselines and model cards. A path into the Hugging Face cache keeps
    the model's id.
    """
    return LEADING_FOLDERS.sub("", without_paths(HUB_SNAPSHOT.sub(r"\1/\2/", text)))


def _working_folder() -> str:
    with contextlib.suppress(OSError):  # the folder may have been deleted
        return os.getcwd()
    return ""


@lru_cache(maxsize=1)
def _known_folders(working: str, home: str) -> list[tuple[re.Pattern[str], str]]:
    """Return a pattern and its replacement for each of this machine's private folders, the deepest first."""
    replacements = {str(DATA.parent): "veribench/", working: ""}
    for prefix in {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}:
        replacements |= {prefix: "ENV/", str(Path(prefix, "bin")): "", str(Path(prefix, "Scripts")): ""}
    folders = [(folder, SEPARATOR, replacement) for folder, replacement in replacements.items()]
    folders.append((home, r"(?![\w-])", "~"))
    return [
        (re.compile(PATH_START + re.escape(folder).replace("\\\\", SEPARATOR) + ending), replacement)
        for folder, ending, replacement in sorted(folders, key=lambda entry: -len(entry[0]))
        if len(PureWindowsPath(folder).parts) > 1
    ]


def map_strings(value: Value, transform: Callable[[str], str]) -> Value:
    """Return a copy of `value` with `transform` applied to every string in its dataclasses and containers."""
    old: Any = value
    new = old
    if isinstance(old, str):
        new = transform(old)
    elif isinstance(old, dict):
        new = {map_strings(key, transform): map_strings(item, transform) for key, item in old.items()}
    elif isinstance(old, list | tuple | set):
        new = type(old)(map_strings(item, transform) for item in old)
    elif dataclasses.is_dataclass(old) and not isinstance(old, type):
        new = dataclasses.replace(old, **{name: map_strings(item, transform) for name, item in vars(old).items()})
    return new  # type: ignore[no-any-return]
