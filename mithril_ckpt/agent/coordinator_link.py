"""The link between each agent and the coordinator: receipts go up, and statuses go both ways."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules.ledger import Arrival
from mithril_ckpt.agent.threads import needing_threads
from mithril_ckpt.agent.worker import back_off
from mithril_ckpt.errors import CheckpointError, Fenced, Timeout, name_ranks
from mithril_ckpt.threads import background
from mithril_ckpt.wire.channel import HANDSHAKE_TIMEOUT_S, Channel
from mithril_ckpt.wire.messages import Announce, Done, Follow, JobHealth, JobSpec, Message, Report

_JOB_WAIT_S = 1.0
_BACKOFF_STEPS = 5  # The coordinator's agent comes back within moments, or the job ends.


def keep_linked(agent: Agent, job: JobSpec) -> None:
    """Stay linked to the job's coordinator for as long as the job is this agent's."""
    first = job.nodes[0]
    while agent.job is job and not agent.successor:
        try:
            with closing(Channel.dial(first, job.secret, HANDSHAKE_TIMEOUT_S)) as channel:
                channel.call(Follow(job.claim.run, job.term, agent.node), Done)
                channel.socket.settimeout(None)
                with agent.changed:
                    agent.report("memory", "link", None)
                with closing(Uplink(agent, job)) as link:
                    _duplex(channel, link, lambda: link.hear(channel.expect(Announce)))
        except (OSError, CheckpointError) as error:
            where = f"node {first.name} ({name_ranks(first.ranks)})"
            failure = CheckpointError(f"no link to the coordinator on {where}: {error}")
            with agent.changed:
                failures = agent.report("memory", "link", failure) if agent.job is job else 0
            back_off(min(max(failures, 1), _BACKOFF_STEPS))


def serve_link(agent: Agent, channel: Channel, request: Follow) -> None:
    """Serve one follower."""
    with closing(Downlink(agent, request)) as link:
        channel.send(Done())
        _duplex(channel, link, lambda: link.hear(channel.expect(Report)))


def _duplex(channel: Channel, link: "Uplink | Downlink", hear: Callable[[], None]) -> None:
    """Receive on this thread and send on another. `news` gives a message, False for none, True to end."""
    ended = False

    def send_news() -> None:
        with suppress(OSError):
            while True:
                with link.woken:
                    message = link.woken.wait_for(lambda: ended or link.news())
                if not isinstance(message, Message):
                    break
                channel.send(message)
        channel.interrupt()

    with needing_threads():
        sender = background("link", send_news)
    try:
        while True:
            hear()
    finally:
        channel.interrupt()
        with link.woken:
            ended = True
            link.woken.notify_all()
        sender.join()


class Uplink:
    """A follower's end, without the socket."""

    def __init__(self, agent: Agent, job: JobSpec) -> None:
        self._agent, self._job, self.woken = agent, job, agent.changed
        self._arrivals: set[Arrival] = set()
        self._version = self._seen = 0
        self._last: tuple[JobHealth, int] | None = None

    def hear(self, news: Announce) -> None:
        agent = self._agent
        with agent.change() as ledger:
            self._seen = news.version
            if ledger.run == self._job.claim.run:
                for status in news.statuses:
                    ledger.statuses.merge(status)
            if agent.job is self._job:
                agent.heard[self] = news.health
                if news.health.successor:
                    agent.displace(news.health.successor)

    def news(self) -> Report | bool:
        agent = self._agent
        if agent.job is not self._job:
            return True
        table = agent.ledger.statuses
        statuses, arrivals = table.since(self._version), agent.ledger.arrivals(self._arrivals)
        if not statuses and not arrivals and self._last == (agent.health, self._seen):
            return False
        self._version, self._last = table.version, (agent.health, self._seen)
        return Report(statuses, arrivals, agent.health, self._seen)

    def close(self) -> None:
        with self._agent.changed:
            self._agent.heard.pop(self, None)


class Downlink:
    """The coordinator's end, without the socket. It outlasts the job, so that the last news still arrives."""

    def __init__(self, agent: Agent, request: Follow) -> None:
        ledger = agent.ledger

        def begun() -> bool:
            return ledger.run == request.run and ledger.job is not None and ledger.job.term >= request.term

        with agent.changed:
            if not agent.changed.wait_for(begun, _JOB_WAIT_S):
                raise Timeout("its ranks have not saved a step")
            if not ledger.job or ledger.job.term > request.term or not agent.coordinator:
                raise Fenced("it serves a newer epoch or generation")
            self._agent, self._job, self._table = agent, ledger.job, ledger.statuses
            self._version, self.woken = 0, threading.Condition(agent.lock)
            self._pulse: JobHealth | None = None
            agent.followers[self] = 0
            agent.announcers.add(self.woken)

    def hear(self, report: Report) -> None:
        agent, table = self._agent, self._table
        with agent.lock:
            if agent.followers[self] != report.seen:
                agent.followers[self] = report.seen
                agent.confirmed.notify_all()
            if agent.job is not self._job or not (coordinator := agent.coordinator):
                return
            before = table.version, len(coordinator.ready)
            for status in report.statuses:
                table.merge(status)
            agent.tally(report.arrivals)
            agent.heard[self] = report.health
            # Most reports only add to a tally, which concerns no other thread.
            if (
                before != (table.version, len(coordinator.ready))
                or report.health.successor != agent.successor
            ):
                with agent.change():
                    if report.health.successor:
                        agent.displace(report.health.successor)

    def news(self) -> Announce | bool:
        agent, table, job = self._agent, self._table, self._agent.job
        if agent.ledger.statuses is not table:
            return True
        pulse = agent.pulse
        if job is not self._job:
            pulse = JobHealth(successor=job.claim if job and job.claim != self._job.claim else None)
        if table.version == self._version and pulse == self._pulse:
            return False
        statuses, self._version, self._pulse = table.since(self._version), table.version, pulse
        return Announce(statuses, pulse, table.version)

    def close(self) -> None:
        agent = self._agent
        with agent.lock:
            del agent.followers[self]
            agent.heard.pop(self, None)
            agent.announcers.remove(self.woken)
            agent.confirmed.notify_all()
