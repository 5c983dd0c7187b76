"""Failing tiers, dead trainers, and whether anything still moves, on this node and in the whole job."""

import time
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mithril_ckpt.errors import OutOfMemory, StorageError
from mithril_ckpt.format.events import Trouble
from mithril_ckpt.wire.messages import DURABLE, JobHealth, JobSpec, Member, TierFault, TierName

if TYPE_CHECKING:
    from mithril_ckpt.agent.agent import Agent

# Activities whose failures are told apart.
PRUNING = "retention"
MAKING_ROOM = "making room"
OUT_OF_ROOM = "finding room"
_FAULTS_SHOWN = 16
_REFRESHES_PER_S = 1000  # For all of a job's agents together: the coordinator hears each, and answers it.


class Health:
    """Owns the outages and the count of progress. Call with the agent's lock, unless told otherwise."""

    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self.of_node = self.of_job = JobHealth()
        self.progress = 0
        self.failures: Counter[str] = Counter()  # Attempts, by tier.
        self.last_error: Trouble | None = None
        self._outages: dict[tuple[TierName, str], tuple[float, TierFault]] = {}  # Since when, by activity.
        self._heard: dict[Hashable, JobHealth] = {}  # By link: from the coordinator, or there from all.
        self._refreshed_at_s = 0.0
        self._dead: list[Member] = []  # On this node, the latest first.

    def is_failing(self, tier: TierName) -> bool:
        return any(at == tier and activity != MAKING_ROOM for at, activity in self._outages)

    def advance(self) -> None:
        """Count progress. No lock: a lost update still leaves the number changed."""
        self.progress += 1

    def note_error(self, where: str, message: str) -> None:
        """No lock."""
        self.last_error = Trouble(time.time(), self._agent.node, where, message)

    def report(
        self, tier: TierName, activity: str, error: BaseException | None, job: JobSpec | None = None
    ) -> int:
        """Note how an attempt ended, unless its `job` has. Returns the failures in a row. Takes the lock."""
        agent = self._agent
        with agent.lock:
            if job and job is not agent.job:
                return 0
            if error is None:
                if self._outages.pop((tier, activity), None):
                    self.refresh()
                return 0
            now_s = agent.system.monotonic()
            since_s, last = self._outages.get((tier, activity), (now_s, None))
            attempts, age_s = last.attempts + 1 if last else 1, round(now_s - since_s, 1)
            pruning, full = activity in (PRUNING, MAKING_ROOM), activity in (OUT_OF_ROOM, MAKING_ROOM)
            fault = TierFault(tier, agent.node, str(error), _may_pass(error), attempts, age_s, pruning, full)
            self._outages[tier, activity] = since_s, fault
            self.failures[tier] += 1
            if tier in DURABLE:
                self.note_error(tier, str(error))
            if attempts == 1:
                agent.system.log.warning("%s tier, %s: %s", tier, activity, error)
            self.refresh()
            return attempts

    def note_member(self, member: Member, *, dead: bool) -> None:
        """One that attaches again had only lost its connection."""
        if dead or member in self._dead:
            self._dead = [member] * dead + [other for other in self._dead if other != member][:_FAULTS_SHOWN]
            self.refresh()

    def hear(self, link: Hashable, health: JobHealth) -> None:
        self._heard[link] = health

    def forget_link(self, link: Hashable) -> None:
        self._heard.pop(link, None)

    def forget_outages(self) -> None:
        self._outages.clear()

    def start_afresh(self) -> None:
        self._heard, self._outages = {}, {}
        groups = {trainer.member.group for trainer in self._agent.trainers if trainer.member}
        self._dead = [member for member in self._dead if member.group in groups]
        self.refresh()

    def tick(self, now_s: float) -> None:
        """Refresh, less often in a larger job."""
        job = self._agent.job
        if not job or now_s - self._refreshed_at_s >= job.node_count / _REFRESHES_PER_S:
            self._refreshed_at_s = now_s
            self.refresh()

    def refresh(self) -> None:
        agent, heard = self._agent, self._heard.values()
        now_s = agent.system.monotonic()
        own = tuple(
            # A full disk is not tried again until its next step, and may have room by now.
            fault if activity == OUT_OF_ROOM else replace(fault, age_s=round(now_s - since_s, 1))
            for (_, activity), (since_s, fault) in self._outages.items()
        )
        of_node = JobHealth(self.progress, own, (), agent.successor, tuple(self._dead))
        others = [fault for health in heard for fault in health.faults if fault.node != agent.node]
        faults = sorted([*own, *others], key=lambda f: (f.pruning, f.transient, -f.age_s))[:_FAULTS_SHOWN]
        progress = self.progress + sum(health.progress for health in heard)
        if agent.coordinator:
            progress, lags = progress + agent.coordinator.progress, agent.coordinator.lags()
        else:
            lags = tuple(lag for health in heard for lag in health.lags)
        # Through the coordinator if there is one, so that a death is never known before the steps that lag.
        witnesses = [*heard, of_node] if agent.coordinator or not heard else heard
        dead = {member.group: member for health in witnesses for member in health.dead}
        of_job = JobHealth(
            progress, tuple(faults), lags, agent.successor, tuple(dead.values())[:_FAULTS_SHOWN]
        )
        if (of_node, of_job) != (self.of_node, self.of_job):
            self.of_node, self.of_job = of_node, of_job
            agent.wake()


def _may_pass(error: BaseException) -> bool:
    return error.transient if isinstance(error, StorageError) else not isinstance(error, OutOfMemory)
