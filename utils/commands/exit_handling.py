"""How every command handles errors, interrupts and its exit code.

Exit code 1 is a verdict on a model, so no accident may produce it: an unexpected error exits with 2.
"""

import atexit
import gc
import io
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn, TextIO

from veribench.core.common.errors import UsageError
from veribench.core.process.credentials import redact_secrets
from veribench.core.process.signals import STOP_SIGNALS
from veribench.utils.reports.text import one_line

INTERRUPTED_EXIT_CODE = 130
MAX_ERROR_LENGTH = 2000


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_command(command: Callable[[], int]) -> int:
    """Call a command, and return its exit code.

    An error is printed as one line and gives 2. Ctrl-C, SIGTERM and SIGHUP raise KeyboardInterrupt inside the command,
    and give 130.
    """
    gc.set_threshold(50_000)  # Importing and planning make many objects, and little garbage to collect.
    interrupted = threading.Event()

    def interrupt(*_: object) -> NoReturn:
        _ignore_signals()  # A second Ctrl-C must not interrupt the saving.
        interrupted.set()
        raise KeyboardInterrupt

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    previous_handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            for number, handler in previous_handlers.items():
                if number.name != "SIGHUP" or handler != signal.SIG_IGN:  # `nohup` ignores it on purpose.
                    signal.signal(number, interrupt)
            atexit.register(_ignore_signals)  # A signal while Python shuts down would only print a traceback.
        try:
            return _run_and_flush(command)
        except Exception as error:
            # An interrupt in the middle of an import comes out as some other error.
            return (
                INTERRUPTED_EXIT_CODE
                if interrupted.is_set() and not isinstance(error, UsageError)
                else _print_error(error)
            )
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def exit_code_for(statuses: Sequence[str]) -> int:
    """Return 1 if any cell failed, 0 if some passed and none failed, and 3 if every cell was skipped."""
    if "FAIL" in statuses:
        return 1
    return 0 if "PASS" in statuses else 3


def exit_quickly(code: int) -> NoReturn:
    """Exit the process without Python's final garbage collection, which takes a quarter of a second."""
    gc.freeze()
    sys.exit(code)


def _run_and_flush(command: Callable[[], int]) -> int:
    """Call the command and flush standard output, so that a closed pipe or a full disk becomes a UsageError."""
    try:
        return command()
    except OSError as error:
        if not error.filename:
            _flush("\n")  # This raises a clearer error if it was standard output that failed.
        raise
    finally:
        _flush()


def _flush(text: str = "") -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _redirect_to_null(sys.stdout)
        raise UsageError(f"cannot write to standard output: {error.strerror}.") from error


def _redirect_to_null(stream: TextIO) -> None:
    """Point a broken stream at the null device, so that Python does not try to flush it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _print_error(error: Exception) -> int:
    """Print the error as one line without credentials, and return the exit code 2."""
    if isinstance(error, UsageError):
        text = str(error)
    elif isinstance(error, OSError) and error.filename:
        text = f"cannot use {error.filename}: {error.strerror}.{_log_traceback(error)}"
    else:
        text = f"unexpected {type(error).__name__}: {str(error)[:300]}.{_log_traceback(error)}"
    if len(text) > MAX_ERROR_LENGTH:
        text = f"{text[: MAX_ERROR_LENGTH // 2]} ... {text[-MAX_ERROR_LENGTH // 2 :]}"
    try:
        print(f"error: {one_line(redact_secrets(text))}", file=sys.stderr, flush=True)
    except OSError:
        _redirect_to_null(sys.stderr)
    return 2


def _log_traceback(error: Exception) -> str:
    """Write the traceback to a file, and return a sentence that names it, or nothing if that fails.

    The file is in the temporary folder, since the output folder may be what caused the error.
    """
    try:
        with tempfile.NamedTemporaryFile("wb", prefix="veribench-", suffix=".log", delete=False) as log:
            log.write(redact_secrets("".join(traceback.format_exception(error))).encode(errors="backslashreplace"))
    except OSError:
        return ""
    return f" The traceback is in {log.name}"
