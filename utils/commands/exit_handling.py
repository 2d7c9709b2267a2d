"""What every command does about errors, interrupts and its output. Exit 1 is a verdict, so no accident gives it."""

import atexit
import gc
import io
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn, TextIO

from veribench.core.common.errors import UsageError
from veribench.core.process.credentials import hidden
from veribench.core.process.signals import STOP_SIGNALS
from veribench.utils.reports.text import one_line

INTERRUPTED = 130
LONGEST_ERROR = 2000


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_command(command: Callable[[], int]) -> int:
    interrupted = threading.Event()

    def interrupt(*_: object) -> NoReturn:
        _ignore_signals()  # a second Ctrl-C must not cut the saving short
        interrupted.set()
        raise KeyboardInterrupt

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    earlier = {}
    try:
        if threading.current_thread() is threading.main_thread():
            earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            for number, handler in earlier.items():
                if number.name != "SIGHUP" or handler != signal.SIG_IGN:  # `nohup` ignores it on purpose
                    signal.signal(number, interrupt)
            atexit.register(_ignore_signals)  # while Python shuts down, one would only print a traceback
        try:
            return _with_its_output_written(command)
        except Exception as error:
            # An interrupt in the middle of an import comes out as some other error.
            return INTERRUPTED if interrupted.is_set() and not isinstance(error, UsageError) else _report(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def leave(code: int) -> NoReturn:
    gc.freeze()  # or Python spends a quarter of a second collecting on its way out
    sys.exit(code)


def _with_its_output_written(command: Callable[[], int]) -> int:
    try:
        return command()
    except OSError as error:
        if not error.filename:
            _flush("\n")  # which raises if it was the output that failed
        raise
    finally:
        _flush()


def _flush(text: str = "") -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _discard(sys.stdout)
        raise UsageError(f"cannot write to standard output: {error.strerror}.") from error


def _discard(stream: TextIO) -> None:
    """Or Python would try to write it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _report(error: Exception) -> int:
    if isinstance(error, UsageError):
        text = str(error)
    elif isinstance(error, OSError) and error.filename:
        text = f"cannot use {error.filename}: {error.strerror}.{_logged(error)}"
    else:
        text = f"unexpected {type(error).__name__}: {str(error)[:300]}.{_logged(error)}"
    if len(text) > LONGEST_ERROR:
        text = f"{text[: LONGEST_ERROR // 2]} ... {text[-LONGEST_ERROR // 2 :]}"
    try:
        print(f"error: {one_line(hidden(text))}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)
    return 2


def _logged(error: Exception) -> str:
    """In the temporary folder, since the output folder may be the very trouble."""
    try:
        with tempfile.NamedTemporaryFile("wb", prefix="veribench-", suffix=".log", delete=False) as log:
            log.write(hidden("".join(traceback.format_exception(error))).encode(errors="backslashreplace"))
    except OSError:
        return ""
    return f" The traceback is in {log.name}"
