"""A node and its agent. The agent is the engine's own; only the loops of its threads are rewritten here."""

from collections import deque
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain
from weakref import WeakSet

from mithril_ckpt.agent import parity, replication
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.coordinator_link import Downlink, Uplink
from mithril_ckpt.agent.rules.placement import parity_group_of, partners_of
from mithril_ckpt.agent.rules.slots import Guard, SlotPool
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.workers import activities
from mithril_ckpt.errors import CheckpointError, Damaged, Fenced, StorageError, Timeout
from mithril_ckpt.wire.messages import Follow, Push
from tests.simulation.clock import ConditionDouble, Violation
from tests.simulation.doubles import (
    HungUp,
    MemoryDouble,
    SystemDouble,
    TierDouble,
    base_of,
    check_content,
    digest,
)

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
        self.parts = WeakSet()  # The shared parts that it has held, for as long as anything refers to them.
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
        if job.has_parity:
            return self._clock.start("parity", self.cluster, self._keep_encoding(job))
        for peer in partners_of(job, name):
            for rank in next(node.ranks for node in job.nodes if node.name == name):
                self._clock.start("copies", self.cluster, self._send_copies(job, rank, machines[peer.name]))

    def _empty(self, slot):
        piece = slot.piece
        self.parts.update(piece.parts if piece else ())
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
            with closing(self.agent.lease(piece)) as source:
                yield from peer.take_in(offer, slot, source, self)
            return self.alive and peer.alive
        return True

    def take_in(self, offer, slot, source, sender):
        receipt, landed = offer.receipt, False
        parts = self._parts_for(receipt, source.part_names(), base_of(receipt))
        try:
            yield from self._write(slot.region, receipt)
            if sender.alive:  # A dead sender's slot may be written again; its copy does not land.
                check_content(source, receipt)
                landed = True
        finally:
            if self.alive:
                if landed:
                    self.cluster.referee.copied(self.machine, receipt)
                replication.finish_copy(self.agent, offer, slot, parts, landed=landed)
        yield

    def _parts_for(self, receipt, names, content):
        parts, fresh = replication.parts_for(self.agent, receipt, names)
        for part in parts:
            self.cluster.seen["part sent" if part in fresh else "part left out"] += 1
            if part in fresh:
                part.view[:] = content
            elif part.view != content:
                raise Violation(f"{receipt} is given another step's shared part")
        return parts

    def _write(self, region, receipt):
        if region.writer:
            raise Violation(f"a copy of {receipt} got a slot that is being written")
        region.content, region.writer = None, self
        yield 100 * self.cluster.rng.random() ** 8
        region.content, region.writer = receipt, None

    # Parity. These threads outlive their process, to give back their leases.

    def _keep_encoding(self, job):
        agent, machines = self.agent, self.cluster.machines_of[job.secret]
        nodes, group, position = parity_group_of(job, agent.node)
        others = [machines[node.name] for node in nodes]
        slot_for = partial(replication.slot_of, agent, job, parity.PARITY)

        def is_next(snapshot):
            return self.alive and agent.job is job and agent.ledger.next_encoding() == snapshot

        while self.alive and agent.job is job and not agent.successor:
            if not (snapshot := agent.ledger.next_encoding()):
                yield self._changed
                continue
            try:
                places = _find(job, snapshot, nodes, others)
                what = group, position, {receipt.rank: receipt for receipt in places}
                guard = partial(Guard, nodes=nodes, secret=job.secret)
                yield from self._encode(what, lambda r, at=places: at[r].open(r), slot_for, guard)
                yield
            except Timeout:
                pool = agent.ledger.pool
                while is_next(snapshot) and not any(map(pool.is_free, pool.owned(parity.PARITY))):
                    yield self._changed
            except HungUp:
                self.cluster.seen["loss in mid-encoding"] += 1
            except CheckpointError:
                if is_next(snapshot):
                    yield (
                        *(m.turned for m in others),
                        *(m.process.agent.changed for m in others if m.process),
                    )

    def _encode(self, what, open_piece, slot_for, guard):
        group, position, receipts = what
        with ExitStack() as stack:
            ranks = [rank for rank in chain(*group.ranks) if rank not in group.ranks[position]]
            readers = {rank: stack.enter_context(closing(open_piece(receipts[rank]))) for rank in ranks}
            names = {rank: reader.part_names() for rank, reader in readers.items()}
            made, manifest, part_names = parity.describe(*what, dict.fromkeys(ranks, b""), names)
            content = digest(group, position, [base_of(receipts[rank]) for rank in ranks])
            parts, landed = self._parts_for(made.receipt, part_names, content), False
            if not (slot := slot_for(made.receipt)):
                return
            try:
                self.cluster.encoding(self.machine)
                yield from self._write(slot.region, made.receipt)
                for rank, reader in readers.items():
                    check_content(reader, receipts[rank])
                landed = True
            finally:
                if self.alive:
                    if landed:
                        self.cluster.referee.encoded(self.machine, made, [receipts[rank] for rank in ranks])
                    parity.finish_parity(self.agent, guard(made), manifest, slot, parts, landed=landed)
                    self.cluster.referee.observe(self)

    def rebuild(self, order):
        agent, ranks = self.agent, order.group.ranks[order.position]
        tier = agent.system.parity_tier(order.nodes, order.secret, agent.root)
        slot_for = partial(replication.slot_for_repair, agent)

        def open_piece(receipt):
            return tier.source_of(receipt).open(receipt)

        with suppress(CheckpointError):
            receipts = tier.receipts(order.run, order.snapshot, ranks[0])
            for rank in ranks:
                with closing(open_piece(receipts[rank])) as source:
                    if self.alive and (slot := slot_for(receipts[rank])):
                        yield from self.take_in(Push(receipts[rank], b"", True), slot, source, self)
            guard = partial(Guard, nodes=order.nodes, secret=order.secret)
            if self.alive:
                what = order.group, order.position, receipts
                yield from self._encode(what, open_piece, slot_for, guard)


def _find(job, snapshot, nodes, machines):
    """Each piece of a group, with the memory of the node that saved it."""
    places = {}
    for node, machine in zip(nodes, machines, strict=True):
        memory = MemoryDouble(machine, for_agent=True)
        held = {r.rank: r for r in memory.holdings(job.claim.run).receipts if r.snapshot == snapshot}
        if not held.keys() >= set(node.ranks):
            raise Damaged(f"a piece of {snapshot} is not in {memory.where}")
        places |= {held[rank]: memory for rank in node.ranks}
    return places
