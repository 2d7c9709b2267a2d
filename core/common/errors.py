"""The errors that are told to the user as a sentence, without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad flags, input files or output folder. Commands exit with 2."""


class MachineTrouble(UsageError):
    """A full disk or the like. It stops the run, and never becomes a verdict on a cell."""


class Unplannable(UsageError):
    """About one model, which exists. It becomes that model's SKIP if any other cell can run."""


class NotExported(UsageError):
    """A model has no cell that is proven and whose export passes its checks. It is a verdict: commands exit with 1."""

    def __init__(self, sentences: list[str]) -> None:
        super().__init__(" ".join(sentences))
        self.sentences = sentences


class Skip(Exception):
    """Raised by a benchmark that cannot run here. The message says why and what to do."""


class Unavailable(Skip):
    """The model's files cannot be had, so its other cells need not try again."""


class Failure(Exception):
    """Raised by a benchmark whose runtime misbehaved. The message becomes the FAIL's reason."""


class ServerError(Failure):
    """A server answered with an error. Its own `words` go to the log, and are no part of the message."""

    def __init__(self, message: str, words: str) -> None:
        super().__init__(message)
        self.words = words


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the closest known names, with a leading space; empty if none is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=2, cutoff=0.6)
    if len(close) > 1:  # offer the runner-up only if it is about as close
        best, second = (difflib.SequenceMatcher(None, name.lower(), match).ratio() for match in close)
        close = close[: 1 if second < best - 0.05 else 2]
    return f" Did you mean {' or '.join(by_lower[match] for match in close)}?" if close else ""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    choices = list(known)
    hint = suggestion(name, choices) or (f" Choose from: {', '.join(choices)}." if choices else "")
    return UsageError(f"unknown {kind} '{name}'.{hint}")
