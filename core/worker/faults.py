"""Turns an exception from a benchmark into a status and a one-line reason."""

import contextlib
import re
import sys
import traceback

from veribench.core.common.errors import Failure, ServerError, Skip, UsageError
from veribench.core.common.notices import COLOUR_CODES, Fault, kind_of, notice
from veribench.core.process.credentials import log_server_text, redact_secrets
from veribench.core.schema import Status

OUT_OF_MEMORY = re.compile(
    r"out ?of ?(device|host)?memory|can(no|')t allocate memory|(failed|unable) to allocate|bad[_ ]alloc|ALLOC_FAILED"
    r"|(not enough|insufficient|requires more system) memory",
    re.IGNORECASE,
)
MAX_REASON_LENGTH = 600


def describe_root_cause(error: BaseException) -> str:
    """Return the type and first paragraph of the error's root cause, which libraries may bury in advice."""
    while error.__cause__:
        error = error.__cause__
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {first_paragraph}"


def status_and_reason(error: BaseException) -> tuple[Status, str]:
    """Return SKIP or FAIL for an exception, with a one-line reason that holds no secret.

    The reason of a FAIL is a Notice that carries its fault. The traceback of an unexpected error is printed, and so
    ends up in the cell's log.
    """
    text = " ".join(COLOUR_CODES.sub("", redact_secrets(str(error))).encode(errors="replace").decode().split())
    if isinstance(error, ServerError):
        log_server_text(error.server_text)
    if isinstance(error, Skip):
        return "SKIP", text or "the benchmark skipped itself without giving a reason"
    if not isinstance(error, Failure) or error.__context__:  # a plain Failure needs no traceback
        with contextlib.suppress(OSError):  # the log's disk may be full
            print(redact_secrets("".join(traceback.format_exception(error))), file=sys.stderr)
    name = type(error).__name__
    summary = text if isinstance(error, Failure | UsageError) else f"{name}: {text}".removesuffix(": ")
    if len(summary) > MAX_REASON_LENGTH:
        summary = f"{summary[:MAX_REASON_LENGTH]}..."
    if isinstance(error, MemoryError) or name == "OutOfMemoryError" or OUT_OF_MEMORY.search(text):
        return "FAIL", Fault.OUT_OF_MEMORY.message(summary)
    return "FAIL", notice(kind_of(next(iter(error.args), None)) or Fault.EXCEPTION, summary)
