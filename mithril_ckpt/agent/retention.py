"""Deletes old steps: after each commit by `keep` and `keep_every`, and sooner if the local disk is full."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.health import MAKING_ROOM
from mithril_ckpt.agent.threads import Task
from mithril_ckpt.errors import CheckpointError, StorageError
from mithril_ckpt.format import history
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import JobSpec


class LocalRetention:
    """Each node prunes its own folder. It never needs the root, whose outage it must outlast."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._commits = agent, 0
        self._spared: set[SnapshotId] = set()  # Expired, but still in use at the last run.
        self._tidied: JobSpec | None = None

    def pick(self, commits: int) -> Task | None:
        agent = self._agent
        if not agent.local or not agent.job or agent.successor:
            return None
        due = self._commits != commits or agent.ledger.staged
        if not due and (not self._spared or self._spared <= agent.ledger.in_use()):
            return None
        return partial(self._prune, agent.local, agent.job, commits, set(agent.ledger.staged))

    def _prune(self, local: DurableTier, job: JobSpec, commits: int, staged: set[SnapshotId]) -> None:
        with self._agent.lock:
            is_final = self._agent.ledger.finals().__contains__
        with _never_fatal():
            committed, _, expired = _list_steps(local, job, keep=job.settings.keep, is_final=is_final)
            with self._agent.lock:
                in_use = self._agent.ledger.in_use()
            for snapshot in sorted({*expired, *staged.difference(committed)} - in_use):
                local.delete(snapshot)
            if self._tidied is not job:
                local.tidy()
                self._tidied = job
        with self._agent.lock:
            self._commits, self._spared = commits, in_use.intersection(expired)
            self._agent.ledger.staged -= staged
            if expired & committed:  # There was room for more than `keep`.
                self._agent.health.report("local", MAKING_ROOM, None)


class RemoteRetention:
    """Whoever commits prunes the root: the coordinator, or an agent that has rescued a step."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._commits = agent, 0
        self._tidied: JobSpec | None = None

    def pick(self, commits: int) -> Task | None:
        agent = self._agent
        if commits == self._commits or not agent.root or not agent.job or agent.successor:
            return None
        return partial(self._prune, agent.root, agent.job, commits)

    def _prune(self, root: Root, job: JobSpec, commits: int) -> None:
        agent, settings, epoch = self._agent, job.settings, job.claim.epoch
        ledger = agent.ledger
        with agent.lock:
            is_final = ledger.finals().__contains__
        with _never_fatal():
            expired = set(root.expired(settings.keep, settings.keep_every, epoch, is_final=is_final))
            with agent.lock:
                expired -= ledger.uploading(job)
                expired -= {p.snapshot for p in ledger.pieces.values() if "remote" in ledger.owed(p)}
            if expired and not root.successor(job.claim):
                root.retire(sorted(expired), agent.health.advance, epoch=epoch)
            if self._tidied is not job:
                root.tidy()
                self._tidied = job
        self._commits = commits


@contextmanager
def _never_fatal() -> Iterator[None]:
    """A delete that fails must not fail a wait for a step that was stored."""
    try:
        yield
    except CheckpointError as error:
        raise StorageError(f"old steps cannot be deleted: {error}", transient=True) from None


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
    committed, started, expired = _list_steps(local, job, keep=1, is_final=lambda _: True)
    epoch = job.claim.epoch
    # Superseded steps too.
    expired |= committed.difference(history.lineage(committed, {epoch: job.claim}.get, [epoch]))
    with agent.lock:
        ledger = agent.ledger
        spare = expired.union(filter(ledger.is_left_over, started - committed))
        spare -= ledger.in_use() | ledger.uploading(job)  # Nodes may share the folder.
    return spare - committed, spare & committed


def _list_steps(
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
