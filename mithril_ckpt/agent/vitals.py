"""What an agent can say of its job's tiers, for the event log, `mithril status` and metrics."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules import stragglers
from mithril_ckpt.format.events import Saved, Straggler, StragglerTotal, Trouble, Vitals
from mithril_ckpt.format.metrics import metrics_in
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.storage.credentials import redact
from mithril_ckpt.wire.messages import DURABLE, AgentEvents, SnapshotStatus, TierName
from mithril_ckpt.wire.snapshot_status import StatusTable

if TYPE_CHECKING:
    from prometheus_client import Metric

_TIMES_KEPT = 1024
_STRAGGLERS_KEPT = 256
_MESSAGE_CHARS = 600


class VitalsSampler:
    """Samples on each tick, so a save pays nothing. Call with the agent's lock, unless told otherwise."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._stalled_s = agent, 0.0
        self._stragglers: list[StragglerTotal] = []
        self._forget(agent.ledger.statuses)
        self.vitals = Vitals(time.time())  # The last sample. Needs no lock.

    def replayed(self, statuses: Iterable[SnapshotStatus]) -> None:
        """These were saved under an agent that died, and nobody knows when."""
        self._catch_up()
        for status in statuses:
            self._saved_s.setdefault(status.snapshot, None)

    def count_stall(self, stalled_s: float) -> None:
        """Under the event log's lock instead."""
        self._stalled_s += stalled_s

    def count_straggler(self, report: Straggler) -> None:
        """Under the event log's lock instead."""
        self._stragglers = stragglers.added(self._stragglers, report)[-_STRAGGLERS_KEPT:]

    def end_slowness(self, replica: int | None) -> None:
        """Under the event log's lock instead."""
        self._stragglers = stragglers.ended(self._stragglers, replica)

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
        self._not_finite: Trouble | None = None  # While the newest step is not healthy.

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
            if "memory" in status.complete and self._newest["memory"] is saved:
                self._note_health(status, now_s)
            if "memory" in status.failed - status.complete:
                message = f"{status.snapshot} was dropped: {status.reason}"
                self._dropped = Trouble(now_s, self._agent.node, "memory", message)
        self._version = table.version
        if len(self._saved_s) > _TIMES_KEPT:
            self._saved_s = {status.snapshot: self._saved_s.get(status.snapshot) for status in table}

    def _note_health(self, newest: SnapshotStatus, now_s: float) -> None:
        if not newest.not_finite:
            self._not_finite = None
        elif not self._not_finite:
            message = f"since {newest.snapshot}, the steps have NaN or infinity, first in {newest.not_finite}"
            self._not_finite = Trouble(now_s, self._agent.node, "memory", message)

    def _last_error(self) -> Trouble | None:
        agent = self._agent
        # Without trainers, a missing coordinator or peer is no news.
        faults = [fault for fault in agent.health.of_job.faults if fault.tier in DURABLE or agent.writers()]
        if faults:
            fault = faults[0]
            found = Trouble(time.time() - fault.age_s, fault.node, fault.tier, fault.message, ongoing=True)
        elif past := [
            trouble for trouble in (agent.health.last_error, self._dropped, self._not_finite) if trouble
        ]:
            found = max(past, key=lambda trouble: trouble.at_s)
        else:
            return None
        message = redact(found.message, agent.job.settings.storage_options if agent.job else {})
        return Trouble(found.at_s, found.node, found.tier, message[:_MESSAGE_CHARS], found.ongoing)

    # These take the lock.

    def report(self) -> AgentEvents:
        """A sample, with the run and the job that it is of."""
        with self._agent.lock:
            ledger = self._agent.ledger
            return AgentEvents(ledger.run, ledger.job.term if ledger.job else None, self.sample(), [], None)

    def collect(self) -> "Iterator[Metric]":
        """A sample as Prometheus metrics."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        agent, stalled_s = self._agent, self._stalled_s
        with agent.lock:
            vitals = self.sample()
            held_bytes = agent.ledger.pool.held_bytes()
            faults, epoch = agent.health.of_job.faults, agent.job.claim.epoch if agent.job else None
            failures = {tier: agent.health.failures[tier] for tier in vitals.backlog_steps}
            healthy = not self._not_finite if "memory" in vitals.newest else None
            receipts = agent.coordinator.in_memory if agent.coordinator else []
        given = metrics_in(next((receipt.metrics for receipt in receipts if receipt.rank == 0), ()))
        # A path may hold bytes that are not UTF-8, and the format may not.
        names = [os.fsencode(name).decode(errors="replace") for name in (agent.url, agent.node)]

        def family(
            name: str, text: str, values: float | Mapping[Any, float] | None, by: Sequence[str] = ("tier",)
        ) -> "Metric":
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            labels = ["root", "node", *by] if isinstance(values, Mapping) else ["root", "node"]
            metric = kind(f"mithril_{name}", text, labels=labels)
            if isinstance(values, Mapping):
                for key, value in values.items():
                    metric.add_metric([*names, *(key if isinstance(key, tuple) else [key])], value)
            elif values is not None:
                metric.add_metric(names, values)
            return metric

        tiers, latest = vitals.backlog_steps, vitals.latest.snapshot.step if vitals.latest else None
        steps = {tier: saved.snapshot.step for tier, saved in vitals.newest.items()}
        times = {tier: saved.at_s for tier, saved in vitals.newest.items() if saved.at_s}
        outages = {tier: max((f.age_s for f in faults if f.tier == tier), default=0) for tier in tiers}
        yield family("writers", "Trainers on this node that are saving.", vitals.writers)
        yield family("held_bytes", "Host memory in slots.", held_bytes)
        yield family("epoch", "The epoch that the job writes under.", epoch)
        yield family("saved_step", "The last step saved.", latest)
        yield family("complete_step", "The newest step that is complete in the tier on all ranks.", steps)
        yield family("complete_step_timestamp_seconds", "When that step was saved.", times)
        yield family("step_healthy", "0 while the newest complete step has NaN or infinity.", healthy)
        numbers = {name: value for name, value in given.items() if not isinstance(value, str)}
        yield family(
            "step_metric", "A number that the newest complete step was saved with.", numbers, ["name"]
        )
        yield family("backlog_steps", "Steps on their way to the tier.", tiers)
        yield family("outage_seconds", "How long the tier has been failing, on any node of the job.", outages)
        yield family("failures_total", "Failed attempts of this agent in the tier.", failures)
        yield family("stall_seconds_total", "Time that the job's first rank stood still to save.", stalled_s)
        by, slow = (
            ("replica", "replica_node"),
            {(str(one.replica), one.node): one for one in self._stragglers},
        )
        factors = {key: one.factor for key, one in slow.items() if one.slow_until_s > vitals.at_s}
        lost = {key: one.lost_s for key, one in slow.items()}
        yield family("straggler_factor", "A slow replica's time for a step over the others'.", factors, by)
        yield family(
            "straggler_lost_seconds_total", "Time that the job has waited for the replica.", lost, by
        )
