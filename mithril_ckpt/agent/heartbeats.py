"""Tells trainers on other nodes whether this node's trainers run, are frozen, or have exited."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.lifeline import Lifeline
from mithril_ckpt.wire.local_agents import peer_process
from mithril_ckpt.wire.messages import Done, Heartbeat, ShareLifeline, WatchTrainer


class HeartbeatServer:
    """The agent's side. Each method serves one connection, on that connection's thread."""

    def __init__(self) -> None:
        self._trainers: dict[str, tuple[int, threading.Event]] = {}

    def is_watching(self) -> bool:
        return bool(self._trainers)

    def hold_lifeline(self, channel: Channel, request: ShareLifeline) -> None:
        if (descriptor := next(channel.take_descriptors(), None)) is None:
            raise CheckpointError("A descriptor was lost on the way to the agent. Raise `ulimit -n`.")
        try:
            lifeline = Lifeline(descriptor)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"The agent cannot map the trainer's mutex: {error}") from None
        finally:
            os.close(descriptor)
        exited = threading.Event()
        self._trainers[request.token] = (peer_process(channel.socket), exited)
        with suppress(OSError):
            channel.send(Done())
        lifeline.take()
        exited.set()
        del self._trainers[request.token]
        lifeline.drop()

    def report(self, channel: Channel, request: WatchTrainer) -> None:
        if trainer := self._trainers.get(request.token):
            pid, exited = trainer
            while not exited.wait(request.interval_s):
                channel.send(Heartbeat("stopped" if _stopped(pid) else "running"))
        channel.send(Heartbeat("exited"))


def _stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    except OSError:  # It has exited, or runs in a container that this agent cannot see into.
        return False
