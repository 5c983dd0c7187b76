"""Decides when a snapshot is complete in a tier, and picks the steps of timed schedules. Pure.

The agent of a job's first node coordinates. Every agent sends it a receipt when a rank's piece reaches a
tier, and it keeps a tally of the ranks for each snapshot and tier. Agents send their receipts again whenever
they reconnect, so a coordinator that dies loses nothing.

    State     Event                                                    Next
    unseen    `arrive` with the first receipt                          counting
    counting  The last rank arrives in memory or at its peers          complete
    counting  The last rank arrives in the local or the remote tier    ready
    ready     `acknowledge`, once the agent has seen that no other     complete
              job has taken the run over, and committed if remote
    counting  A rank skips the step, or the pieces leave a gap in      failed, in every tier
              the shared state, before it is complete in memory

A timed schedule picks a snapshot as that completes in memory, if the interval has passed and the tier has
no other snapshot pending. A failing local tier gives up its pending one rather than hold the remote back.

A snapshot that has NaN or infinity binds the healthy one before it for the root. Both that and a timed pick
are announced together with the completion, since no agent frees a slot before it hears of a newer step.
"""

from collections.abc import Collection
from itertools import islice

from mithril_ckpt.errors import RANKS_NAMED, name_ranks
from mithril_ckpt.format.pieces import Receipt, SnapshotId, balanced
from mithril_ckpt.wire.messages import DURABLE, TIERS, JobSpec, Lag, SnapshotStatus, TierName
from mithril_ckpt.wire.snapshot_status import StatusTable


class Coordinator:
    """Owns one job's tallies, and writes to its agent's status table. Call it under the agent's lock."""

    def __init__(self, job: JobSpec, statuses: StatusTable, now_s: float) -> None:
        self.job, self.statuses = job, statuses
        self.world = sum(len(node.ranks) for node in job.nodes)
        self.progress = 0
        self.ready: dict[tuple[SnapshotId, TierName], list[Receipt]] = {}
        self.in_memory: list[Receipt] = []  # Of the newest snapshot that is complete there.
        self._tallies: dict[TierName, dict[SnapshotId, dict[int, Receipt]]] = {tier: {} for tier in TIERS}
        self._newest: dict[int, SnapshotId] = {}  # By rank.
        self._picked_at_s: dict[TierName, float] = dict.fromkeys(DURABLE, now_s)

    def arrive(self, receipt: Receipt, tier: TierName, now_s: float, failing: Collection[str] = ()) -> None:
        """A rank's piece has reached a tier. Each rank's memory arrivals must come in order."""
        snapshot, tallies = receipt.snapshot, self._tallies[tier]
        tally = tallies.get(snapshot)
        if not receipt.rank < receipt.world == self.world or not (tally or self.job.wrote(snapshot)):
            return
        if tier == "memory":
            self._check_order(receipt)
        if tally is None:
            if self._has_ended(snapshot, tier) or (snapshot, tier) in self.ready:
                return
            tally = tallies[snapshot] = {}
        self.progress += receipt.rank not in tally
        tally[receipt.rank] = receipt
        if len(tally) < self.world or self._has_ended(snapshot, tier):
            return
        receipts = list(tallies.pop(snapshot).values())
        if not balanced(receipts):
            self._fail(
                snapshot,
                "the ranks do not cover its shared state between them: a DTensor, DDP parameter or "
                "mc.Replicated value is missing on some of its ranks, or differs in shape, dtype, sharding "
                "or plain values; or the parts of an mc.Shards leave a hole, overlap, or are missing on one "
                "of their holders. If an optimizer splits DDP state among ranks, wrap it in mc.PerRank",
            )
        elif tier == "memory":
            self.in_memory = receipts
            due = self._due(now_s, failing)
            self._complete(SnapshotStatus(snapshot, due, frozenset({tier}), scheduled=due))
        elif tier == "peer":
            self._complete(SnapshotStatus(snapshot, complete=frozenset({"memory", tier})))
        else:
            self.ready[snapshot, tier] = receipts

    def acknowledge(self, snapshot: SnapshotId, tier: TierName) -> None:
        self.ready.pop((snapshot, tier), None)
        self.progress += 1
        self._complete(SnapshotStatus(snapshot, complete=frozenset({"memory", tier})))

    def lags(self) -> tuple[Lag, ...]:
        """For each tier, who the oldest unfinished snapshot waits for. Drops tallies that have ended."""
        found = []
        for tier, tallies in self._tallies.items():
            for ended in [snapshot for snapshot in tallies if self._has_ended(snapshot, tier)]:
                del tallies[ended]
            if tallies:
                tally = tallies[oldest := min(tallies)]
                missing = (rank for rank in range(self.world) if rank not in tally)
                found.append(Lag(oldest, tier, tuple(islice(missing, RANKS_NAMED)), self.world - len(tally)))
        return tuple(found)

    def _complete(self, news: SnapshotStatus) -> None:
        known = self.statuses[news.snapshot]
        if known.not_finite and not known.complete:
            earlier = (s for s in self.statuses if s.snapshot < known.snapshot and self.job.wrote(s.snapshot))
            last = max((s for s in earlier if s.complete), key=lambda s: s.snapshot, default=None)
            if last and not last.not_finite:
                self.statuses.merge(SnapshotStatus(last.snapshot, bound=frozenset({"remote"})))
        self.statuses.merge(news)

    def _has_ended(self, snapshot: SnapshotId, tier: TierName) -> bool:
        status = self.statuses[snapshot]
        return tier in status.complete or tier in status.failed

    def _check_order(self, receipt: Receipt) -> None:
        """A rank that has saved a later step will never save an earlier one."""
        snapshot, rank, unsaved = receipt.snapshot, receipt.rank, self._tallies["memory"]
        for earlier, tally in unsaved.items():
            if earlier < snapshot and rank not in tally and not self._has_ended(earlier, "memory"):
                self._skipped(earlier, [rank])
        # This looks at every rank, so only a snapshot's first receipt may come here.
        if snapshot not in unsaved and not self._has_ended(snapshot, "memory"):
            ahead = [other for other, newest in self._newest.items() if newest > snapshot and other != rank]
            if ahead:
                self._skipped(snapshot, ahead)
        self._newest[rank] = max(snapshot, self._newest.get(rank, snapshot))

    def _skipped(self, snapshot: SnapshotId, ranks: list[int]) -> None:
        advice = "Call save() with the same steps on all ranks"
        self._fail(snapshot, f"{name_ranks(ranks)} did not save it. {advice}")

    def _fail(self, snapshot: SnapshotId, reason: str) -> None:
        if not self._has_ended(snapshot, "memory"):
            self.statuses.fail(snapshot, TIERS, reason)

    def _due(self, now_s: float, failing: Collection[str]) -> frozenset[TierName]:
        """The timed tiers that take this step. At most one slot is ever held for them."""
        settings = self.job.settings
        intervals = {"local": settings.local_interval_s, "remote": settings.remote_interval_s}
        due = {
            tier
            for tier in DURABLE
            if (interval_s := intervals[tier]) is not None and now_s - self._picked_at_s[tier] >= interval_s
        }
        if not due:
            return frozenset()
        pending = [status for status in self.statuses if self.job.wrote(status.snapshot) and status.pending]
        if any("remote" in status.pending for status in pending):
            due.discard("remote")
        if settings.local_interval_s is not None:
            if "remote" in due:
                due.add("local")  # The upload goes by way of the disk in any case.
            for status in pending:
                if "local" not in status.pending:
                    continue
                # One that is ready will complete, and nodes delete what they have of a step that failed.
                if "remote" not in due or "local" not in failing or (status.snapshot, "local") in self.ready:
                    return frozenset()
                # A broken disk must not keep steps from the remote tier.
                reason = "the local tier was failing, and a newer step took its turn"
                self.statuses.fail(status.snapshot, ["local"], reason)
        self._picked_at_s.update(dict.fromkeys(due, now_s))
        return frozenset(due)
