"""What is known of recent snapshots. Pure.

Trainers, agents and the coordinator each keep a book and pass changes along. Merging is a union, so
repeats and reordering do no harm, and a restarted process gets everything back from the others.
"""

from collections.abc import Iterator

from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.wire.messages import Fate

_SETTLED_KEPT = 256


class FateBook:
    def __init__(self) -> None:
        self.version = 0
        self._fates: dict[SnapshotId, tuple[int, Fate]] = {}  # In order of last change.

    def __getitem__(self, snapshot: SnapshotId) -> Fate:
        entry = self._fates.get(snapshot)
        return entry[1] if entry else Fate(snapshot)

    def __iter__(self) -> Iterator[Fate]:
        return (fate for _, fate in self._fates.values())

    def merge(self, fate: Fate) -> Fate:
        known = self[fate.snapshot]
        merged = known if fate == known else merge(known, fate)
        if merged != known:
            self._store(merged)
        return merged

    def touch(self, snapshot: SnapshotId) -> None:
        """Have a fate sent again."""
        self._store(self[snapshot])

    def since(self, version: int) -> list[Fate]:
        changed = []
        for changed_at, fate in reversed(self._fates.values()):
            if changed_at <= version:
                break
            changed.append(fate)
        return changed[::-1]

    def _store(self, fate: Fate) -> None:
        self.version += 1
        self._fates.pop(fate.snapshot, None)
        self._fates[fate.snapshot] = self.version, fate
        if len(self._fates) > 2 * _SETTLED_KEPT:
            newest = max(self._fates)
            for old in list(self)[:_SETTLED_KEPT]:
                ended = (old.snapshot.epoch, old.snapshot.generation) < (newest.epoch, newest.generation)
                if ended or not old.pending:
                    del self._fates[old.snapshot]


def merge(a: Fate, b: Fate) -> Fate:
    reason = min(filter(None, (a.reason, b.reason)), default="")
    tiers = a.bound | b.bound, a.complete | b.complete, a.failed | b.failed
    return Fate(a.snapshot, *tiers, reason, a.scheduled | b.scheduled, a.final or b.final)
