"""The agent's Prometheus metrics. Nothing listens, and nothing is imported, unless MITHRIL_METRICS is set."""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from mithril_ckpt.agent import log
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.event_log import EventLog

if TYPE_CHECKING:
    from prometheus_client import Metric

_RETRY_S = 1.0
_CLIENT_PATIENCE_S = 10.0


def serve_metrics(agent: Agent, events: EventLog, address: tuple[str, int]) -> None:
    """Never returns. The port may be an earlier agent's, so it is tried until it comes free."""
    from socketserver import ThreadingTCPServer

    from prometheus_client import CollectorRegistry, MetricsHandler

    registry = CollectorRegistry()
    registry.register(_Collector(agent, events))
    handler = type("Handler", (MetricsHandler.factory(registry),), {"timeout": _CLIENT_PATIENCE_S})
    server = ThreadingTCPServer(address, handler, bind_and_activate=False)
    server.daemon_threads = True
    server.socket.close()
    server.socket = _listen(agent, address)
    server.serve_forever(3600)


def _listen(agent: Agent, address: tuple[str, int]) -> socket.socket:
    said = False
    while True:
        try:
            # Unlike the library's own server, this keeps an IPv6 address from taking IPv4 too.
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            return socket.create_server(address, family=family)
        except OSError as error:
            if not said:
                message = f"cannot listen where MITHRIL_METRICS says: {error.strerror}. Set a free address."
                log.warning("%s", message)
                agent.health.note_error("metrics", message)
                said = True
            time.sleep(_RETRY_S)


class _Collector:
    def __init__(self, agent: Agent, events: EventLog) -> None:
        self._agent, self._events = agent, events

    def collect(self) -> "Iterator[Metric]":
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        agent = self._agent
        with agent.lock:
            vitals = self._events.sampler.sample()
            held_bytes = agent.memory.held_bytes()
            faults, epoch = agent.health.of_job.faults, agent.job.claim.epoch if agent.job else None
            failures = {tier: agent.health.failures[tier] for tier in vitals.backlog_steps}
        stalled_s = self._events.stalled_s
        # A path may hold bytes that are not UTF-8, and the format may not.
        names = [os.fsencode(name).decode(errors="replace") for name in (agent.url, agent.node)]

        def family(name: str, text: str, values: float | Mapping[str, float] | None) -> "Metric":
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            labels = ["root", "node", "tier"] if isinstance(values, Mapping) else ["root", "node"]
            metric = kind(f"mithril_{name}", text, labels=labels)
            if isinstance(values, Mapping):
                for tier, value in values.items():
                    metric.add_metric([*names, tier], value)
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
        yield family("backlog_steps", "Steps on their way to the tier.", tiers)
        yield family("outage_seconds", "How long the tier has been failing, on any node of the job.", outages)
        yield family("failures_total", "Failed attempts of this agent in the tier.", failures)
        yield family("stall_seconds_total", "Time that the job's first rank stood still to save.", stalled_s)
