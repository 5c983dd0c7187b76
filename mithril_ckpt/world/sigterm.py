"""Whether this process has been told to end, so that a wait can tell how long it may afford to last."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received = False


def received() -> bool:
    return _received


def note() -> None:
    global _received
    _received = True


@contextmanager
def noting() -> Iterator[None]:
    """For the time of a wait, see a SIGTERM that the program's own handler takes. That handler still runs."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def pass_on(number: int, frame: FrameType | None) -> None:
        note()
        handler(number, frame)

    try:
        signal.signal(signal.SIGTERM, pass_on)
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is pass_on:
            signal.signal(signal.SIGTERM, handler)
