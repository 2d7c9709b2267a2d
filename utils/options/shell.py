"""Between a command line as text and its words."""

import os
import shlex
import subprocess

from veribench.core.errors import UsageError


def split_words(text: str, flag: str) -> list[str]:
    try:
        # A backslash in a Windows path is no escape.
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError as error:
        raise UsageError(f"cannot read {flag} {text!r}: {str(error).lower()}.") from error


def join(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
