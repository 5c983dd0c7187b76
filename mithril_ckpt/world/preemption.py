"""Turns a signal to any rank into one step at which all ranks stop.

The ranks share one key. It holds the furthest position that any of them has passed, until a signalled rank
names the next one as the stop. No rank can have passed that, so all of them will come to it.

A position is a step and the number of rollbacks before it, so positions grow even when steps go back.
Each generation of a replica group has a key of its own, since a newcomer has seen no rollback.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from mithril_ckpt.world import sigterm
from mithril_ckpt.world.bounded_store import BoundedStore

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_STOP = b"stop "


class _Position(NamedTuple):
    rollbacks: int = 0
    step: int = -1


class _StopKey:
    """One rank's side of one key."""

    def __init__(self, store: BoundedStore, key: str) -> None:
        self.store, self.key = store, key
        self._seen = b""
        self._own = _Position()

    def stops_at(self, step: int, *, wanted: bool) -> bool:
        own = self._own = _Position(self._own.rollbacks + (step < self._own.step), step)
        while True:
            shared = _Position(*map(int, self._seen.removeprefix(_STOP).split()))
            if self._seen.startswith(_STOP):
                return own >= shared
            if wanted:
                wish = _STOP + b"%d %d" % max(own, _Position(shared.rollbacks, shared.step + 1))
            elif own > shared:
                wish = b"%d %d" % own
            else:
                return False
            self._seen = self.store.compare_set(self.key, self._seen, wish)

    def has_stop(self, *, look: bool) -> bool:
        return ((look and self.store.peek(self.key)) or self._seen).startswith(_STOP)


class Preemption:
    """One Checkpointer's signal handlers. They pass each signal on to those that they replaced."""

    def __init__(self) -> None:
        self.signals = 0
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}
        self._closed = False
        self._stop_key: _StopKey | None = None
        self._inherited = False  # An earlier generation had a stop, whose rank may be gone by now.
        _remove_handlers(Preemption._is_closed)

    def should_stop(self, step: int, store: BoundedStore | None, key: str) -> bool:
        self.install()
        if store is None:
            return self.signals > 0
        stop_key = self._stop_key
        if stop_key is None or (stop_key.store, stop_key.key) != (store, key):
            if stop_key:  # A store that was left for another may be gone.
                self._inherited |= stop_key.has_stop(look=stop_key.store is store)
            stop_key = self._stop_key = _StopKey(store, key)
        return stop_key.stops_at(step, wanted=self.signals > 0 or self._inherited)

    def install(self) -> None:
        # Not before the first `should_stop`: a loop that never asks must still die of SIGTERM.
        if not self._previous and _on_main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}

    def release(self) -> None:
        """Give the signals back until the next `should_stop`. Call it on the main thread."""
        _remove_handlers(lambda owner: owner is self)
        self._previous = {}

    def close(self) -> None:
        """Signals have their old effect from now on. This takes no lock, and any thread may call it."""
        self._closed = True
        _remove_handlers(Preemption._is_closed)

    def _is_closed(self) -> bool:
        return self._closed

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.signals += 1
        if number == signal.SIGTERM:
            sigterm.note()
        previous = _skip(self._previous.get(number), number, Preemption._is_closed)
        # Only the main thread can take a handler away, so a closed one may still be in place.
        left_over = self._closed and signal.getsignal(number) == self._handle
        if callable(previous):
            previous(number, frame)
        # A forked worker inherits this handler, and its parent ends it with SIGTERM.
        elif (left_over or os.getpid() != self._pid) and previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _skip(handler: Any, number: int, gone: Callable[[Preemption], bool]) -> Any:
    """Checkpointers need not close in the order in which they opened."""
    while isinstance(owner := getattr(handler, "__self__", None), Preemption) and gone(owner):
        handler = owner._previous.get(number)
    return handler


def _remove_handlers(gone: Callable[[Preemption], bool]) -> None:
    for number in _SIGNALS if _on_main_thread() else ():
        present = signal.getsignal(number)
        if (wanted := _skip(present, number, gone)) is not present:
            signal.signal(number, signal.SIG_DFL if wanted is None else wanted)
