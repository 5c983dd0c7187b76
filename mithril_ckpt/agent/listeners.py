"""The sockets that an agent accepts on: Unix for its machine, TCP for other nodes, readers and metrics."""

import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from typing import NoReturn

from mithril_ckpt.agent import log
from mithril_ckpt.agent.health import Health
from mithril_ckpt.agent.readers import Readers
from mithril_ckpt.agent.system import OutOfThreads, needing_threads, start_thread, start_when_possible
from mithril_ckpt.agent.vitals import VitalsSampler
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.wire.agent_listener import Listener
from mithril_ckpt.wire.channel import Channel, on_failure
from mithril_ckpt.wire.local_agents import peer_process
from mithril_ckpt.wire.messages import Done, Failure, Listen

_PAUSE_S = 0.1
_METRICS_RETRY_S = 1.0
_METRICS_PATIENCE_S = 10.0
_SECRETS_KEPT = 16
_HANDSHAKES_AT_ONCE = 64


class Listeners:
    """Owns the sockets and the jobs' secrets, under a lock of its own. Any thread may call it.

    Each connection gets a thread, which calls `serve` once the other end has shown who it is. A link to the
    coordinator gives its thread up once it is open: see `link_server.py`. Readers from outside the job have
    ports of their own, and `Readers` takes their connections.
    """

    def __init__(self, unix: Listener, serve: Callable[[Channel], None], readers: Readers) -> None:
        self._unix, self._serve, self._readers = unix, serve, readers
        self._lock = threading.RLock()
        self._accepting: socket.socket | None = None
        self._tcp: list[socket.socket] = []
        self._ports: dict[tuple[str, bool], int] = {}  # By host, and whether it is for readers.
        self._secrets: list[str] = []
        self._handshakes = threading.Semaphore(_HANDSHAKES_AT_ONCE)

    def stay_reachable(self) -> None:
        """Accept on the Unix socket, which is made again if the folder was cleaned."""
        with self._lock, suppress(OSError, CheckpointError):
            if self._unix.renew():
                log.warning("the socket was removed, and has been made again")
            if self._accepting is not (sock := self._unix.socket):
                start_thread("accept", self._accept, sock, self._take)
                self._accepting = sock

    def listen(self, request: Listen) -> int:
        host, for_readers = request.host, request.for_readers
        with self._lock:
            if not for_readers:
                others = [secret for secret in self._secrets if secret != request.secret]
                self._secrets = [*others, request.secret][-_SECRETS_KEPT:]
            if (port := self._ports.get((host, for_readers))) and request.port in (0, port):
                return port
            try:
                listener = socket.create_server((host, request.port), family=_family(host), backlog=4096)
            except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
                raise InvalidArgument(
                    f"the agent of node {self._unix.address.node} cannot listen on {host}: {error}. Set "
                    "MITHRIL_HOST to an address of this machine that the other nodes can reach."
                ) from None
            port = self._ports[host, for_readers] = int(listener.getsockname()[1])
            self._tcp.append(listener)
        if for_readers:
            self._readers.record.start()
        start_when_possible(
            "accept", self._accept, listener, self._readers.take if for_readers else self._take
        )
        return port

    def exit(self, status: int, replacements: list[Channel]) -> NoReturn:
        """End the process. Its address goes to the first replacement that takes it, or is given up."""
        self._readers.record.leave()
        with self._lock:
            for listener in self._tcp:  # The next agent must listen on the same ports.
                listener.shutdown(socket.SHUT_RDWR)
            for replacement in replacements:
                with suppress(OSError):
                    replacement.send(Done(), self._unix.descriptors)
                    break
            else:
                self._unix.vacate(keep_log=status != 0)
            sys.stderr.flush()
            os._exit(status)

    def _accept(self, listener: socket.socket, take: Callable[[Channel], None]) -> None:
        while True:
            try:
                channel = Channel(listener.accept()[0])
            except OSError as error:
                if error.errno == errno.EINVAL:  # It was shut down.
                    return listener.close()
                log.warning("cannot accept a connection: %s", error)
                time.sleep(_PAUSE_S)
                continue
            try:
                take(channel)
            except OutOfThreads as error:  # The caller tries again.
                log.warning("cannot serve a connection: %s", error)
                channel.close()

    def _take(self, channel: Channel) -> None:
        if channel.is_local:
            start_thread("connection", self._admit, channel)
        else:
            self._handshakes.acquire()
            with on_failure(self._handshakes.release):
                start_thread("connection", self._admit, channel)

    def _admit(self, channel: Channel) -> None:
        with closing(channel), suppress(OSError):
            try:
                if channel.is_local:
                    peer_process(channel.socket)
                else:
                    try:
                        channel.admit(self._secrets)
                    finally:
                        self._handshakes.release()
                with needing_threads():  # Out here, since it may have cut a transfer short.
                    self._serve(channel)
            except CheckpointError as error:
                channel.send(Failure.of(error))


def serve_metrics(sampler: VitalsSampler, health: Health, address: tuple[str, int]) -> None:
    """Never returns. The port may be an earlier agent's, so it is tried until it comes free."""
    from socketserver import ThreadingTCPServer

    from prometheus_client import CollectorRegistry, MetricsHandler

    registry = CollectorRegistry()
    registry.register(sampler)
    handler = type("Handler", (MetricsHandler.factory(registry),), {"timeout": _METRICS_PATIENCE_S})
    server = ThreadingTCPServer(address, handler, bind_and_activate=False)
    server.daemon_threads = True
    server.socket.close()
    for attempt in count():
        try:
            # Unlike the library's own server, this keeps an IPv6 address from taking IPv4 too.
            server.socket = socket.create_server(address, family=_family(address[0]))
            break
        except OSError as error:
            if not attempt:
                message = f"cannot listen where MITHRIL_METRICS says: {error.strerror}. Set a free address."
                log.warning("%s", message)
                health.note_error("metrics", message)
            time.sleep(_METRICS_RETRY_S)
    server.serve_forever(3600)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
