"""The signals that ask a command to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds them back until the block has ended, for work that must be done whole or not at all."""
    held: list[int] = []
    earlier = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    earlier[number] = handler
                    signal.signal(number, lambda number, _: held.append(number))
        yield
    finally:
        for number, handler in earlier.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # a handler that ran meanwhile may have shut them all out
                signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
