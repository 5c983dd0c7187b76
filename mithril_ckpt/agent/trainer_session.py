"""The agent's end of a trainer's session."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from mithril_ckpt.agent import coordinator_link, replication
from mithril_ckpt.agent.agent import Agent, Trainer
from mithril_ckpt.agent.event_log import EventLog
from mithril_ckpt.agent.threads import OutOfThreads, background_when_possible, needing_threads
from mithril_ckpt.errors import CheckpointError, Fenced, InvalidArgument
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel, ProtocolError
from mithril_ckpt.wire.local_agents import await_exit, peer_process

_LOCAL_DIRS_KEPT = 4


class Host(Protocol):
    """What a session needs of the process around it."""

    events: EventLog

    def stay_reachable(self) -> None: ...

    def listen(self, request: m.Listen) -> int: ...

    def closing_session(self) -> AbstractContextManager[None]: ...

    def release(self, reply: Callable[[m.Message], None], *, rescue: bool) -> None: ...


class TrainerSession:
    def __init__(self, agent: Agent, host: Host, channel: Channel) -> None:
        self._agent, self._host, self._channel = agent, host, channel
        self._trainer = Trainer(peer_process(channel.socket), channel.readable)
        self._last: tuple[object, ...] = ()

    def run(self, attach: m.Attach) -> None:
        """Serve until the trainer leaves or dies."""
        agent, trainer = self._agent, self._trainer
        with agent.change():
            if agent.closing:
                return
            trainer.starts_agents = attach.starts_agents
            agent.trainers.add(trainer)
            if attach.local_dir:
                others = [known for known in agent.local_dirs if known != attach.local_dir]
                agent.local_dirs = [*others, attach.local_dir][-_LOCAL_DIRS_KEPT:]
            trainer.outbox.append((m.Attached(os.getpid()), []))
        leave, threads = None, []
        try:
            with needing_threads():
                threads.append(background("trainer exit", self._watch_exit))
                threads.append(sender := background("trainer", self._send_news))
            while not isinstance(message := self._channel.receive(), m.Leave):
                try:
                    with needing_threads():
                        self._handle(message)
                except CheckpointError as error:
                    self._reply(m.Failure.of(error))
            leave = message
        except OutOfThreads as error:
            self._channel.send(m.Failure.of(error))
        finally:
            self._host.events.trainer_gone(trainer, closing=leave is not None)
            with self._host.closing_session():
                self._detach(clean=leave is not None and not leave.rescue)
                if leave:
                    sender.join()
                    self._host.release(self._channel.send, rescue=leave.rescue)
            self._channel.interrupt()
            for thread in threads:
                thread.join()

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.Filled():
                self._filled(message)
            case m.StatusChanged():
                with self._agent.change() as ledger:
                    if self._is_current():
                        ledger.learn(message)
            case m.Repair():
                background_when_possible("repair", replication.repair, self._agent, message)
            case m.Listen():
                self._reply(m.Listening(self._host.listen(message)))
            case m.Begin():
                self._begin(message, list(map(Region, self._channel.take_descriptors())))
            case m.Reserve():
                self._reserve(message)
            case m.OpenLog() | m.LogEntry() | m.LogExit():
                self._host.events.hear(self._trainer, message)
            case m.Ping():
                self._host.stay_reachable()  # The trainer is about to open another connection.
                self._reply(m.Done())
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__}")

    def _is_current(self) -> bool:
        return self._trainer.job is self._agent.job is not None and not self._trainer.fenced

    def _reply(self, message: m.Message) -> None:
        with self._agent.change():
            self._trainer.outbox.append((message, []))

    def _begin(self, begin: m.Begin, regions: list[Region]) -> None:
        agent, trainer, job = self._agent, self._trainer, begin.job
        names = {node.name for node in job.nodes}
        if agent.node not in names or len(names) < len(job.nodes):
            raise InvalidArgument(f"a job must list node {agent.node}, and each of its nodes only once")
        with agent.change() as ledger:
            present = agent.job if ledger.run == job.claim.run else None
            if present and (present.term > job.term or (present.term == job.term and agent.successor)):
                raise Fenced(f"a newer job or generation has taken over {agent.url}. Stop this one.")
            if is_new := not present or present.term < job.term:
                trainer.job = None  # Not to be fenced by its own claim.
                agent.begin(job)
            follows = not agent.coordinator
            trainer.job, trainer.rank, trainer.fenced, trainer.statuses_sent = agent.job, begin.rank, "", 0
            self._last = ()
            slots = {slot.id: slot for slot in (agent.adopt(region, trainer) for region in regions)}
            self._host.events.sampler.replayed(begin.statuses)
            ledger.replay(begin, slots)
            agent.orphaned = False
            if granted := slots.get(begin.granted or -1):
                granted.filling, trainer.granted, trainer.grant_sent = True, granted, True
            trainer.has_slots = begin.kept is not None
            trainer.outbox.append((m.Done(), []))
        if is_new and job.peers:
            replication.start_senders(agent, job)
        if is_new and follows:
            background_when_possible("coordinator link", coordinator_link.keep_linked, agent, job)

    def _reserve(self, request: m.Reserve) -> None:
        agent, trainer = self._agent, self._trainer
        with agent.change():
            if trainer.granted:
                trainer.granted.filling = False
            trainer.granted, trainer.has_slots = None, False
        agent.reserve(trainer, request.count, request.nbytes, request.numa_node)
        with agent.change() as ledger:
            slots = [slot.id for slot in ledger.pool.owned(trainer)]
            trainer.outbox.append(
                (m.Slots(slots, sorted(ledger.kept)), [agent.regions[slot] for slot in slots])
            )
            trainer.has_slots = True

    def _filled(self, filled: m.Filled) -> None:
        trainer = self._trainer
        with self._agent.change() as ledger:
            slot, trainer.granted = trainer.granted, None
            if slot is None:
                raise ProtocolError("no slot was granted")
            slot.filling = False
            if self._is_current():
                ledger.statuses.merge(filled.status)
                if filled.piece:
                    ledger.hold(filled.piece.receipt, filled.piece.manifest, slot, own=True)

    def _detach(self, *, clean: bool) -> None:
        agent, trainer = self._agent, self._trainer
        with agent.change() as ledger:
            agent.trainers.discard(trainer)
            ledger.pool.disown(trainer)
            if not clean and trainer.job and agent.job and trainer.job.claim == agent.job.claim:
                agent.crashed = True
            if agent.crashed and not agent.writers():
                agent.orphaned = True
                ledger.rescue(everything=True)
            elif agent.leaving and not clean:  # The next agent gets only the other trainers' slots.
                ledger.rescue(everything=True)

    def _send_news(self) -> None:
        agent = self._agent
        with suppress(OSError):
            while True:
                with agent.changed:
                    news = agent.changed.wait_for(lambda: self._trainer not in agent.trainers or self._news())
                if not isinstance(news, tuple):
                    return
                self._channel.send(news[0], [region.fd for region in news[1]])

    def _news(self) -> tuple[m.Message, list[Region]] | None:
        agent, trainer = self._agent, self._trainer
        if trainer.outbox:
            return trainer.outbox.pop(0)
        if not trainer.job:
            return None
        ledger = agent.ledger
        same_run = ledger.run == trainer.job.claim.run
        statuses = ledger.statuses.since(trainer.statuses_sent) if same_run else []
        granted = trainer.granted.id if trainer.granted and not trainer.grant_sent else None
        blocker = None if trainer.granted else ledger.blocker(ledger.pool.owned(trainer))
        latest = agent.pulse, blocker, trainer.fenced
        if not statuses and granted is None and latest == self._last:
            return None
        trainer.statuses_sent, trainer.grant_sent, self._last = ledger.statuses.version, True, latest
        shown = [ledger.for_trainer(status, trainer.rank) for status in statuses]
        return m.Update(shown, agent.pulse, granted, blocker, trainer.fenced), []

    def _watch_exit(self) -> None:
        """A child that kept the socket open must not hide the trainer's death."""
        with suppress(OSError):  # On an old kernel or from another pid namespace, the socket has to do.
            await_exit(self._trainer.pid, or_hang_up=self._channel.socket)
            self._channel.socket.shutdown(socket.SHUT_RD)  # What it sent last can still be read.
