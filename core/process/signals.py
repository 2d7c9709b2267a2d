"""The signals that ask a command to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Delay the stop signals until the block has ended, for work that must not be left half done.

    Outside the main thread it does nothing.
    """
    received: list[int] = []
    previous_handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                if handler not in (signal.SIG_IGN, None):
                    previous_handlers[number] = handler
                    signal.signal(number, lambda number, _: received.append(number))
        yield
    finally:
        for number, handler in previous_handlers.items():
            # A handler that ran in the meantime may have chosen to ignore all further signals.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
