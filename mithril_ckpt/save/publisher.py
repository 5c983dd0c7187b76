"""Hands over an overlapped snapshot that other ranks wait for.

The training thread does that at its next optimizer step. But it may be in a collective, waiting for a rank
that is itself waiting for the snapshot.
"""

import weakref

from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.pending_snapshot import PendingSnapshot
from mithril_ckpt.threads import background


class Publisher:
    """Owns a thread, which sleeps until the agent says that another rank has handed the step over."""

    def __init__(self, session: AgentSession, timeout_s: float) -> None:
        self._session, self._timeout_s = session, timeout_s
        self._pending: weakref.ref[PendingSnapshot] | None = None  # A thread must keep no model alive.
        self._closed = False
        self._thread = background("mithril publisher", self._serve)

    def follow(self, pending: PendingSnapshot) -> None:
        with self._session.changed:
            self._pending = weakref.ref(pending)
            self._session.changed.notify_all()

    def close(self) -> None:
        """Call once the last snapshot has been handed over."""
        with self._session.changed:
            self._closed = True
            self._session.changed.notify_all()
        self._thread.join()

    def _serve(self) -> None:
        while pending := self._next():
            pending.hand_over_from_elsewhere(self._timeout_s)
            del pending

    def _next(self) -> PendingSnapshot | None:
        with self._session.changed:
            while not self._closed:
                if pending := self._awaited():
                    self._pending = None
                    return pending
                self._session.changed.wait()
        return None

    def _awaited(self) -> PendingSnapshot | None:
        pending = self._pending() if self._pending else None
        lags = (lag.snapshot for lag in self._session.health.lags if lag.tier == "memory")
        return pending if pending and any(lag >= pending.tracked.status.snapshot for lag in lags) else None
