"""Every wait of a trainer for its agent: none is endless, and each error says what was missing."""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from mithril_ckpt.errors import CheckpointError, StorageError, Timeout, name_ranks
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import Options
from mithril_ckpt.save.agent_session import AgentSession, Tracked
from mithril_ckpt.save.alerts import Alerts, describe
from mithril_ckpt.wire.messages import TIERS, TierName

Subject = tuple[SnapshotId, TierName] | None
_CHECK_S = 0.1


class Waiter:
    """Owns the list of handles that may still wait. Any thread may wait; only the training one adds to it."""

    def __init__(self, session: AgentSession, options: Options, alerts: Alerts) -> None:
        self._session, self._options, self._alerts = session, options, alerts
        self.changed = session.changed
        # Here, since handles keep this alive: the collector clears weak references that only garbage holds.
        self._handles: list[tuple[weakref.ref[object], Tracked]] = []
        self.handle_wait_s = 0.0  # On the thread that saves; elsewhere a wait holds up no training.

    def add_handle(self, handle: object, tracked: Tracked) -> None:
        live = [(ref, step) for ref, step in self._handles if ref() and step.awaited]
        self._handles = [*live, (weakref.ref(handle), tracked)]

    def count_handle_wait(self, waited_s: float) -> None:
        self.handle_wait_s += waited_s

    def awaited_by_handle(self) -> Subject:
        """A step that some handle could still wait for, and its tier."""
        steps = (step for ref, step in self._handles if ref())
        return next(((s.status.snapshot, tier) for s in steps for tier in TIERS if tier in s.awaited), None)

    def serve_handles(self) -> None:
        with suppress(CheckpointError):
            self.until(lambda: not self.awaited_by_handle(), self.awaited_by_handle)

    def drain(self, tiers: tuple[TierName, ...] = TIERS) -> None:
        """Wait until every step is in those of these tiers that it is bound for, or never will be."""

        def oldest() -> Subject:
            steps = self._session.steps.items()
            return next(
                ((name, tier) for tier in tiers for name, step in steps if tier in step.awaited), None
            )

        self.until(lambda: oldest() is None, oldest)

    def reached(self, tracked: Tracked, tier: TierName) -> bool:
        """Whether a step is complete in a tier. Raises if it never will be, or we would not hear of it."""
        self._alerts.raise_if_lost(tracked, tier)
        status = tracked.status
        if self._session.detached and tier not in status.complete:
            raise CheckpointError(
                f"{status.snapshot} was not complete in the {tier} tier when its Checkpointer went away. The "
                "agent still stores what it holds; open a new Checkpointer and see steps()."
            )
        return tier in status.complete

    def until(
        self, ready: Callable[[], bool], subject: Callable[[], Subject], limit_s: float | None = None
    ) -> None:
        """Wait at most `limit_s` in all, or by default the Checkpointer's timeout without progress."""
        session = self._session
        patience_s = self._options.timeout_s if limit_s is None else limit_s
        with session.changed:
            deadline_s, progress = time.monotonic() + patience_s, session.health.progress
            before = {(fault.tier, fault.node): fault.attempts for fault in session.health.faults}
            while not ready():
                self._alerts.check()
                about = subject()
                for fault in session.health.faults:
                    # Only after a fresh attempt, in case the cause was put right just before this call.
                    fresh = fault.attempts > before.get((fault.tier, fault.node), 0) + 1
                    if about and fault.tier == about[1] and fresh and not fault.transient:
                        raise StorageError(
                            f"{about[0]} is not stored: {describe(fault)} Earlier steps are intact."
                        )
                if limit_s is None and session.health.progress != progress:
                    deadline_s, progress = time.monotonic() + patience_s, session.health.progress
                if (left_s := deadline_s - time.monotonic()) <= 0:
                    raise self._timeout(about, patience_s)
                session.changed.wait(min(left_s, _CHECK_S))

    def _timeout(self, about: Subject, waited_s: float) -> CheckpointError:
        health = self._session.health
        if about is None:
            return Timeout(
                f"no slot came free in {waited_s:g} s: a reader holds them, or the agent is stopped"
            )
        causes = [
            f"{name_ranks(lag.ranks, lag.count)} did not save step {lag.snapshot.step}. Every rank must call "
            "save() with the same steps; if they all do, that rank is dead or stuck."
            if lag.tier == "memory"
            else f"it waits for {name_ranks(lag.ranks, lag.count)}."
            for lag in health.lags
            if lag.tier in ("memory", about[1]) and lag.snapshot <= about[0]
        ][:1]
        causes += [
            fault.message if fault.tier == "memory" else describe(fault) for fault in health.faults[:2]
        ]
        cause = " Also, ".join(causes) or "the tier is slow or the agent is stopped. Raise the timeout."
        return Timeout(f"{about[0]} is not complete in the {about[1]} tier after {waited_s:g} s: {cause}")
