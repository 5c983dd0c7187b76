"""The threads that write, commit and prune the durable tiers, and how far they have got."""

from collections.abc import Callable

from msgspec.structs import replace

from mithril_ckpt.agent import log
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.committer import Committer
from mithril_ckpt.agent.flusher import Flusher
from mithril_ckpt.agent.health import PRUNING
from mithril_ckpt.agent.retention import Retention
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.system import Task, back_off, needing_threads, start_thread
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.storage.credentials import redact
from mithril_ckpt.wire.messages import DURABLE, TierName, Unstored

Pick = Callable[[], Task | None]
"""Runs under the agent's lock and changes nothing. The task that it returns runs without."""


def activities(agent: Agent, tier: TierName, successor_check: SuccessorCheck) -> dict[str, Pick]:
    committer, retention = Committer(agent, tier, successor_check), Retention(agent, tier)
    write, prune = Flusher(agent, tier).pick, lambda: retention.pick(committer.commits)
    return {"write": write, "commit": committer.pick, PRUNING: prune}


class DurableWorkers:
    """Owns a thread for each tier and activity, which retries for ever. Call with the agent's lock."""

    def __init__(self, agent: Agent, successor_check: SuccessorCheck) -> None:
        self._agent = agent
        self._running: set[tuple[TierName, str]] = set()
        self._picks = {tier: activities(agent, tier, successor_check) for tier in DURABLE}
        for tier, picks in self._picks.items():
            for activity in picks:
                start_thread(f"{tier} {activity}", self._work, tier, activity)

    def _work(self, tier: TierName, activity: str) -> None:
        agent, pick = self._agent, self._picks[tier][activity]
        while True:
            with agent.lock:
                while (task := pick()) is None:
                    agent.changed.wait()
                self._running.add((tier, activity))
            failure = None
            try:
                with needing_threads():
                    task()
            except Exception as error:
                if not isinstance(error, CheckpointError):
                    log.exception("unexpected failure")
                failure = error
            with agent.change():
                self._running.remove((tier, activity))
                failures = agent.health.report(tier, activity, failure)
            if failures:
                back_off(failures)

    def is_idle(self) -> bool:
        picks = (pick for picks in self._picks.values() for pick in picks.values())
        return not self._running and not any(pick() for pick in picks)

    def _is_committing(self, tier: TierName) -> bool:
        return (tier, "commit") in self._running or self._picks[tier]["commit"]() is not None

    def has_rescued(self) -> bool:
        """Whether an agent that was told to go may do so."""
        agent = self._agent
        if self._has_unread_news():
            return False
        if not agent.writers():
            return self.is_idle()
        # A trainer that is still running has the later steps mapped, and gives them to the next agent.
        return not agent.ledger.rescuing() and not any(map(self._is_committing, DURABLE))

    def unstored(self) -> Unstored:
        """What the root still lacks of the steps that were rescued, or of all once the trainers are gone."""
        agent, ledger, job = self._agent, self._agent.ledger, self._agent.job
        training, pieces = bool(agent.writers()), ledger.pieces.values()
        snapshots = {p.snapshot for p in pieces if "remote" in ledger.owed(p) and (p.rescue or not training)}
        snapshots |= ledger.uncommitted["remote"].keys()
        done = not (snapshots or self._is_committing("remote") or self._has_unread_news())
        newest = max((piece.snapshot for piece in pieces if piece.slot), default=None)
        lost = any(piece.snapshot == newest and "remote" in piece.losses for piece in pieces)
        lost_step = newest.step if newest and lost and not agent.successor else None
        faults = [f for f in agent.health.of_node.faults if f.tier == "remote" and not f.pruning]
        options = job.settings.storage_options if job else {}
        fault = replace(faults[0], message=redact(faults[0].message, options)) if faults and job else None
        steps = sorted({snapshot.step for snapshot in snapshots})
        return Unstored(done, steps, agent.health.progress, fault, lost_step)

    def _has_unread_news(self) -> bool:
        """A trainer's last step, or its death, may still be in its socket."""
        return any(trainer.has_unread_news() for trainer in self._agent.writers())
