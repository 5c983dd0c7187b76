"""Deletes what `keep` and `keep_every` no longer cover, after each commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.committer import Committer
from mithril_ckpt.agent.disk_space import list_steps
from mithril_ckpt.agent.health import MAKING_ROOM
from mithril_ckpt.agent.threads import Task
from mithril_ckpt.errors import CheckpointError, StorageError
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import JobSpec


class LocalRetention:
    """Each node prunes its own folder. It never needs the root, whose outage it must outlast."""

    def __init__(self, agent: Agent, committer: Committer) -> None:
        self._agent, self._committer = agent, committer
        self._commits = 0
        self._spared: set[SnapshotId] = set()  # Expired, but still in use at the last run.
        self._tidied: JobSpec | None = None

    def pick(self) -> Task | None:
        agent = self._agent
        if not agent.local or not agent.job or agent.successor:
            return None
        due = self._commits != self._committer.commits or agent.ledger.staged
        if not due and (not self._spared or self._spared <= agent.ledger.in_use()):
            return None
        return partial(self._prune, agent.local, agent.job, self._committer.commits, set(agent.ledger.staged))

    def _prune(self, local: DurableTier, job: JobSpec, commits: int, staged: set[SnapshotId]) -> None:
        with self._agent.lock:
            is_final = self._agent.ledger.finals().__contains__
        with _never_fatal():
            committed, _, expired = list_steps(local, job, keep=job.settings.keep, is_final=is_final)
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

    def __init__(self, agent: Agent, committer: Committer) -> None:
        self._agent, self._committer = agent, committer
        self._commits = 0
        self._tidied: JobSpec | None = None

    def pick(self) -> Task | None:
        agent, commits = self._agent, self._committer.commits
        if commits == self._commits or not agent.root or not agent.job or agent.successor:
            return None
        return partial(self._prune, agent.root, agent.job, commits)

    def _prune(self, root: Root, job: JobSpec, commits: int) -> None:
        agent, settings, epoch = self._agent, job.settings, job.claim.epoch
        with agent.lock:
            is_final = agent.ledger.finals().__contains__
        with _never_fatal():
            expired = set(root.expired(settings.keep, settings.keep_every, epoch, is_final=is_final))
            with agent.lock:
                ledger = agent.ledger
                expired -= ledger.uploading(job)
                expired -= {
                    piece.snapshot for piece in ledger.pieces.values() if "remote" in ledger.owed(piece)
                }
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
