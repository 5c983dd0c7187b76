"""Which snapshots a restore can choose from, and which of them retention may delete. Pure.

Each job claims an epoch, and records the snapshot that it resumed from, so a run's snapshots form a tree. A
restore chooses from the *lineage*: the path from the tree's *tip* back to the start. If a job saves steps 1
to 4, and the next resumes from 2 and saves its own 3, the lineage is the new 3, then 2 and 1. The first
job's 3 and 4 are *superseded*.

The tip is the latest snapshot, unless a later claim is a rollback: then it is where that claim resumed, even
if nothing saved since has survived. A claim that merely took the newest step within its reach moves nothing.

A tier keeps part of the lineage. A step is *extra* if no schedule asked the tier for it: it was rescued at a
crash, stored at a stop or at `close`, pinned or flushed.

    The tip                        Always stays. If it is a finished run's last, it is one of `keep`
    A step that is not extra       The newest `keep` of them stay
    Extra steps since the last     The newest `keep` of them stay, so that the tip has a recent fallback
      that was not
    Any other extra step           Stays only to fill up `keep`, newest first
    A superseded step              Stays until it is older than all of those
    An unfinished step             May be a scheduled one on its way, so it stays as long as that would;
                                   but only until the tip is more than `keep` epochs later
    A pinned step                  Stays in the root, as do the multiples of `keep_every` in the lineage
    The newest healthy step        Stays, as do unfinished ones after it: one may be about to take its place
    A best step                    Stays in the root: the best of the lineage, and the best of all steps.
                                   So does an unfinished one that may be, for `keep` epochs or generations
"""

from collections.abc import Callable, Collection, Iterable
from itertools import islice, takewhile

from mithril_ckpt.format.marks import Marks, winners
from mithril_ckpt.format.metrics import Best
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Claim

ClaimOf = Callable[[int], Claim | None]
"""The claim of an epoch, or None if it cannot be read."""
MarksOf = Callable[[SnapshotId], Marks | None]
"""Of an unfinished snapshot, what rank 0's receipt says. None if there is no record to go by."""


def rollback_target(
    snapshots: Iterable[SnapshotId], claim_of: ClaimOf, epochs: Iterable[int]
) -> SnapshotId | None:
    """Where the last rollback among `epochs` went, if none of these snapshots was saved since."""
    latest = max((snapshot.epoch for snapshot in snapshots), default=0)
    for epoch in sorted((epoch for epoch in epochs if epoch > latest), reverse=True):
        claim = claim_of(epoch)
        if claim and claim.rollback and claim.resumed_from and claim.resumed_from.epoch < epoch:
            return claim.resumed_from
    return None


def lineage(
    snapshots: Iterable[SnapshotId], claim_of: ClaimOf, epochs: Iterable[int] = ()
) -> list[SnapshotId]:
    """The tip and its ancestors, newest first. `epochs` are the claimed ones, where a rollback may be."""
    ordered = sorted(snapshots, reverse=True)
    found: list[SnapshotId] = []
    if not ordered:
        return found
    limit = rollback_target(ordered, claim_of, epochs) or ordered[0]
    for snapshot in ordered:
        while snapshot.epoch < limit.epoch:
            claim = claim_of(limit.epoch)
            if claim is None or (claim.resumed_from and claim.resumed_from.epoch >= limit.epoch):
                limit = snapshot  # The parent is unknown: go by step numbers alone.
            elif claim.resumed_from is None:
                return found
            else:
                limit = claim.resumed_from
        # A later generation may save a step again, or go back to an earlier one.
        below = found[-1].step if found else limit.step + 1
        if snapshot <= limit and snapshot.step < min(below, limit.step + 1):
            found.append(snapshot)
    return found


def has_gone_back_to(step: int, tip: SnapshotId, claim_of: ClaimOf) -> bool:
    """Whether `tip` descends from a job that asked to resume from this step, and has got further."""
    snapshot = tip if tip.step > step else None
    while snapshot and snapshot.step >= step and (claim := claim_of(snapshot.epoch)):
        parent = claim.resumed_from
        if claim.asked and parent and parent.step == step:
            return True
        snapshot = parent if parent and parent.epoch < claim.epoch else None
    return False


def best_steps(
    snapshots: Collection[SnapshotId], present: Collection[SnapshotId], marks_of: MarksOf
) -> set[SnapshotId]:
    """By the latest snapshot's `keep_best`. A rollback loses neither the best, nor the best in reach."""
    if not (best := _rule_of(snapshots, marks_of)):
        return set()
    steps = {snapshot: marks for snapshot in snapshots if (marks := marks_of(snapshot))}
    within_reach = {snapshot: steps[snapshot] for snapshot in present if snapshot in steps}
    return {*winners(best, steps), *winners(best, within_reach)}


def _rule_of(snapshots: Collection[SnapshotId], marks_of: MarksOf) -> Best | None:
    """The latest snapshot's. Until some step scores under it, as with a mistyped metric, the one before."""
    known = filter(None, map(marks_of, sorted(snapshots, reverse=True)))
    if not (latest := next(known, Marks())).best:
        return None
    steps = [latest, *known]
    rules = dict.fromkeys(marks.best for marks in steps if marks.best)
    return next((rule for rule in rules if any(m.score(rule) is not None for m in steps)), latest.best)


def _may_become_best(snapshot: SnapshotId, present: list[SnapshotId], marks_of: MarksOf, keep: int) -> bool:
    """After a crash, agents store their newest step first. A better one may still be on its way."""
    tip = present[0]
    is_recent = (tip.epoch - snapshot.epoch or tip.generation - snapshot.generation) <= keep
    if not is_recent or not (best := _rule_of(present, marks_of)):
        return False
    steps = {one: marks for one in (*present, snapshot) if (marks := marks_of(one))}
    return snapshot not in steps or snapshot in winners(best, steps)


def expired(
    committed: Collection[SnapshotId],
    unfinished: Collection[SnapshotId],
    claim_of: ClaimOf,
    *,
    keep: int | None,
    keep_every: int | None = None,
    exempt: Collection[SnapshotId] = (),
    epochs: Collection[int] = (),
    is_extra: Callable[[SnapshotId], bool] = lambda _: False,
    is_final: Callable[[SnapshotId], bool] = lambda _: False,
    marks_of: MarksOf = lambda _: Marks(),
    keeps_best: bool = False,
) -> list[SnapshotId]:
    """What a tier may delete, oldest first. `is_extra` and `marks_of` read records, so only as needed."""
    present = lineage(committed, claim_of, epochs)
    if keep is None or len(present) < keep:
        return []
    tip = present[0]
    counted = list(islice((s for s in present if (s == tip and is_final(s)) or not is_extra(s)), keep))
    kept = {tip, *counted, *takewhile(is_extra, present[:keep])}
    kept.update([snapshot for snapshot in present if snapshot not in kept][: max(0, keep - len(kept))])
    oldest = min(kept)
    older = {*present, *(snapshot for snapshot in committed if snapshot < oldest)} - kept
    older.update(
        snapshot
        for snapshot in {*unfinished}.difference(committed)
        if (len(counted) == keep and snapshot < oldest) or snapshot.epoch + keep < tip.epoch
    )
    if keep_every:
        # An unfinished snapshot must not push a committed one of the same step out of the lineage.
        lasting = {*present, *lineage({*present, *older}, claim_of)}
        older -= {snapshot for snapshot in lasting if snapshot.step % keep_every == 0}
    if not (older := older.difference(exempt)):
        return []
    healthy = next((s for s in present if (marks := marks_of(s)) and not marks.not_finite), None)
    if healthy != tip:
        older -= {healthy, *(s for s in older.difference(committed) if healthy is None or s > healthy)}
    if keeps_best:
        older -= best_steps(committed, present, marks_of)
        older -= {s for s in older.difference(committed) if _may_become_best(s, present, marks_of, keep)}
    return sorted(older)
