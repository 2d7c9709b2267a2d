"""From an exception in a benchmark to a status and a one-line reason."""

import contextlib
import re
import sys
import traceback

from veribench.core.common.errors import Failure, ServerError, Skip, UsageError
from veribench.core.common.notices import COLOUR_CODES, Fault, kind_of, notice
from veribench.core.process.credentials import hidden, quote_the_server
from veribench.core.schema import Status

OUT_OF_MEMORY = re.compile(
    r"out ?of ?(device|host)?memory|can(no|')t allocate memory|(failed|unable) to allocate|bad[_ ]alloc|ALLOC_FAILED"
    r"|(not enough|insufficient|requires more system) memory",
    re.IGNORECASE,
)


def real_cause(error: BaseException) -> str:
    """The first paragraph of the error at the root, for libraries that wrap theirs in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10) * 2)[0]}"


def explain(error: BaseException) -> tuple[Status, str]:
    """Also prints the traceback, which ends up in the cell's log."""
    text = " ".join(COLOUR_CODES.sub("", hidden(str(error))).encode(errors="replace").decode().split())
    if isinstance(error, ServerError):
        quote_the_server(error.words)
    if isinstance(error, Skip):
        return "SKIP", text or "the benchmark skipped itself without giving a reason"
    if not isinstance(error, Failure) or error.__context__:  # a Failure says all there is to say
        with contextlib.suppress(OSError):  # the log's disk may be full
            print(hidden("".join(traceback.format_exception(error))), file=sys.stderr)
    name = type(error).__name__
    summary = text if isinstance(error, Failure | UsageError) else f"{name}: {text}".removesuffix(": ")
    summary = summary if len(summary) <= 600 else f"{summary[:600]}..."
    if isinstance(error, MemoryError) or name == "OutOfMemoryError" or OUT_OF_MEMORY.search(text):
        return "FAIL", Fault.OUT_OF_MEMORY.saying(summary)
    return "FAIL", notice(kind_of(next(iter(error.args), None)) or Fault.EXCEPTION, summary)
