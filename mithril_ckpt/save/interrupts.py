"""Keeps Ctrl-C, and any other handler that raises, out of the moments in which a slot changes hands."""

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, at ten times the cost.
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, cast

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers run when the block ends. A second signal gets through, in case it is stuck."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {n: handler for n in _SIGNALS if callable(handler := _signal.getsignal(n))}
    held: dict[int, FrameType | None] = {}
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if holding and number not in held:
            held[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in reversed(handlers.items()):
                _signal.signal(number, handler)
        finally:
            holding = False  # If a handler cut that short, `hold` stays in place for the rest, and passes on.
        for number, frame in held.items():
            handlers[number](number, frame)


def interruptible_condition() -> threading.Condition:
    """The usual one enters and leaves in Python, where Ctrl-C can leave its lock held for good."""
    lock = threading.RLock()
    kind = type("Condition", (threading.Condition,), {"__enter__": lock.__enter__, "__exit__": lock.__exit__})
    return cast(threading.Condition, kind(lock))
