"""Every wait of a trainer for its agent: none is endless, and each error says what was missing."""

import time
import weakref
from collections.abc import Callable

from mithril_ckpt.errors import CheckpointError, StorageError, Timeout, name_ranks, warn
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import Options
from mithril_ckpt.save.agent_session import AgentSession, Tracked
from mithril_ckpt.wire.messages import TierFault, TierName

Subject = tuple[SnapshotId, TierName] | None
_CHECK_S = 0.1


def _describe(fault: TierFault) -> str:
    if fault.full:
        return f"the {fault.tier} tier of node {fault.node} is full: {fault.message}"
    return (
        f"the {fault.tier} tier of node {fault.node} has been failing for {fault.age_s:g} s: {fault.message}"
    )


def _outlook(fault: TierFault) -> str:
    if fault.full and not fault.pruning:
        return "Training goes on without that tier, and steps reach the root from memory."
    if fault.full:
        return "Training goes on."
    if fault.transient or fault.pruning:
        return "Training goes on while the agent tries again."
    return "The agent tries again, but a call that has to wait for that tier will raise."


class Waiter:
    def __init__(self, session: AgentSession, options: Options) -> None:
        self._session, self._options = session, options
        self.changed = session.changed
        self.hung_up = False  # No more news will come.
        # Here, since handles keep this alive: the collector clears weak references that only garbage holds.
        self.handles: list[tuple[weakref.ref[object], Tracked]] = []
        self._warned: set[tuple[TierName, bool]] = set()
        self.handle_wait_s = 0.0  # On the thread that saves; elsewhere a wait holds up no training.

    def open_handles(self) -> list[tuple[weakref.ref[object], Tracked]]:
        """Those that somebody holds, and could still wait on."""
        return [
            (handle, t) for handle, t in self.handles if handle() and t.status.pending and not t.abandoned
        ]

    def check(self) -> None:
        """Raise if this process may not go on saving; warn once of each outage."""
        session, limit_s = self._session, self._options.max_outage_s
        if error := session.error:
            raise type(error)(*error.args)
        # A missing coordinator is only news to a call that waits for it.
        faults = [fault for fault in session.pulse.faults if fault.tier != "memory"]
        self._warned &= {(fault.tier, fault.pruning) for fault in faults}
        for fault in faults:
            if limit_s is not None and fault.age_s > limit_s and not fault.pruning:
                raise StorageError(
                    f"{_describe(fault)} That is past max_outage={limit_s:g}. Earlier steps are intact.",
                    transient=fault.transient,
                )
            # A peer's agent that is restarting is back within a second or so.
            if (fault.tier, fault.pruning) not in self._warned and (fault.tier != "peer" or fault.age_s > 5):
                self._warned.add((fault.tier, fault.pruning))
                warn(f"{_describe(fault)} {_outlook(fault)}")

    def until(
        self, ready: Callable[[], bool], subject: Callable[[], Subject], limit_s: float | None = None
    ) -> None:
        """Wait at most `limit_s` in all, or by default the Checkpointer's timeout without progress."""
        session = self._session
        patience_s = self._options.timeout_s if limit_s is None else limit_s
        with session.changed:
            deadline_s, progress = time.monotonic() + patience_s, session.pulse.progress
            before = {(fault.tier, fault.node): fault.attempts for fault in session.pulse.faults}
            while not ready():
                self.check()
                about = subject()
                for fault in session.pulse.faults:
                    # Only after a fresh attempt, in case the cause was put right just before this call.
                    fresh = fault.attempts > before.get((fault.tier, fault.node), 0) + 1
                    if about and fault.tier == about[1] and fresh and not fault.transient:
                        raise StorageError(
                            f"{about[0]} is not stored: {_describe(fault)} Earlier steps are intact."
                        )
                if limit_s is None and session.pulse.progress != progress:
                    deadline_s, progress = time.monotonic() + patience_s, session.pulse.progress
                if (left_s := deadline_s - time.monotonic()) <= 0:
                    raise self._timeout(about, patience_s)
                session.changed.wait(min(left_s, _CHECK_S))

    def _timeout(self, about: Subject, waited_s: float) -> CheckpointError:
        pulse = self._session.pulse
        if about is None:
            return Timeout(
                f"no slot came free in {waited_s:g} s: a reader holds them, or the agent is stopped"
            )
        causes = [
            f"{name_ranks(lag.ranks, lag.count)} did not save step {lag.snapshot.step}. Every rank must call "
            "save() with the same steps; if they all do, that rank is dead or stuck."
            if lag.tier == "memory"
            else f"it waits for {name_ranks(lag.ranks, lag.count)}."
            for lag in pulse.lags
            if lag.tier in ("memory", about[1]) and lag.snapshot <= about[0]
        ][:1]
        causes += [
            fault.message if fault.tier == "memory" else _describe(fault) for fault in pulse.faults[:2]
        ]
        cause = " Also, ".join(causes) or "the tier is slow or the agent is stopped. Raise the timeout."
        return Timeout(f"{about[0]} is not complete in the {about[1]} tier after {waited_s:g} s: {cause}")
