"""The agent process: its listeners, its workers, and when it leaves."""

import errno
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NoReturn

from mithril_ckpt.agent import coordinator_link, reads, replication
from mithril_ckpt.agent.agent import Agent, log
from mithril_ckpt.agent.durable_workers import DurableWorkers
from mithril_ckpt.agent.event_log import EventLog
from mithril_ckpt.agent.heartbeats import HeartbeatServer
from mithril_ckpt.agent.metrics import serve_metrics
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.threads import OutOfThreads, background_when_possible, needing_threads
from mithril_ckpt.agent.trainer_session import TrainerSession
from mithril_ckpt.errors import CheckpointError, InvalidArgument, StorageError
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.server import PieceServer
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.channel import Channel, ProtocolError
from mithril_ckpt.wire.descriptor_limit import raise_descriptor_limit
from mithril_ckpt.wire.local_agents import linger_s, metrics_address, peer_process

_TICK_S = 0.1
_FIRST_TRAINER_S = 30.0
_LINK_GRACE_S = 3.0
_STUCK_AFTER_SIGTERM_S = 60.0
_STUCK_WITHOUT_TRAINERS_S = 3600.0
_SECRETS_KEPT = 16
_HANDSHAKES_AT_ONCE = 64


def serve(listener: Listener, *, resident: bool) -> NoReturn:
    """Run an agent in this process. A resident one frees its memory where another would exit."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    faulthandler.enable(all_threads=False)

    def crash(error: BaseException | None) -> NoReturn:
        # Half an agent would leave waits hanging. Trainers start a whole one and hand their slots back.
        try:
            account = "".join(traceback.format_exception(error))
            if resident:
                print(account, file=sys.stderr, flush=True)
            with listener.address.open_log() as file:  # Where its trainers look for the cause.
                file.write(account.encode(errors="replace"))
            listener.vacate(keep_log=True)
        finally:
            os._exit(1)

    threading.excepthook = lambda failure: crash(failure.exc_value)
    raise_descriptor_limit()  # The coordinator has a link from every node.
    try:
        with needing_threads():
            daemon = _Daemon(listener, resident)
        daemon.run()
    except InvalidArgument:
        listener.vacate(keep_log=True)
        raise
    except Exception as error:
        crash(error)


class _Daemon:
    def __init__(self, listener: Listener, resident: bool) -> None:
        self._listener, self._resident = listener, resident
        self._agent = agent = Agent(listener.address.root, listener.address.node)
        self._successor_check = SuccessorCheck(agent)
        self._heartbeats = HeartbeatServer()
        self.events = EventLog(agent)
        if metrics := metrics_address():
            background("metrics", serve_metrics, agent, self.events, metrics)
        self._ports: dict[str, int] = {}
        self._tcp: list[socket.socket] = []
        self._handshakes = threading.Semaphore(_HANDSHAKES_AT_ONCE)
        self._listening = threading.RLock()  # For `_listener`, `_accepting`, `_ports` and `_tcp`.
        self._accepting: socket.socket | None = None
        self._linger_s = linger_s()
        self._signalled = False
        self._replacements: list[Channel] = []  # Each is a `mithril agent` that waits for the address.
        self._waiting: set[Channel] = set()  # Each is a `mithril wait`.
        self._closing_sessions = 0  # Of trainers that have left, and have yet to get their answer.
        self._released = False  # The last trainer closed cleanly.
        self._visited = False
        self._workers = DurableWorkers(agent, self._successor_check)

    def run(self) -> NoReturn:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm may send its warning to every process.
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        agent = self._agent
        alone_since_s = moved_at_s = time.monotonic()
        progress, terminated = 0, False
        while True:
            self.stay_reachable()
            time.sleep(_TICK_S)
            now_s = time.monotonic()
            if signalled := self._signalled and not terminated:
                terminated, moved_at_s = True, now_s
                self.events.terminated()
            with agent.changed:
                agent.tick(now_s)
                self.events.sampler.sample()
                if agent.trainers:
                    alone_since_s = now_s
                if agent.progress != progress:
                    progress, moved_at_s = agent.progress, now_s
                # To those who watch a replica, an agent that goes is a fault. So a replacement waits.
                leaving = terminated or (bool(self._replacements) and not self._heartbeats.is_watching())
                if signalled or (leaving and not agent.leaving):
                    self._rescue()
                agent.leaving = leaving
                abandoned = not agent.trainers and self._may_leave(now_s - alone_since_s, now_s - moved_at_s)
                if not leaving:
                    if abandoned:
                        self._leave()
                elif not self._replacements and not all(trainer.starts_agents for trainer in agent.trainers):
                    moved_at_s = now_s  # They could get no other agent.
                elif self._workers.has_rescued() and not self._closing_sessions:
                    self._exit(0)
                elif abandoned or (
                    terminated and not self._waiting and now_s - moved_at_s > _STUCK_AFTER_SIGTERM_S
                ):
                    self._exit(1)

    def _rescue(self) -> None:
        with self._agent.change() as ledger:
            ledger.rescue(everything=True)

    def _may_leave(self, alone_s: float, still_s: float) -> bool:
        if not self._visited:
            return alone_s > _FIRST_TRAINER_S
        if self._successor_check.run_is_deleted():
            return True
        if not self._workers.is_idle():
            return min(alone_s, still_s) > self._linger_s + _STUCK_WITHOUT_TRAINERS_S
        holds_nothing = not any(piece.slot for piece in self._agent.ledger.pieces.values())
        return alone_s > self._linger_s or ((self._released or holds_nothing) and alone_s > _LINK_GRACE_S)

    def _leave(self) -> None:
        """Call with the lock."""
        if not self._resident:
            self._exit(0)
        elif self._agent.regions:
            with self._agent.change():
                self._agent.forget()

    def _exit(self, status: int) -> NoReturn:
        with self._agent.changed:
            for channel in self._waiting:
                with suppress(OSError):
                    channel.send(self._workers.unstored())
            replacements = list(self._replacements)
        self.events.flush()
        with self._listening:
            for listener in self._tcp:  # The next agent must listen on the same ports.
                listener.shutdown(socket.SHUT_RDWR)
            if not any(map(self._hand_over, replacements)):
                self._listener.vacate(keep_log=status != 0)
            sys.stderr.flush()
            os._exit(status)

    def _hand_over(self, replacement: Channel) -> bool:
        with suppress(OSError):
            replacement.send(m.Done(), self._listener.descriptors)
            return True
        return False

    # What a trainer's session needs.

    def stay_reachable(self) -> None:
        """Accept on the Unix socket, which is made again if the folder was cleaned."""
        with self._listening, suppress(OSError, CheckpointError), needing_threads():
            if self._listener.renew():
                log.warning("the socket was removed, and has been made again")
            if self._accepting is not (sock := self._listener.socket):
                background("accept", self._accept, sock)
                self._accepting = sock

    def listen(self, request: m.Listen) -> int:
        agent, host = self._agent, request.host
        with agent.changed:
            others = [secret for secret in agent.secrets if secret != request.secret]
            agent.secrets = [*others, request.secret][-_SECRETS_KEPT:]
        with self._listening:
            if host in self._ports and request.port in (0, self._ports[host]):
                return self._ports[host]
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = socket.create_server((host, request.port), family=family, backlog=4096)
            except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
                raise InvalidArgument(
                    f"the agent of node {agent.node} cannot listen on {host}: {error}. Set "
                    "MITHRIL_HOST to an address of this machine that the other nodes can reach."
                ) from None
            port = self._ports[host] = listener.getsockname()[1]
            self._tcp.append(listener)
        background_when_possible("accept", self._accept, listener)
        return int(port)

    @contextmanager
    def closing_session(self) -> Iterator[None]:
        with self._agent.changed:
            self._closing_sessions += 1
        try:
            yield
        finally:
            with self._agent.changed:
                self._closing_sessions -= 1

    def release(self, reply: Callable[[m.Message], None], *, rescue: bool) -> None:
        """A trainer has closed. The last one waits until the work is done, and sees the agent exit."""
        agent, is_idle = self._agent, self._workers.is_idle

        def failures() -> list[m.TierFault]:
            faults = agent.health.faults
            return [
                fault for fault in faults if fault.tier in m.DURABLE and fault.attempts > 1 and not fault.full
            ]

        def told() -> bool:
            return all(seen >= agent.ledger.statuses.version for seen in agent.followers.values())

        progress = -1
        while True:
            with agent.changed:
                if agent.changed.wait_for(lambda: agent.trainers or is_idle() or failures(), _TICK_S):
                    break
            if agent.progress != progress:
                progress = agent.progress
                reply(m.Update(health=m.JobHealth(-progress)))
        with agent.changed:
            agent.confirmed.wait_for(told, _LINK_GRACE_S)
            self._released = not agent.trainers
            done = self._released and is_idle()
            unsaved = failures() if rescue and agent.ledger.rescuing() else []
            agent.closing = done and not self._resident
            if done and self._resident:
                self._leave()
        try:
            reply(m.Failure.of(StorageError(unsaved[0].message)) if unsaved else m.Left(agent.closing))
        finally:
            if agent.closing:
                self._exit(0)

    # Connections.

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = listener.accept()
                channel = Channel(sock)
            except OSError as error:
                if error.errno == errno.EINVAL:  # It was shut down.
                    return listener.close()
                log.warning("cannot accept a connection: %s", error)
                time.sleep(_TICK_S)
                continue
            if not channel.is_local:
                self._handshakes.acquire()
            try:
                with needing_threads():
                    background("connection", self._serve, channel)
            except OutOfThreads as error:  # The caller tries again.
                log.warning("cannot serve a connection: %s", error)
                if not channel.is_local:
                    self._handshakes.release()
                channel.close()

    def _serve(self, channel: Channel) -> None:
        with closing(channel), closing(reads.piece_server(self._agent, channel)) as pieces, suppress(OSError):
            try:
                if channel.is_local:
                    peer_process(channel.socket)
                else:
                    try:
                        channel.admit(list(self._agent.secrets))
                    finally:
                        self._handshakes.release()
                with needing_threads():  # Out here, since it may have cut a transfer short.
                    while True:
                        message = channel.receive()
                        try:
                            self._answer(channel, pieces, message)
                        except CheckpointError as error:
                            channel.send(m.Failure.of(error))
            except CheckpointError as error:
                channel.send(m.Failure.of(error))
            finally:
                if channel in self._waiting:
                    with self._agent.changed:
                        self._waiting.remove(channel)

    def _answer(self, channel: Channel, pieces: PieceServer, message: m.Message) -> None:
        agent = self._agent
        match message:
            case m.Survey() | m.Open() | m.ReadManifest() | m.Read():
                pieces.answer(message)
            case m.Attach() if channel.is_local:
                with agent.changed:
                    self._visited, self._released = True, False
                TrainerSession(agent, self, channel).run(message)
                raise ConnectionAbortedError
            case m.Describe() if channel.is_local:
                channel.send(self._describe())
            case m.StoreHeld() if channel.is_local:
                with agent.changed:
                    self._waiting.add(channel)
                    if message.rescue and agent.writers():  # After a crash, it has begun already.
                        self._rescue()
                    unstored = self._workers.unstored()
                channel.send(unstored)
            case m.TakeOver() if channel.is_local:
                self._queue_replacement(channel)
            case m.GetEvents():
                channel.send(self.events.answer(message))
            case m.Push():
                replication.receive(agent, channel, message)
            case m.Follow():
                coordinator_link.serve_link(agent, channel, message)
            case m.ShareLifeline() if channel.is_local:
                self._heartbeats.hold_lifeline(channel, message)
            case m.WatchTrainer():
                self._heartbeats.report(channel, message)
            case m.Fence():
                with agent.change():
                    for trainer in agent.writers():
                        then = trainer.job and trainer.job.generation == message.generation
                        if then and trainer.rank in message.ranks:
                            agent.fence(trainer, message.reason)
                channel.send(m.Done())
            case _:
                raise ProtocolError(f"unexpected {type(message).__name__}")

    def _queue_replacement(self, channel: Channel) -> None:
        agent = self._agent
        if self._resident and not self._signalled:
            raise CheckpointError(
                f"node {agent.node} has an agent for {agent.url} already: see `mithril agents`"
            )
        channel.send(m.Done())
        with agent.changed:
            self._replacements.append(channel)
        try:
            channel.readable(None)  # Until it gives up, or this process ends.
        finally:
            with agent.changed:
                self._replacements.remove(channel)

    def _describe(self) -> m.Description:
        agent = self._agent
        with agent.changed:
            return m.Description(
                pid=os.getpid(),
                node=agent.node,
                root=agent.url,
                held_bytes=sum(region.nbytes for region in agent.regions.values()),
                trainers=len(agent.trainers),
                local_dirs=list(agent.local_dirs),
            )
