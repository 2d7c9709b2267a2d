"""The errors that are shown to the user as a sentence, without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """A flag, an input file or the output folder cannot be used. Commands exit with code 2."""


class MachineError(UsageError):
    """The machine has a problem, such as a full disk. It stops the run, and never counts against a cell."""


class PlanningError(UsageError):
    """A model exists, but no cell can be planned for it. It becomes a SKIP if any other cell can run."""


class NothingToExport(UsageError):
    """A model has no verified cell whose export passes its checks. This is a verdict, so commands exit with code 1."""

    def __init__(self, sentences: list[str]) -> None:
        super().__init__(" ".join(sentences))
        self.sentences = sentences


class OutOfTime(Exception):
    """The time budget of --tune leaves no room for a step, or ended during it."""


class Skip(Exception):
    """Raised by a benchmark that cannot run here. The message says why and what to do."""


class SkipModel(Skip):
    """The model's files or data cannot be used, so its other cells are skipped too, without trying again."""


class Failure(Exception):
    """Raised by a benchmark whose runtime misbehaved. The message becomes the FAIL's reason."""


class ServerError(Failure):
    """A server answered with an error. Its text, `server_text`, goes to the log and never into the message."""

    def __init__(self, message: str, server_text: str) -> None:
        super().__init__(message)
        self.server_text = server_text


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the one or two closest known names, or "" if none is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=2, cutoff=0.6)
    if len(close) > 1:  # offer the runner-up only if it is about as close
        best, second = (difflib.SequenceMatcher(None, name.lower(), match).ratio() for match in close)
        close = close[: 1 if second < best - 0.05 else 2]
    return f" Did you mean {' or '.join(by_lower[match] for match in close)}?" if close else ""


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for an unknown name, which suggests a close one or else lists the known names."""
    choices = list(known)
    hint = did_you_mean(name, choices) or (f" Choose from: {', '.join(choices)}." if choices else "")
    return UsageError(f"unknown {kind} '{name}'.{hint}")
