"""The agent's end of a trainer's session."""

import math
import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from mithril_ckpt.agent import coordinator_link, parity, replication
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules.placement import can_do_without_the_rest
from mithril_ckpt.agent.rules.slots import Slot, in_turn
from mithril_ckpt.agent.system import OutOfThreads, needing_threads, start_thread
from mithril_ckpt.errors import CheckpointError, Fenced, InvalidArgument
from mithril_ckpt.tiers.held_parts import HeldPart
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel, ProtocolError
from mithril_ckpt.wire.local_agents import await_exit

if TYPE_CHECKING:
    from mithril_ckpt.agent.daemon import Daemon

_BASES_OFFERED = 32


class TrainerSession:
    """Owns what is known of one attached process, which becomes a writer when it begins a job.

    The connection's thread handles its requests, and a second sends their replies and news in order. The
    fields are under the agent's lock, with which any thread may grant it a slot or fence it.
    """

    def __init__(self, agent: Agent, daemon: "Daemon", channel: Channel) -> None:
        self._agent, self._daemon, self._channel = agent, daemon, channel
        self._pid = agent.system.peer_process(channel.socket)
        self.has_unread_news, self.has_hung_up = channel.readable, channel.has_hung_up
        self.starts_agents = True
        self.member: m.Member | None = None
        self.stopping = False  # It has come to the step at which its job stops.
        self.job: m.JobSpec | None = None
        self.rank = 0
        self.fenced = ""  # The reason.
        self._has_slots = False
        self._owed: m.Reserve | None = None  # A hurried request that got only some of its slots.
        self._preparing: m.Reserve | None = None  # What a thread is making slots for.
        self._listens = False  # Until its first ping or job, it takes every message for a reply.
        self._granted: Slot | None = None  # For its next step.
        self._wants_slot = False
        self._base: HeldPart | None = None  # Its last, which keeps its name while no step refers to it.
        self._outbox: list[tuple[m.Message, list[Region]]] = []
        # What it has been told.
        self._grant_sent, self._statuses_sent = False, 0
        self._last: tuple[object, ...] = ()

    def run(self, attach: m.Attach) -> None:
        """Serve until the trainer leaves or dies."""
        agent, lifetime = self._agent, self._daemon.lifetime
        with agent.change():
            if not lifetime.admit_trainer():
                return
            self.starts_agents, self.member = attach.starts_agents, attach.member
            agent.attach(self)
            if attach.local_dir:
                agent.use_local_dir(attach.local_dir)
            self._outbox.append((m.Attached(os.getpid(), adopts=True, ability=m.ABILITY), []))
        leave, threads = None, []
        try:
            threads.append(start_thread("trainer exit", self._watch_exit))
            threads.append(sender := start_thread("trainer", self._send_news))
            while not isinstance(message := self._channel.receive(), m.Leave):
                self.handle(message)
            leave = message
        except OutOfThreads as error:
            self._channel.send(m.Failure.of(error))
        except (OSError, CheckpointError):
            raise
        except Exception as error:  # Before hanging up: the trainer would come back, and find no cause.
            self._daemon.crash(error)
        finally:
            self._daemon.events.trainer_gone(self, closing=leave is not None)
            try:
                with agent.change():
                    agent.detach(self, clean=leave is not None and not leave.rescue)
                if leave:
                    sender.join()
                    lifetime.release(self._channel, rescue=leave.rescue)
            finally:
                lifetime.end_session()
            self._channel.interrupt()
            for thread in threads:
                thread.join()

    def handle(self, message: m.Message) -> None:
        try:
            with needing_threads():
                self._dispatch(message)
        except CheckpointError as error:
            self._reply(m.Failure.of(error))

    def _dispatch(self, message: m.Message) -> None:
        agent, daemon = self._agent, self._daemon
        match message:
            case m.Filled():
                self._filled(message)
            case m.WantSlot():
                with agent.change():
                    self._wants_slot = True
            case m.WantBase():
                self._send_bases(message)
            case m.Rebuild():
                agent.system.start_when_possible("rebuild", parity.rebuild, agent, message)
            case m.StatusChanged():
                with agent.change() as ledger:
                    self.stopping |= message.last
                    if self._is_current():
                        ledger.learn(message)
            case m.Repair():
                agent.system.start_when_possible("repair", replication.repair, agent, message)
            case m.Listen():
                self._reply(m.Listening(daemon.listeners.listen(message)))
            case m.Begin():
                self._begin(message, self._regions())
            case m.Adopt(coming):
                with agent.change() as ledger:
                    self._send_slots(ledger.pool.adopt(self, coming.count, coming.nbytes, coming.numa_node))
            case m.Prepare(coming):
                self._find_or_prepare(coming)
            case m.Reserve():
                self._reserve(message)
            case m.OpenLog() | m.LogEntry() | m.LogExit():
                daemon.events.hear(self, message)
            case m.Ping():
                daemon.listeners.stay_reachable()  # The trainer is about to open another connection.
                with agent.change():
                    self._outbox.append((m.Done(), []))
                    self._listens = True
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__}")

    def _regions(self) -> list[Region]:
        return list(map(self._agent.system.map_region, self._channel.take_descriptors()))

    def _is_current(self) -> bool:
        return self.job is self._agent.job is not None and not self.fenced

    def _reply(self, message: m.Message) -> None:
        with self._agent.change():
            self._outbox.append((message, []))

    def _begin(self, begin: m.Begin, regions: list[Region]) -> None:
        agent, job = self._agent, begin.job
        names = {node.name for node in job.nodes}
        if agent.node not in names or len(names) < len(job.nodes):
            raise InvalidArgument(f"a job must list node {agent.node}, and each of its nodes only once")
        if job.left_out and not can_do_without_the_rest(job, agent.node):
            raise InvalidArgument(f"a job must list all the nodes that node {agent.node} works with")
        with agent.change() as ledger:
            present = agent.job if ledger.run == job.claim.run else None
            if present and (present.term > job.term or (present.term == job.term and agent.successor)):
                raise Fenced(f"a newer job or generation has taken over {agent.url}. Stop this one.")
            if is_new := not present or present.term < job.term:
                self.job = None  # Not to be fenced by its own claim.
                agent.begin(job)
            coordinates = bool(agent.coordinator)
            self.job, self.rank, self.fenced = agent.job, begin.rank, ""
            self._statuses_sent, self._last = 0, ()
            bases = self._bases(begin.held, regions)
            slots = {region.id: ledger.pool.add(region, self) for region in regions if region.id not in bases}
            self._daemon.events.sampler.replayed(begin.statuses)
            ledger.replay(begin, slots, bases)
            agent.writer_joined(self)
            if granted := slots.get(begin.granted or -1):
                granted.mark_filling(True)
                self._granted, self._grant_sent = granted, True
            self._has_slots = begin.kept is not None
            self._outbox.append((m.Done(), []))
        if is_new and job.has_parity:
            agent.system.start_when_possible("parity", parity.keep_encoding, agent, job)
        elif is_new and job.peers:
            replication.start_senders(agent, job)
        if is_new and not coordinates:
            agent.system.start_when_possible("coordinator link", coordinator_link.keep_linked, agent, job)

    def _reserve(self, request: m.Reserve) -> None:
        agent = self._agent
        with agent.change() as ledger:
            if request.count == 1 and not self.job and ledger.pool.has_one_to_come(self, request.nbytes):
                return self._send_slots([])  # It asks again once its job has begun.
            self._end_grant()
            self._has_slots, self._preparing, self._owed = False, None, None
        agent.allocator.reserve(self, request, lambda: True)
        with agent.change() as ledger:
            self._send_slots(slots := ledger.pool.owned(self))
            self._has_slots, self._owed = True, request if len(slots) < request.count else None

    def _find_or_prepare(self, coming: m.Reserve) -> None:
        """A process that has only restored must take nothing from a job that runs here, or that crashed."""
        with self._agent.change() as ledger:
            if self._agent.writers() or ledger.pool.owned(None):
                found = ledger.pool.adopt(self, coming.count, coming.nbytes, coming.numa_node)
                return self._outbox.append((m.Prepared(), [slot.region for slot in found]))
        self._start_preparing(coming)

    def _start_preparing(self, coming: m.Reserve) -> None:
        with self._agent.lock:
            self._preparing = coming
        with suppress(OutOfThreads):  # Then the next `Reserve` makes them.
            self._agent.system.start_thread("slots", self.prepare, coming)

    def prepare(self, coming: m.Reserve) -> None:
        """On a thread of its own. The next `Reserve` takes over."""
        agent = self._agent

        def is_wanted() -> bool:
            return self in agent.trainers and not self.fenced

        while region := agent.allocator.prepare_one(
            self, coming, lambda: self._preparing is coming, is_wanted
        ):
            with agent.change():
                if self._preparing:
                    self._outbox.append((m.Prepared(), [region]))

    def _send_slots(self, slots: list[Slot]) -> None:
        slots = in_turn(slots)
        reply = m.Slots([slot.id for slot in slots], sorted(self._agent.ledger.kept))
        self._outbox.append((reply, [slot.region for slot in slots]))

    def _send_bases(self, request: m.WantBase) -> None:
        agent = self._agent
        fresh = [agent.allocator.part(request.nbytes, request.numa_node)] if request.fresh else []
        with agent.change():
            held = [p.region for p in self._parts_apart() if p.nbytes == request.nbytes and not p.spoilt]
            regions = fresh or list(dict.fromkeys(held))[:_BASES_OFFERED]
            self._outbox.append((m.Bases(len(regions)), regions))

    def _parts_apart(self) -> list[HeldPart]:
        return [part for part in (self._base, *self._agent.ledger.pool.parts()) if part and part.is_apart]

    def _bases(self, pieces: list[m.HeldPiece], regions: list[Region]) -> dict[int, HeldPart]:
        """The declared parts of these pieces, by region."""
        sizes = {p.base: p.receipt.parts[-1].nbytes for p in pieces if p.base and p.receipt.parts}
        fitting = [region for region in regions if region.nbytes >= sizes.get(region.id, math.inf)]
        known = {part.region.id: part for part in self._parts_apart()} if fitting else {}
        return {r.id: known.get(r.id) or HeldPart(r, 0, sizes[r.id]) for r in fitting}

    def _filled(self, filled: m.Filled) -> None:
        # The same base comes with every step, and takes a while to map.
        is_known = filled.piece and self._base and filled.piece.base == self._base.region.id
        regions = [self._base.region] if is_known and self._base else self._regions()
        with self._agent.change() as ledger:
            if (slot := self._end_grant()) is None:
                raise ProtocolError("no slot was granted")
            self._wants_slot = False
            if self._owed:  # It will ask again. A grant until then would drop a step that can stay.
                self._has_slots = False
            if self._is_current():
                ledger.statuses.merge(filled.status)
                if piece := filled.piece:
                    self._base = self._bases([piece], regions).get(piece.base or -1)
                    if piece.base and not self._base:
                        raise ProtocolError("a step came without its base: raise `ulimit -n`")
                    ledger.hold(
                        piece.receipt, piece.manifest, slot, [self._base] if self._base else [], own=True
                    )
        if self._owed:  # Not sooner, or it would compete with the copy.
            self._start_preparing(self._owed)

    def _send_news(self) -> None:
        agent = self._agent
        with suppress(OSError):
            while True:
                with agent.lock:
                    news = agent.changed.wait_for(lambda: self not in agent.trainers or self.news())
                if not isinstance(news, tuple):
                    return
                self._channel.send(news[0], [region.fd for region in news[1]])

    def _watch_exit(self) -> None:
        """A child that kept the socket open must not hide the trainer's death."""
        with suppress(OSError):  # On an old kernel or from another pid namespace, the socket has to do.
            await_exit(self._pid, or_hang_up=self._channel.socket)
            self._channel.socket.shutdown(socket.SHUT_RD)  # What it sent last can still be read.

    # With the lock.

    def owed_bytes(self) -> int:
        owed = self._owed
        return max(0, owed.count - len(self._agent.ledger.pool.owned(self))) * owed.nbytes if owed else 0

    def grant_slot(self) -> None:
        must_ask = self.job and self.job.settings.one_slot and not self._wants_slot
        if self._has_slots and self._granted is None and not must_ask:
            # A trainer that names no member is of an earlier release, and would never ask.
            evicts = self._wants_slot or self.member is None
            self._granted, self._grant_sent = self._agent.ledger.pool.grant(self, evicts=evicts), False

    def _end_grant(self) -> Slot | None:
        slot, self._granted = self._granted, None
        if slot:
            slot.mark_filling(False)
        return slot

    def fence(self, reason: str) -> None:
        self.fenced, self._has_slots, self._owed, self._preparing = reason, False, None, None
        self._agent.ledger.pool.disown(self, still_running=True)

    def news(self) -> tuple[m.Message, list[Region]] | None:
        """The next message to send. It counts as sent."""
        if self._outbox:
            return self._outbox.pop(0)
        if not self.job:
            return self._news_of_the_dead()
        ledger, health = self._agent.ledger, self._agent.health.of_job
        statuses = ledger.statuses.since(self._statuses_sent) if ledger.run == self.job.claim.run else []
        granted = self._granted.id if self._granted and not self._grant_sent else None
        blocker = None if self._granted else ledger.blocker(ledger.pool.owned(self))
        latest = health, blocker, self.fenced
        if not statuses and granted is None and latest == self._last:
            return None
        self._statuses_sent, self._grant_sent, self._last = ledger.statuses.version, True, latest
        shown = [ledger.for_trainer(status, self.rank) for status in statuses]
        return m.Update(shown, health, granted, blocker, self.fenced), []

    def _news_of_the_dead(self) -> tuple[m.Message, list[Region]] | None:
        """Before a trainer's first save. Once a sibling has saved, that step needs it to stay."""
        agent, group = self._agent, self.member and self.member.group
        dead = tuple(one for one in agent.health.of_node.dead if one.group == group != agent.writing_group)
        if not self._listens or dead == self._last:
            return None
        self._last = dead
        return m.Update(health=m.JobHealth(dead=dead)), []
