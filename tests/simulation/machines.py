"""A node and its agent. The agent is the engine's own; only the loops of its threads are rewritten here."""

from collections import deque

from mithril_ckpt.agent import replication
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.coordinator_link import Downlink, Uplink
from mithril_ckpt.agent.rules.placement import peers_of
from mithril_ckpt.agent.rules.slots import SlotPool
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.workers import activities
from mithril_ckpt.errors import CheckpointError, Fenced, StorageError, Timeout
from mithril_ckpt.wire.messages import Follow, Push
from tests.simulation.clock import ConditionDouble, Violation
from tests.simulation.doubles import SystemDouble, TierDouble, check_content

BACK_OFF_TICKS = 60


class Machine:
    def __init__(self, cluster, name):
        self.cluster, self.name, self.number = cluster, name, next(cluster.machine_numbers)
        self.disk = TierDouble(cluster, f"the disk of {name}")
        self.process = None
        self.turned = ConditionDouble(cluster.clock)  # Its agent started, died or began a job.

    def running_agent(self):
        if not self.process:
            self.process = AgentProcess(self)
            self.turned.notify_all()
        return self.process

    def kill_agent(self):
        if process := self.process:
            process.alive, self.process = False, None
            self.cluster.referee.lost_memory(self)
            for wire in process.wires:
                wire.close()
            self.turned.notify_all()


class Wire:
    """One direction of a connection: in order, with any delay. What was sent still arrives after `close`."""

    def __init__(self, clock, name, receiver, hear, ended):
        self._queue, self._sent, self.closed = deque(), ConditionDouble(clock), False
        self._hear, self._ended = hear, ended
        clock.start(name, receiver, self._deliver())

    def send(self, message):
        if not self.closed:
            self._queue.append(message)
            self._sent.notify_all()

    def close(self):
        self.closed = True
        self._sent.notify_all()

    def cut(self):
        self._queue.clear()
        self.close()

    def drain(self):
        """Deliver the rest of a closed wire at once, and its end."""
        while self._queue:
            self._hear(self._queue.popleft())
        if ended := self._ended:
            self._ended = None
            ended()

    def _deliver(self):
        queue, sent = self._queue, (self._sent,)
        while queue or not self.closed:
            if queue:
                self._hear(queue.popleft())
            yield None if queue or self.closed else sent
        self.drain()


class AgentProcess:
    def __init__(self, machine):
        self.machine, self.cluster, self.alive = machine, machine.cluster, True
        self.agent = agent = Agent("the root", machine.name, SystemDouble(machine))
        self.wires, self.links = [], []
        self._clock, self._changed = self.cluster.clock, (agent.changed,)
        self._job = None
        agent.ledger.pool._empty = self._empty
        for tier in self.cluster.durable:
            for activity, pick in activities(agent, tier, self).items():
                self._clock.start(f"{tier} {activity}", self, self._work(tier, activity, pick))

    def check_now(self):
        """The check for a successor, on the caller's thread."""
        try:
            SuccessorCheck(self.agent).check()
        except StorageError:
            self.cluster.referee.looked_in_vain = True

    def start_job(self):
        """Start the threads of a job that a trainer has just begun."""
        job, name = self.agent.job, self.machine.name
        if job is self._job:
            return
        self._job, machines = job, self.cluster.machines_of[job.secret]
        self.machine.turned.notify_all()
        if not self.agent.coordinator:
            self._clock.start("link", self, self._keep_linked(job, machines[job.nodes[0].name]))
        for peer in peers_of(job.nodes, name, job.peers) if job.peers else ():
            for rank in next(node.ranks for node in job.nodes if node.name == name):
                self._clock.start("copies", self.cluster, self._send_copies(job, rank, machines[peer.name]))

    def _empty(self, slot):
        piece = slot.piece
        SlotPool._empty(slot)
        if piece and self.alive:
            self.cluster.referee.evicted(self.machine, piece.receipt)

    def _work(self, tier, activity, pick):
        agent, random = self.agent, self.cluster.rng.random
        while True:
            while (task := pick()) is None:
                yield self._changed
            if random() < 0.2:
                yield
            failure = None
            try:
                task()
            except CheckpointError as error:
                failure = error
            with agent.change():
                failures = agent.health.report(tier, activity, failure)
            self.cluster.referee.observe(self)
            if failures:
                yield BACK_OFF_TICKS

    def _keep_linked(self, job, coordinator):
        agent = self.agent
        while agent.job is job and not agent.successor:
            try:
                downlink = coordinator.process and Downlink(
                    coordinator.process.agent, Follow(job.claim.run, job.term, "")
                )
            except (Timeout, Fenced):
                downlink = None
            if downlink:
                yield from self._link(Uplink(agent, job), coordinator.process, downlink)
            else:
                yield (coordinator.turned,)

    def _link(self, uplink, coordinator, downlink):
        clock, ended = self._clock, ConditionDouble(self._clock)

        def report(message):
            downlink.hear(message)
            if message.health.faults or coordinator.agent.health.of_job.faults:
                coordinator.agent.health.refresh()
            self.cluster.referee.observe(coordinator)

        def end(link, wire):
            wire.close()
            link.close()
            if link is uplink:
                self.links.remove(wires)
                ended.notify_all()

        def speak(link, wire):
            woken = (link.woken,)
            while not wire.closed and (message := link.news()) is not True:
                if message:
                    wire.send(message)
                yield woken
            wire.close()

        up = Wire(clock, "report", coordinator, report, lambda: end(downlink, down))
        down = Wire(clock, "announce", self, uplink.hear, lambda: end(uplink, up))
        self.links.append(wires := (up, down))
        self.wires.append(up)
        coordinator.wires.append(down)
        clock.start("uplink", self, speak(uplink, up))
        clock.start("downlink", coordinator, speak(downlink, down))
        while wires in self.links:
            yield (ended,)

    def _send_copies(self, job, rank, peer):
        agent, connected = self.agent, None
        idle = (agent.changed, peer.turned)
        while self.alive and agent.job is job and not agent.successor:
            if connected is not peer.process:
                if connected:
                    agent.ledger.doubt_copies(rank, peer.name)
                connected = peer.process
            if not (piece := connected and agent.ledger.next_copy(rank, peer.name)):
                yield idle
                continue
            try:
                if (yield from self.copy(piece, connected, repair=False)):
                    with agent.change() as ledger:
                        ledger.copied(piece, peer.name)
                    self.cluster.referee.observe(self)
            except (Timeout, Fenced):
                # An offer that has been made stands for a while, whatever happens on this side.
                yield (*idle, connected.agent.changed)

    def copy(self, piece, peer, *, repair):
        """True if the sender hears that the peer holds the piece."""
        scheduled = self.agent.ledger.scheduled(piece.snapshot) if repair else frozenset()
        offer = Push(piece.receipt, b"", repair, scheduled)
        if slot := replication.slot_for(peer.agent, offer):
            source, region = self.agent.lease(piece), slot.region
            if region.writer:
                raise Violation(f"a copy of {piece.receipt} got a slot that is being written")
            region.content, region.writer = None, self
            yield 100 * self.cluster.rng.random() ** 8
            if self.alive:  # A dead sender's slot may be written again; its copy does not land.
                check_content(source, piece.receipt)
            region.content, region.writer = piece.receipt, None
            if peer.alive:
                self.cluster.referee.copied(peer.machine, piece.receipt)
                replication.finish_copy(peer.agent, offer, slot, landed=self.alive)
            yield
            source.close()
            return self.alive and peer.alive
        return True
