"""Admits readers from outside a job with `serve=True`, and holds them to reading.

They share nothing with the job's own nodes: not the port, the secret, or a turn at the handshake. A token
admits only while its job is the agent's.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.serving_record import ServingRecord
from mithril_ckpt.agent.system import needing_threads, start_thread
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel, ProtocolError, on_failure, read_token

MAX_CONNECTIONS = 512
_MAX_REQUEST_BYTES = 1 << 20
_STOPPED_AFTER_MS = 60_000  # For a reader that takes no bytes, and so holds a buffer or a slot's pages.
Serve = Callable[[Channel, Callable[[Channel], m.Message]], None]
"""Answers each request that its second argument takes from the channel."""


def as_guest(request: m.Message, run: str) -> m.Message:
    """The request in a form that changes nothing in the agent. Raises for one that has no such form."""
    match request:
        case m.Survey() if request.run == run:
            return replace(request, by_agent=True)
        case m.Open() if request.receipt.run == run:
            return replace(request, guest=True)
        case m.AwaitStep() | m.Release() | m.ReadManifest() | m.NameParts() | m.Read() | m.GetEvents():
            return request
    raise InvalidArgument(
        f"this {type(request).__name__} is refused: a reader from outside the job may only read its run"
    )


class Readers:
    """Owns the readers' connections, under a lock of its own. Any thread may call it.

    Each has a thread. When there are too many, the one that has been quiet for longest is closed, so that
    stopped readers keep no other out. One that was only idle dials again.
    """

    def __init__(self, agent: Agent, serve: Serve) -> None:
        self._agent, self._serve, self.record = agent, serve, ServingRecord(agent)
        self._lock = threading.Lock()
        self._connections: dict[Channel, None] = {}  # In the order of their last requests.

    def take(self, channel: Channel) -> None:
        with self._lock:
            self._connections[channel] = None
            if len(self._connections) > MAX_CONNECTIONS:
                del self._connections[quietest := next(iter(self._connections))]
                quietest.interrupt()
        with on_failure(partial(self._forget, channel)):
            start_thread("reader", self._admit, channel)

    def _admit(self, channel: Channel) -> None:
        with closing(channel), suppress(OSError):
            try:
                channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STOPPED_AFTER_MS)
                if job := self._served_job():
                    channel.admit([read_token(job.secret)])
                    with needing_threads():
                        self._serve(channel, partial(self._next_request, job.claim.run))
            except CheckpointError as error:
                channel.send(m.Failure.of(error))
            finally:
                self._forget(channel)

    def _next_request(self, run: str, channel: Channel) -> m.Message:
        request = channel.receive(_MAX_REQUEST_BYTES)
        if not (job := self._served_job()) or job.claim.run != run:
            raise ProtocolError("the job that was served has ended")
        with self._lock:
            if channel in self._connections:
                self._connections[channel] = self._connections.pop(channel)
        return as_guest(request, run)

    def _served_job(self) -> m.JobSpec | None:
        job = self._agent.job
        return job if job and job.serves_on(self._agent.node) else None

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._connections.pop(channel, None)
