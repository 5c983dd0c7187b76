"""What a trainer says of failing or slow tiers, and of lost or unhealthy steps. Each thing is said once."""

from mithril_ckpt.errors import SnapshotDropped, StorageError, warn
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import Options
from mithril_ckpt.save.agent_session import AgentSession, Tracked
from mithril_ckpt.wire.messages import TIERS, TierFault, TierName

_DROPS_IN_A_ROW = 3


def dropped(tracked: Tracked, tier: TierName) -> SnapshotDropped | None:
    status = tracked.status
    if tier in status.complete or not (tier in status.failed or tracked.abandoned):
        return None
    what = "was dropped" if "memory" in status.failed else f"will not be complete in the {tier} tier"
    return SnapshotDropped(
        f"{status.snapshot} {what}: {status.reason or tracked.abandoned}. Earlier steps are intact."
    )


def describe(fault: TierFault) -> str:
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


class Alerts:
    """Owns the memory of what has been said. Its callers are the training thread and the waits of handles."""

    def __init__(self, session: AgentSession, options: Options) -> None:
        self._session, self._options = session, options
        self.dropped_steps = 0
        self._drops_in_a_row = 0
        self._outages: set[tuple[TierName, bool]] = set()
        self._slow: set[TierName] = set()
        self._has_blamed_best = False
        self._unmarked: str | None = ""  # A warning to give; None once it has been.
        # The newest steps that the local tier has lost, and has completed.
        self._passed_local = self._reached_local = SnapshotId(0, 0, 0)
        self._unhealthy = self._healthy = SnapshotId(0, 0, 0)  # The newest of each.

    def check(self) -> None:
        """Raise if this process may not go on saving; warn once of each outage."""
        session, limit_s = self._session, self._options.max_outage_s
        if error := session.error:
            raise type(error)(*error.args)
        # A missing coordinator is only news to a call that waits for it.
        faults = [fault for fault in session.health.faults if fault.tier != "memory"]
        self._outages &= {(fault.tier, fault.pruning) for fault in faults}
        for fault in faults:
            if limit_s is not None and fault.age_s > limit_s and not fault.pruning:
                raise StorageError(
                    f"{describe(fault)} That is past max_outage={limit_s:g}. Earlier steps are intact.",
                    transient=fault.transient,
                )
            # A peer's agent that is restarting is back within a second or so.
            if (fault.tier, fault.pruning) not in self._outages and (fault.tier != "peer" or fault.age_s > 5):
                self._outages.add((fault.tier, fault.pruning))
                warn(f"{describe(fault)} {_outlook(fault)}")

    def slow_tier(self, tier: TierName, waited_s: float, *, unscheduled: bool) -> None:
        if unscheduled and tier == "remote":  # A best step, or just once the last healthy one.
            if self._options.keep_best and not self._has_blamed_best:
                self._has_blamed_best = True
                warn(
                    f"save() waited {waited_s:.2f} s for the upload of a step that keep_best picked. If that "
                    "happens often, give its metric at fewer steps, or add a local_dir. This is said once."
                )
        elif tier in self._options.every and tier not in self._slow:
            self._slow.add(tier)
            warn(
                f"save() waited {waited_s:.2f} s because the {tier} tier is slower than "
                f"{tier}_every={self._options.every[tier]} asks. Raise {tier}_every, or make it a "
                "timedelta, which never stalls training but needs slots=3 or more"
                f"{' and no keep_every' if tier == 'remote' else ''}. This is said once."
            )

    def raise_if_lost(self, tracked: Tracked, tier: TierName) -> None:
        if error := dropped(tracked, tier):
            tracked.raised = True
            raise error

    def last_word_on(self, tracked: Tracked, tier: TierName) -> SnapshotDropped | None:
        """For `close`: the loss to raise, in place of a warning, unless it is no news."""
        tracked.warned = True
        return None if tracked.abandoned or tracked.raised else dropped(tracked, tier)

    def note_unmarked(self, warning: str) -> None:
        """From any thread."""
        if self._unmarked == "":
            self._unmarked = warning

    def review_health(self) -> None:
        """Warn of the first in each series of steps that have NaN or infinity."""
        if warning := self._unmarked:
            self._unmarked = None
            warn(warning)
        first = None
        with self._session.changed:
            for snapshot, tracked in self._session.steps.items():
                if tracked.status.not_finite and snapshot > self._unhealthy:
                    if self._healthy > self._unhealthy or snapshot.epoch != self._unhealthy.epoch:
                        first = first or tracked.status
                    self._unhealthy = snapshot
                elif "memory" in tracked.status.complete and not tracked.status.not_finite:
                    self._healthy = max(self._healthy, snapshot)
        if first:
            warn(
                f"{first.snapshot} has NaN or infinity in {first.not_finite}. It is saved, and marked as not "
                "healthy; so are any like it that follow, without another warning. If the run has a healthy "
                "step, the last one is kept, and restore(state, healthy=True) goes back to it."
            )

    def review(self) -> None:
        """Say which steps were lost, and have the session forget those that need nothing more."""
        self.review_health()
        with self._session.changed:
            losses = [loss for tracked in self._session.steps.values() if (loss := self._news_of(tracked))]
            self._session.forget_settled()
        if self._drops_in_a_row >= _DROPS_IN_A_ROW and losses:
            self._drops_in_a_row = 0
            raise SnapshotDropped(f"{_DROPS_IN_A_ROW} steps in a row were lost. The last: {losses[-1]}")
        for loss in losses:
            warn(str(loss))

    def _news_of(self, tracked: Tracked) -> SnapshotDropped | None:
        status, loss = tracked.status, None
        if not tracked.counted and "memory" in status.complete | status.failed:
            tracked.counted = True
            self._drops_in_a_row = 0 if "memory" in status.complete else self._drops_in_a_row + 1
            self.dropped_steps += "memory" not in status.complete
        lost = [tier for tier in TIERS if tier in (status.failed & status.bound) - status.complete]
        unplanned = [tier for tier in lost if tier != "peer" and tier not in self._options.timed]
        if unplanned and not tracked.raised and not tracked.warned:
            tracked.warned = True
            # A full disk is passed by step after step, and the first of those speaks for all.
            if unplanned != ["local"] or self._passed_local <= self._reached_local:
                loss = dropped(tracked, unplanned[0])
            if unplanned == ["local"]:
                self._passed_local = max(self._passed_local, status.snapshot)
        if "local" in status.complete:
            self._reached_local = max(self._reached_local, status.snapshot)
        return loss
