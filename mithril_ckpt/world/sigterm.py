"""Whether this process has been told to end, so that a wait can tell how long it may afford to last."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from mithril_ckpt.threads import background


class _ArrivalCounter:
    """Owns the process's wakeup descriptor, to which Python writes each signal's number as it arrives."""

    def __init__(self) -> None:
        self.count = 0
        self._source, self.sink = os.pipe()
        os.set_blocking(self.sink, False)
        self._previous = signal.set_wakeup_fd(self.sink, warn_on_full_buffer=False)
        background("mithril signals", self._serve)

    def _serve(self) -> None:
        while numbers := os.read(self._source, 64):
            self.count += numbers.count(signal.SIGTERM)
            with suppress(OSError):  # An event loop may have been there first; -1 if not.
                os.write(self._previous, numbers)


_received = False
_counter: _ArrivalCounter | None = None


def count_arrivals() -> None:
    """From now on, see a caught SIGTERM even while the main thread, which calls this, runs no handler."""
    global _counter
    _counter = _counter or _ArrivalCounter()


def arrivals() -> int:
    return _counter.count if _counter else 0


def _forget_in_child() -> None:
    """A forked worker's signals are not its parent's."""
    global _counter
    counter, _counter = _counter, None
    if counter and (present := signal.set_wakeup_fd(-1)) != counter.sink:
        signal.set_wakeup_fd(present)


os.register_at_fork(after_in_child=_forget_in_child)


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
