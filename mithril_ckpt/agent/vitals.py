"""What an agent can say of its job's tiers, for the event log, `mithril status` and metrics."""

import time
from collections.abc import Iterable

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.format.events import Saved, Trouble, Vitals
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.credentials import redact
from mithril_ckpt.wire.messages import DURABLE, SnapshotStatus, TierName
from mithril_ckpt.wire.snapshot_status import StatusTable

_TIMES_KEPT = 1024
_MESSAGE_CHARS = 600


class VitalsSampler:
    """Samples on the agent's tick, so a save pays nothing. Call the methods with the agent's lock."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._forget(agent.ledger.statuses)
        self.vitals = Vitals(time.time())  # The last sample. Needs no lock.

    def replayed(self, statuses: Iterable[SnapshotStatus]) -> None:
        """These were saved under an agent that died, and nobody knows when."""
        self._catch_up()
        for status in statuses:
            self._saved_s.setdefault(status.snapshot, None)

    def sample(self) -> Vitals:
        agent, job = self._agent, self._agent.job
        self._catch_up()
        writers = len(agent.writers())
        backlog: dict[TierName, set[SnapshotId]] = {}
        if job:
            used = {"memory": True, "peer": job.peers, "local": job.settings.local_dir, "remote": True}
            backlog = {tier: set() for tier in ("memory", "peer", *DURABLE) if used[tier]}
            for piece in agent.ledger.pieces.values():
                awaited = writers and job.wrote(piece.snapshot)
                pending = agent.ledger.statuses[piece.snapshot].pending if awaited else frozenset()
                for tier in (agent.ledger.owed(piece) | pending) & backlog.keys():
                    backlog[tier].add(piece.snapshot)
        self.vitals = Vitals(
            time.time(),
            writers,
            self._latest,
            dict(self._newest),
            {tier: len(snapshots) for tier, snapshots in backlog.items()},
            self._last_error(),
            job.settings.local_dir if job else None,
        )
        return self.vitals

    def _forget(self, table: StatusTable) -> None:
        self._table, self._version = table, 0
        self._saved_s: dict[SnapshotId, float | None] = {}
        self._latest: Saved | None = None
        self._newest: dict[str, Saved] = {}
        self._dropped: Trouble | None = None

    def _catch_up(self) -> None:
        table, now_s = self._agent.ledger.statuses, time.time()
        if table is not self._table:
            self._forget(table)
        for status in table.since(self._version):
            saved = Saved(status.snapshot, self._saved_s.setdefault(status.snapshot, now_s))
            if self._latest is None or status.snapshot > self._latest.snapshot:
                self._latest = saved
            for tier in status.complete:
                if tier not in self._newest or status.snapshot > self._newest[tier].snapshot:
                    self._newest[tier] = saved
            if "memory" in status.failed - status.complete:
                message = f"{status.snapshot} was dropped: {status.reason}"
                self._dropped = Trouble(now_s, self._agent.node, "memory", message)
        self._version = table.version
        if len(self._saved_s) > _TIMES_KEPT:
            self._saved_s = {status.snapshot: self._saved_s.get(status.snapshot) for status in table}

    def _last_error(self) -> Trouble | None:
        agent = self._agent
        # Without trainers, a missing coordinator or peer is no news.
        faults = [fault for fault in agent.health.of_job.faults if fault.tier in DURABLE or agent.writers()]
        if faults:
            fault = faults[0]
            found = Trouble(time.time() - fault.age_s, fault.node, fault.tier, fault.message, ongoing=True)
        elif past := [trouble for trouble in (agent.health.last_error, self._dropped) if trouble]:
            found = max(past, key=lambda trouble: trouble.at_s)
        else:
            return None
        message = redact(found.message, agent.job.settings.storage_options if agent.job else {})
        return Trouble(found.at_s, found.node, found.tier, message[:_MESSAGE_CHARS], found.ongoing)
