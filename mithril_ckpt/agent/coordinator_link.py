"""The link between each agent and the coordinator: receipts go up, orders down, and statuses both ways."""

from collections import Counter
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NoReturn

from mithril_ckpt.agent.link_server import LinkServer
from mithril_ckpt.agent.rules.ledger import Arrival
from mithril_ckpt.agent.system import back_off, start_thread
from mithril_ckpt.errors import CheckpointError, Fenced, Timeout, name_ranks
from mithril_ckpt.tiers.root import Share
from mithril_ckpt.wire.channel import HANDSHAKE_TIMEOUT_S, Channel, on_failure
from mithril_ckpt.wire.messages import Announce, Done, Follow, JobHealth, JobSpec, Message, Report

if TYPE_CHECKING:
    from mithril_ckpt.agent.agent import Agent

_BACKOFF_STEPS = 5  # The coordinator's agent comes back within moments, or the job ends.
_EARLY_LINKS = 32  # Each holds a thread while it waits for its job to begin here.
_DELETE_PATIENCE_S = 30.0  # With no node finishing its share.


def keep_linked(agent: "Agent", job: JobSpec) -> None:
    """Stay linked to the job's coordinator for as long as the job is this agent's."""
    first = job.nodes[0]
    while agent.job is job and not agent.successor:
        try:
            with closing(Channel.dial(first, job.secret, HANDSHAKE_TIMEOUT_S)) as channel:
                channel.call(Follow(job.claim.run, job.term, agent.node), Done)
                channel.socket.settimeout(None)
                agent.health.report("memory", "link", None)
                with closing(Uplink(agent, job)) as link:
                    _duplex(channel, link)
        except (OSError, CheckpointError) as error:
            where = f"node {first.name} ({name_ranks(first.ranks)})"
            failure = CheckpointError(f"no link to the coordinator on {where}: {error}")
            back_off(min(max(agent.health.report("memory", "link", failure, job), 1), _BACKOFF_STEPS))


def serve_link(agent: "Agent", channel: Channel, request: Follow) -> NoReturn:
    """Hand the connection to the thread that serves every link, and end the caller's."""
    with agent.lock:
        server, link = agent.downlinks.server(), Downlink(agent, request)
    with on_failure(link.close):
        server.adopt(channel, link)
    raise ConnectionAbortedError


def _duplex(channel: Channel, link: "Uplink") -> None:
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

    sender = start_thread("link", send_news)
    try:
        while True:
            link.hear(channel.expect(Announce))
    finally:
        channel.interrupt()
        with link.woken:
            ended = True
            link.woken.notify_all()
        sender.join()


class Uplink:
    """The end of a node that does not coordinate, without the socket. Only `news` needs the lock held."""

    def __init__(self, agent: "Agent", job: JobSpec) -> None:
        self._agent, self._job, self.woken = agent, job, agent.changed
        self._arrivals: set[Arrival] = set()
        self._version = self._seen = self._orders = 0
        self._last: tuple[JobHealth, int, int] | None = None

    def hear(self, news: Announce) -> None:
        agent = self._agent
        with agent.change() as ledger:
            self._seen = news.version
            if ledger.run == self._job.claim.run:
                for status in news.statuses:
                    ledger.statuses.merge(status)
            if agent.job is self._job:
                agent.health.hear(self, news.health)
                if news.health.successor:
                    agent.displace(news.health.successor)
            if news.delete:
                self._orders += 1
                # Without trainers it may exit at any moment, and would leave its notices standing.
                if agent.job is self._job and agent.writers():
                    ledger.to_delete = news.delete

    def news(self) -> Report | bool:
        agent = self._agent
        if agent.job is not self._job:
            return True
        deleted = self._orders - bool(agent.ledger.to_delete and not agent.successor)
        table, latest = agent.ledger.statuses, (agent.health.of_node, self._seen, deleted)
        statuses, arrivals = table.since(self._version), agent.ledger.arrivals(self._arrivals)
        if not statuses and not arrivals and self._last == latest:
            return False
        self._version, self._last = table.version, latest
        return Report(statuses, arrivals, *latest)

    def close(self) -> None:
        with self._agent.lock:
            self._agent.health.forget_link(self)


class Downlink:
    """The coordinator's end, without the socket. It outlasts the job, so that the last news still arrives."""

    def __init__(self, agent: "Agent", request: Follow) -> None:
        with agent.lock:
            if not (job := agent.downlinks.await_job(request)):
                raise Timeout("its ranks have not saved a step")
            if job.term > request.term or not agent.coordinator:
                raise Fenced("it serves a newer epoch or generation")
            self._agent, self._job, self._table = agent, job, agent.ledger.statuses
            self._version, self.woken = 0, agent.downlinks.woken
            agent.downlinks.confirm(self, 0)
            self._health: JobHealth | None = None
        self._orders, self._unsent_order = 0, Share()
        self.is_free_to_delete = False

    def order(self, share: Share) -> None:
        self._orders, self._unsent_order, self.is_free_to_delete = self._orders + 1, share, False

    def hear(self, report: Report) -> None:
        agent, table, successor = self._agent, self._table, report.health.successor
        with agent.lock:
            agent.downlinks.confirm(self, report.seen)
            self.is_free_to_delete = report.deleted == self._orders
            if self.is_free_to_delete:
                agent.downlinks.stop_awaiting(self)
            if agent.job is not self._job or not (coordinator := agent.coordinator):
                return
            before = table.version, len(coordinator.ready)
            for status in report.statuses:
                table.merge(status)
            agent.tally(report.arrivals)
            agent.health.hear(self, report.health)
            # Most reports only add to a tally, which concerns no other thread.
            if before != (table.version, len(coordinator.ready)) or successor != agent.successor:
                with agent.change():
                    if successor:
                        agent.displace(successor)

    def news(self) -> Announce | bool:
        agent, table = self._agent, self._table
        with agent.lock:
            if agent.ledger.statuses is not table:
                return True
            job, health = agent.job, agent.health.of_job
            if job is not self._job:
                health = JobHealth(successor=job.claim if job and job.claim != self._job.claim else None)
            if table.version == self._version and health == self._health and not self._unsent_order:
                return False
            statuses, self._version, self._health = table.since(self._version), table.version, health
            order, self._unsent_order = self._unsent_order, []
            return Announce(statuses, health, table.version, order)

    def close(self) -> None:
        with self._agent.lock:
            self._agent.health.forget_link(self)
            self.is_free_to_delete = False
            self._agent.downlinks.remove(self)
            self._agent.downlinks.stop_awaiting(self)


class Downlinks:
    """Owns when the coordinator's links wake, and what each has confirmed. Call with the agent's lock.

    There is a link per node. Woken at every change, they would cost nodes squared, so only news wakes them.
    """

    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self.woken = agent.system.condition(agent.lock)  # For links that have no socket.
        self._server: LinkServer | None = None
        self._seen: dict[Downlink, int] = {}  # A version of the status table.
        self._links_at: Counter[int] = Counter()  # By that version.
        self._confirmed = agent.system.condition(agent.lock)
        self._announced: tuple[object, ...] = ()
        self._early = 0
        self._deleting: set[Downlink] = set()
        self._deleted = agent.system.condition(agent.lock)

    def server(self) -> LinkServer:
        self._server = self._server or LinkServer()
        return self._server

    def await_job(self, request: Follow) -> JobSpec | None:
        """Its job, or a newer one. Only a few nodes may wait for that; the others dial again."""
        job = self._agent.job
        if job and job.claim.run == request.run and job.term >= request.term:
            return job
        self._early += 1
        try:
            return self._agent.await_job(request.run, request.term) if self._early <= _EARLY_LINKS else None
        finally:
            self._early -= 1

    def wake_for_news(self) -> None:
        ledger, health = self._agent.ledger, self._agent.health.of_job
        if (news := (ledger.job, ledger.statuses, ledger.statuses.version, health)) != self._announced:
            self._announced = news
            self._wake()

    def _wake(self) -> None:
        self.woken.notify_all()
        if self._server:
            self._server.wake()

    def confirm(self, link: Downlink, version: int) -> None:
        if self._seen.get(link) != version:
            self.remove(link)
            self._seen[link] = version
            self._links_at[version] += 1

    def remove(self, link: Downlink) -> None:
        if (version := self._seen.pop(link, None)) is not None:
            self._links_at[version] -= 1
            if not self._links_at[version]:
                del self._links_at[version]
                self._confirmed.notify_all()

    def await_confirmed(self, timeout_s: float) -> None:
        ledger, seen = self._agent.ledger, self._links_at
        self._confirmed.wait_for(lambda: all(one >= ledger.statuses.version for one in seen), timeout_s)

    def free_to_delete(self) -> list[Downlink]:
        """Not a node of an earlier release, nor one that has yet to answer its last order."""
        return [link for link in self._seen if link.is_free_to_delete]

    def have_deleted(self, shares: dict[Downlink, Share]) -> None:
        """Waits until each node has answered or lost its link, or none has for a while."""
        self._deleting = {link for link, share in shares.items() if share and link.is_free_to_delete}
        for link in self._deleting:
            link.order(shares[link])
        self._wake()
        while self._deleting and self._deleted.wait(_DELETE_PATIENCE_S):
            self._agent.health.advance()

    def stop_awaiting(self, link: Downlink) -> None:
        if link in self._deleting:
            self._deleting.remove(link)
            self._deleted.notify_all()
