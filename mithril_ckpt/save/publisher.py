"""Hands over an overlapped snapshot that other ranks wait for.

The training thread does that at its next optimizer step. But it may be in a collective, waiting for a rank
that is itself waiting for the snapshot.
"""

import weakref

from mithril_ckpt.agent.core import background
from mithril_ckpt.save.agent_session import Session
from mithril_ckpt.save.pending_snapshot import Flight


class Publisher:
    """Owns a thread, which sleeps until the agent says that another rank has handed the step over."""

    def __init__(self, session: Session, timeout_s: float) -> None:
        self._session, self._timeout_s = session, timeout_s
        self._flight: weakref.ref[Flight] | None = None  # A thread must keep no model alive.
        self._closed = False
        self._thread = background("mithril publisher", self._serve)

    def follow(self, flight: Flight) -> None:
        with self._session.changed:
            self._flight = weakref.ref(flight)
            self._session.changed.notify_all()

    def close(self) -> None:
        """Call once the last flight has landed."""
        with self._session.changed:
            self._closed = True
            self._session.changed.notify_all()
        self._thread.join()

    def _serve(self) -> None:
        while flight := self._next():
            flight.land_from_elsewhere(self._timeout_s)
            del flight

    def _next(self) -> Flight | None:
        with self._session.changed:
            while not self._closed:
                if flight := self._awaited():
                    self._flight = None
                    return flight
                self._session.changed.wait()
        return None

    def _awaited(self) -> Flight | None:
        flight = self._flight() if self._flight else None
        lags = (lag.snapshot for lag in self._session.pulse.lags if lag.tier == "memory")
        return flight if flight and any(lag >= flight.tracked.fate.snapshot for lag in lags) else None
