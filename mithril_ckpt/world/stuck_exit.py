"""Lets SIGTERM end a rank that is stuck waiting for a dead one.

`should_stop` catches SIGTERM, so that the ranks can go on to an agreed step. But when a rank dies, torchrun
sends the others the same signal, and one that is blocked in a collective never comes to that step. It would
stay until it is killed, and hold up the restart. So the process ends once all of these are true:

1. SIGTERM has come.
2. The main thread has stood at one place for a while, so it is not unwinding or cleaning up by itself.
3. Another rank is known to be dead.
4. This rank has handed over every snapshot that another rank has. The agent stores them, as after a crash.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable

from mithril_ckpt.threads import background
from mithril_ckpt.world import sigterm
from mithril_ckpt.world.siblings import Siblings

logger = logging.getLogger(__name__)

_TICK_S = 0.25
_STILL_S = 2.0
_HAND_OVER_S = 20.0


class StuckExit:
    """Owns the thread that may end the process. The training thread calls it; any may `close` it."""

    def __init__(self, siblings: Siblings, owes_snapshot: Callable[[], bool]) -> None:
        self._siblings, self._owes_snapshot = siblings, owes_snapshot
        self._earlier_signals = self._calls = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def note_call(self, *, stops: bool) -> None:
        """After each `should_stop`. Until the first, SIGTERM has its usual effect."""
        self._calls += 1
        if stops:
            self._siblings.note_stop()
        if self._thread is None and threading.current_thread() is threading.main_thread():
            self._earlier_signals = sigterm.arrivals()
            sigterm.count_arrivals()
            self._thread = background("mithril stuck exit", self._serve)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(_STILL_S)
        self._siblings.close()

    def _serve(self) -> None:
        # Ticks are summed, not read off the clock: a pause of this process says nothing about another.
        place, still_s = None, 0.0
        while not self._closed.wait(_TICK_S):
            self._siblings.beat()
            if sigterm.arrivals() == self._earlier_signals:
                continue
            before, place = place, (self._calls, _place_of_main_thread())
            still_s = still_s + _TICK_S if place == before else 0.0
            if still_s >= _STILL_S and (finding := self._siblings.find_dead(_TICK_S)):
                self._leave(finding)

    def _leave(self, finding: str) -> None:
        for _ in range(int(_HAND_OVER_S / _TICK_S)):
            if not self._owes_snapshot() or self._closed.wait(_TICK_S):
                break
        if not self._closed.is_set():
            logger.error("Leaving on SIGTERM: %s, and this rank is blocked. Saved steps are intact.", finding)
            os._exit(128 + signal.SIGTERM)


def _place_of_main_thread() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame.f_code, frame.f_lasti)
