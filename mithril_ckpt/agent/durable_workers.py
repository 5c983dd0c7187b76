"""The workers that write, commit and prune the durable tiers, and how far they have got."""

from msgspec.structs import replace

from mithril_ckpt.agent.agent import PRUNING, Agent
from mithril_ckpt.agent.committer import Committer
from mithril_ckpt.agent.flusher import Flusher
from mithril_ckpt.agent.retention import LocalRetention, RemoteRetention
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.worker import Worker
from mithril_ckpt.storage.credentials import redact
from mithril_ckpt.wire.messages import DURABLE, TierFault, Unstored


class DurableWorkers:
    """Call the methods with the agent's lock."""

    def __init__(self, agent: Agent, successor_check: SuccessorCheck) -> None:
        self._agent = agent
        self._writers, self._committers, self._pruners = {}, {}, {}
        for tier in DURABLE:
            committer = Committer(agent, tier, successor_check)
            retention = (LocalRetention if tier == "local" else RemoteRetention)(agent, committer)
            self._writers[tier] = Worker(agent, tier, "write", Flusher(agent, tier).pick)
            self._committers[tier] = Worker(agent, tier, "commit", committer.pick)
            self._pruners[tier] = Worker(agent, tier, PRUNING, retention.pick)

    def is_idle(self) -> bool:
        groups = self._writers, self._committers, self._pruners
        return all(worker.is_idle() for group in groups for worker in group.values())

    def has_rescued(self) -> bool:
        """Whether an agent that was told to go may do so."""
        agent = self._agent
        if self._has_unread_news():
            return False
        if not agent.writers():
            return self.is_idle()
        # A trainer that is still running has the later steps mapped, and gives them to the next agent.
        return not agent.ledger.rescuing() and all(worker.is_idle() for worker in self._committers.values())

    def unstored(self) -> Unstored:
        """What the root still lacks of the steps that were rescued, or of all once the trainers are gone."""
        agent, ledger = self._agent, self._agent.ledger
        training = bool(agent.writers())
        owing = [
            p for p in ledger.pieces.values() if "remote" in ledger.owed(p) and (p.rescue or not training)
        ]
        snapshots = {piece.snapshot for piece in owing} | ledger.uncommitted["remote"].keys()
        done = not snapshots and self._committers["remote"].is_idle() and not self._has_unread_news()
        newest = max((piece.snapshot for piece in ledger.pieces.values() if piece.slot), default=None)
        lost = any(piece.snapshot == newest and "remote" in piece.losses for piece in ledger.pieces.values())
        return Unstored(
            done,
            sorted({snapshot.step for snapshot in snapshots}),
            agent.progress,
            self._fault(),
            newest.step if newest and lost and not agent.successor else None,
        )

    def _fault(self) -> TierFault | None:
        agent = self._agent
        for fault in agent.health.faults:
            if fault.tier == "remote" and not fault.pruning and agent.job:
                return replace(fault, message=redact(fault.message, agent.job.settings.storage_options))
        return None

    def _has_unread_news(self) -> bool:
        """A trainer's last step, or its death, may still be in its socket."""
        return any(trainer.has_news() for trainer in self._agent.writers())
