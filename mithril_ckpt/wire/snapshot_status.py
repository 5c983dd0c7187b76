"""How far each recent snapshot has got in each tier. Pure.

Every trainer and agent keeps a table of statuses and passes its changes on: between a trainer and its agent,
and between each agent and the coordinator. Merging is a union, so repeats and reordering do no harm, and a
restarted process gets everything back from the others. In one tier, a snapshot is:

    State      The tier is in   When
    not bound  no set           Nothing has asked for it there
    pending    `bound` alone    A trainer has saved or closed at it, or a timed schedule has picked it
    complete   `complete`       The coordinator has counted every rank's piece there
    failed     `failed`         A trainer, an agent or the coordinator has given up on it, with a `reason`

Messages may cross, so a tier can end up both complete and failed. A table that grows long forgets old
statuses, but never one that is pending in the newest job.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.wire.messages import SnapshotStatus, TierName

_SETTLED_KEPT = 256


class StatusTable:
    """Owns one process's statuses. It has no lock: in an agent, call it under the agent's."""

    def __init__(self) -> None:
        self.version = 0
        self._statuses: dict[SnapshotId, tuple[int, SnapshotStatus]] = {}  # In order of last change.

    def __getitem__(self, snapshot: SnapshotId) -> SnapshotStatus:
        entry = self._statuses.get(snapshot)
        return entry[1] if entry else SnapshotStatus(snapshot)

    def __iter__(self) -> Iterator[SnapshotStatus]:
        return (status for _, status in self._statuses.values())

    def merge(self, status: SnapshotStatus) -> SnapshotStatus:
        known = self[status.snapshot]
        merged = known if status == known else merge(known, status)
        if merged != known:
            self._store(merged)
        return merged

    def fail(self, snapshot: SnapshotId, tiers: Iterable[TierName], reason: str) -> None:
        self.merge(SnapshotStatus(snapshot, failed=frozenset(tiers), reason=reason))

    def touch(self, snapshot: SnapshotId) -> None:
        """Have a status sent again."""
        self._store(self[snapshot])

    def since(self, version: int) -> list[SnapshotStatus]:
        """What has changed since the table had this `version`, oldest change first."""
        changed = takewhile(lambda entry: entry[0] > version, reversed(self._statuses.values()))
        return [status for _, status in changed][::-1]

    def _store(self, status: SnapshotStatus) -> None:
        self.version += 1
        self._statuses.pop(status.snapshot, None)
        self._statuses[status.snapshot] = self.version, status
        if len(self._statuses) > 2 * _SETTLED_KEPT:
            newest = max(self._statuses)
            for old in list(self)[:_SETTLED_KEPT]:
                ended = (old.snapshot.epoch, old.snapshot.generation) < (newest.epoch, newest.generation)
                if ended or not old.pending:
                    del self._statuses[old.snapshot]


def merge(a: SnapshotStatus, b: SnapshotStatus) -> SnapshotStatus:
    reason = min(filter(None, (a.reason, b.reason)), default="")
    tiers = a.bound | b.bound, a.complete | b.complete, a.failed | b.failed
    not_finite = min(filter(None, (a.not_finite, b.not_finite)), default="")
    return SnapshotStatus(
        a.snapshot, *tiers, reason, a.scheduled | b.scheduled, a.final or b.final, not_finite
    )
