"""A local tier that is full deletes its own older steps. If that is not enough, steps go past it."""

from collections.abc import Callable
from contextlib import suppress

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.health import MAKING_ROOM
from mithril_ckpt.errors import StorageError
from mithril_ckpt.format import history
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.wire.messages import JobSpec


def with_room(agent: Agent, local: DurableTier, write: Callable[[], object]) -> StorageError | None:
    """Call `write`, and again after each step that can go. Returns the error if it never fits."""
    deleted: set[SnapshotId] = set()  # A stranger's file can keep a step's folder in the listing.
    while True:
        with suppress(DiskFull):  # Once may pass: retention, or another program, is about to free some.
            write()
            return None
        try:
            write()
            return None
        except DiskFull as error:
            unfinished, older = _spare(agent, local)
            if (snapshot := min(unfinished - deleted or older - deleted, default=None)) is None:
                return StorageError(str(error), transient=True)
        local.delete(snapshot)
        deleted.add(snapshot)
        if snapshot not in unfinished:
            notice = f"{local.where} has room for fewer steps than `keep`, so older ones are deleted early."
            agent.health.report("local", MAKING_ROOM, StorageError(notice, transient=True))


def _spare(agent: Agent, local: DurableTier) -> tuple[set[SnapshotId], set[SnapshotId]]:
    """Steps that will never be complete here, and complete ones but the tip. None awaits upload."""
    with agent.lock:
        job = agent.job if local is agent.local and not agent.successor else None
    if job is None:
        return set(), set()
    committed, started, expired = list_steps(local, job, keep=1, is_final=lambda _: True)
    epoch = job.claim.epoch
    # Superseded steps too.
    expired |= committed.difference(history.lineage(committed, {epoch: job.claim}.get, [epoch]))
    with agent.lock:
        ledger = agent.ledger
        spare = expired.union(filter(ledger.is_left_over, started - committed))
        spare -= ledger.in_use() | ledger.uploading(job)  # Nodes may share the folder.
    return spare - committed, spare & committed


def list_steps(
    local: DurableTier, job: JobSpec, *, keep: int | None, is_final: Callable[[SnapshotId], bool]
) -> tuple[set[SnapshotId], set[SnapshotId], set[SnapshotId]]:
    """The committed steps, the started ones, and those that `keep` does not cover. None of a later epoch."""
    epoch = job.claim.epoch
    committed = {snapshot for snapshot in local.committed() if snapshot.epoch <= epoch}
    started = {snapshot for snapshot in local.started() if snapshot.epoch <= epoch}
    claim_of = {epoch: job.claim}.get
    expired = history.expired(
        committed, started, claim_of, keep=keep, epochs=[epoch], is_extra=local.is_extra, is_final=is_final
    )
    return committed, started, set(expired)
