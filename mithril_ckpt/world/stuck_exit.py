"""Lets SIGTERM end a rank that is stuck waiting for a dead one.

`should_stop` catches SIGTERM, so that the ranks can go on to an agreed step. But when a rank dies, torchrun
sends the others the same signal, and one that is blocked in a collective never comes to that step. It would
stay until it is killed, and hold up the restart. So the process ends once all of these are true:

1. SIGTERM has come, and `should_stop` has not said so yet.
2. The main thread has stood at one place for a while, so it is not unwinding or cleaning up by itself.
3. An agent has seen another rank go without closing. Silence proves nothing: a rank may be busy, and a
   preemption ends the agents too.
4. This rank has handed over every step that another rank has. The agents store them, as after a crash.
"""

import logging
import os
import signal
import sys
import threading

from mithril_ckpt.threads import background
from mithril_ckpt.wire.messages import JobHealth
from mithril_ckpt.world import sigterm
from mithril_ckpt.world.roster import OwnAgent

logger = logging.getLogger(__name__)

_TICK_S = 0.25
_STILL_S = 2.0


class StuckExit:
    """Owns the thread that may end the process. The training thread calls it; any may `close` it."""

    def __init__(self, agent: OwnAgent, group: str) -> None:
        self._agent, self._group = agent, group
        self._earlier_signals = self._calls = 0
        self._stops = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def note_call(self, *, stops: bool) -> None:
        """After each `should_stop`. Until the first, SIGTERM has its usual effect."""
        self._calls, self._stops = self._calls + 1, stops
        if self._thread is None and threading.current_thread() is threading.main_thread():
            self._earlier_signals = sigterm.arrivals()
            sigterm.count_arrivals()
            self._thread = background("mithril stuck exit", self._serve)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(_STILL_S)

    def _serve(self) -> None:
        # Ticks are summed, not read off the clock: in a pause of this process, nothing could have moved.
        place, still_s = None, 0.0
        while not self._closed.wait(_TICK_S):
            if self._stops or sigterm.arrivals() == self._earlier_signals:
                continue
            before, place = place, (self._calls, _place_of_main_thread())
            still_s = still_s + _TICK_S if place == before else 0.0
            health = self._agent.health
            dead = [member.rank for member in health.dead if member.group == self._group]
            if still_s >= _STILL_S and dead and not self._owes_a_step(health):
                logger.error("Leaving on SIGTERM: rank %d has exited, and this rank is blocked.", dead[0])
                os._exit(128 + signal.SIGTERM)

    def _owes_a_step(self, health: JobHealth) -> bool:
        """It may be on its way to `save`, inside it, or have an overlapped copy for the `Publisher`."""
        latest = self._agent.latest()
        for awaited in (lag.snapshot for lag in health.lags if lag.tier == "memory"):
            if latest is None or awaited > latest.status.snapshot:
                return True
            if awaited == latest.status.snapshot and not latest.held and latest.awaited:
                return True
        return False


def _place_of_main_thread() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame and (frame.f_code, frame.f_lasti)
