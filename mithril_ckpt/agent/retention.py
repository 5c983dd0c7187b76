"""Deletes old steps: after each commit by `keep` and `keep_every`, and sooner if the local disk is full.

In a large job, a step has too many objects for one node to list and delete. So the coordinator decides what
goes from the root, deals the pieces out among the nodes that it has links to, and sweeps up what they leave.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.health import MAKING_ROOM
from mithril_ckpt.agent.system import Task
from mithril_ckpt.errors import CheckpointError, StorageError
from mithril_ckpt.format import history
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.root import Root, Share
from mithril_ckpt.wire.messages import JobSpec, TierName

_FEW_RANKS = 32  # One node deletes the steps of such a job.


class Retention:
    """The work of a tier's retention thread."""

    def __init__(self, agent: Agent, tier: TierName) -> None:
        self._agent, self._tier, self._commits = agent, tier, 0
        self._spared: set[SnapshotId] = set()  # Expired on the local tier, but still in use at the last run.
        self._tidied: JobSpec | None = None

    def pick(self, commits: int) -> Task | None:
        agent, ledger = self._agent, self._agent.ledger
        target, staged = (agent.local, set(ledger.staged)) if self._tier == "local" else (agent.root, set())
        if not target or not agent.job or agent.successor:
            return None
        if ledger.to_delete and isinstance(target, Root):
            return partial(self._delete_share, target, agent.job, ledger.to_delete)
        due = self._commits != commits or staged or (self._spared and self._spared - ledger.in_use())
        return partial(self._prune, target, agent.job, commits, staged) if due else None

    def _prune(self, target: DurableTier, job: JobSpec, commits: int, staged: set[SnapshotId]) -> None:
        spared, had_room = set[SnapshotId](), False
        with _failing_no_wait():
            if isinstance(target, Root):
                self._prune_root(target, job)
                target.sweep_parts()
            else:
                spared, had_room = self._prune_local(target, job, staged)
            if self._tidied is not job:
                target.tidy()
                self._tidied = job
        self._commits, self._spared = commits, spared
        self._agent.ledger.unstage(staged)
        if had_room:  # For more than `keep`.
            self._agent.health.report("local", MAKING_ROOM, None)

    def _prune_local(
        self, local: DurableTier, job: JobSpec, staged: set[SnapshotId]
    ) -> tuple[set[SnapshotId], bool]:
        """Each node prunes its own folder. It never needs the root, whose outage it must outlast."""
        is_final = self._agent.ledger.finals().__contains__
        window = job.settings.keep_local
        committed, _, expired, superseded = _list_steps(
            local, job, keep=window or job.settings.keep, is_final=is_final
        )
        expired.update(superseded[:-window] if window else ())  # Or each rollback would add a window.
        in_use = self._agent.ledger.in_use()
        if not committed:  # Steps only pass through so far, and the next will need the parts of the last.
            local.sweep_parts()
        for snapshot in sorted((expired | (staged - committed)) - in_use):
            local.delete(snapshot)
        if committed:
            local.sweep_parts()
        return expired & in_use, bool(expired & committed)

    def _prune_root(self, root: Root, job: JobSpec) -> None:
        """Whoever commits prunes the root: the coordinator, or an agent that has rescued a step."""
        ledger, settings, epoch = self._agent.ledger, job.settings, job.claim.epoch
        found = root.expired(settings.keep, settings.keep_every, epoch, is_final=ledger.finals().__contains__)
        if (expired := set(found) - ledger.in_use_at_root(job)) and not root.successor(job.claim):
            root.retire(
                sorted(expired),
                self._agent.health.advance,
                epoch=epoch,
                hand_out=partial(self._hand_out, root),
            )

    def _hand_out(self, root: Root, snapshots: list[SnapshotId]) -> None:
        agent = self._agent
        with agent.lock:
            is_large = agent.coordinator and agent.coordinator.world > _FEW_RANKS
            links = agent.downlinks.free_to_delete() if is_large else []
        if links:
            shares = root.shares(snapshots, len(links) + 1)[1:]  # The first is this node's.
            with agent.lock:
                agent.downlinks.have_deleted(dict(zip(links, shares, strict=True)))

    def _delete_share(self, root: Root, job: JobSpec, share: Share) -> None:
        with _failing_no_wait():
            if not root.successor(job.claim):
                root.retire_share(share, epoch=job.claim.epoch)
        self._agent.ledger.deleted(share)


@contextmanager
def _failing_no_wait() -> Iterator[None]:
    """Trouble with old steps must not fail a wait for a step that was stored."""
    try:
        yield
    except CheckpointError as error:
        raise StorageError(f"old steps cannot be deleted: {error}", transient=True) from None


def with_room(agent: Agent, local: DurableTier, write: Callable[[], object]) -> StorageError | None:
    """Call `write`, and again after each step that can go. Returns the error if it never fits."""
    deleted: set[SnapshotId] = set()  # A stranger's file can keep a step's folder in the listing.
    while True:
        for _ in range(2):  # Once may pass: retention, or another program, is about to free some.
            try:
                write()
                return None
            except DiskFull as error:
                full = StorageError(str(error), transient=True)
        unfinished, older = _spare(agent, local)
        if (snapshot := next((one for one in (*unfinished, *older) if one not in deleted), None)) is None:
            return full
        local.delete(snapshot)
        local.sweep_parts()
        deleted.add(snapshot)
        if snapshot not in unfinished:
            option = "keep_local" if agent.job and agent.job.settings.keep_local else "keep"
            notice = (
                f"{local.where} has room for fewer steps than `{option}`, so older ones are deleted early."
            )
            agent.health.report("local", MAKING_ROOM, StorageError(notice, transient=True))


def _spare(agent: Agent, local: DurableTier) -> tuple[list[SnapshotId], list[SnapshotId]]:
    """In the order in which they should go: steps that will never be complete here, and complete ones.

    Of those the superseded go first. The tip and the newest healthy step stay.
    """
    if not (job := agent.job_writing_to(local)):
        return [], []
    steps = _list_steps(local, job, keep=1, is_final=lambda _: True)
    expired = steps.expired.union(steps.superseded)
    spare = agent.ledger.spare(job, expired, steps.started - steps.committed)
    complete = sorted(
        spare & steps.committed, key=lambda snapshot: (snapshot not in steps.superseded, snapshot)
    )
    return sorted(spare - steps.committed), complete


class _LocalSteps(NamedTuple):
    committed: set[SnapshotId]
    started: set[SnapshotId]
    expired: set[SnapshotId]  # Those that `keep` does not cover.
    superseded: list[SnapshotId]  # Oldest first.


def _list_steps(
    local: DurableTier, job: JobSpec, *, keep: int | None, is_final: Callable[[SnapshotId], bool]
) -> _LocalSteps:
    """None of a later epoch."""
    epoch = job.claim.epoch
    committed = {snapshot for snapshot in local.committed() if snapshot.epoch <= epoch}
    started = {snapshot for snapshot in local.started() if snapshot.epoch <= epoch}

    def claim_of(wanted: int) -> Claim | None:
        told = map(local.claim_told_by, sorted(s for s in committed if s.epoch == wanted))
        return job.claim if wanted == epoch else next(filter(None, told), None)

    expired = history.expired(
        committed,
        started,
        claim_of,
        keep=keep,
        epochs=[epoch],
        is_extra=local.is_extra,
        is_final=is_final,
        marks_of=local.marks,
    )
    superseded = committed.difference(history.lineage(committed, claim_of, [epoch]))
    return _LocalSteps(committed, started, set(expired), sorted(superseded))
