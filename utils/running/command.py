"""What every command does about errors, interrupts and closed pipes."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from veribench.core.errors import UsageError
from veribench.utils.reports.text import one_line

INTERRUPTED = 130
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _interrupt(*_: object) -> NoReturn:
    for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the saving short
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def run_command(command: Callable[[], int]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        # `nohup` ignores SIGHUP on purpose.
        heeded = [n for n in _STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        for number in heeded:
            signal.signal(number, _interrupt)
    try:
        return command()
    except UsageError as error:
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
