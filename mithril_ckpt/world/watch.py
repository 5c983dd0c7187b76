"""Noticing that a trainer on another node has died, frozen or been cut off.

Each trainer holds a `Lifeline` that its agent blocks on. Other trainers keep a TCP connection to that agent.
It tells them of the death at once, and otherwise sends heartbeats.
These renew the node's lease, and say whether the trainer has been stopped by a signal.
"""

import mmap
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import closing

import msgspec

from mithril_ckpt._native import memory_file
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.threads import background
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.lifeline import Lifeline
from mithril_ckpt.wire.messages import Done, Heartbeat, Node, ShareLifeline, WatchTrainer

_BEATS_PER_LEASE = 8


class Silence(str):
    """A cause that is only the lack of an answer, so the fault may as well be the listener's."""


class _WatchAddress(msgspec.Struct, frozen=True):
    node: Node
    token: str


def node_at(address: bytes) -> Node:
    """The node of the rank whose watch has this address."""
    return msgspec.json.decode(address, type=_WatchAddress).node


class Watch:
    """What `Checkpointer.watch` returns. Give `address` to those who should `follow` this rank."""

    def __init__(
        self, agent: Channel, node: Node, secret: str, on_fault: Callable[[str, str], object], lease_s: float
    ) -> None:
        token = secrets.token_hex(8)
        self.address = msgspec.json.encode(_WatchAddress(node, token))
        self._secret, self._on_fault, self._lease_s = secret, on_fault, lease_s
        self._followed: dict[str, _Followed] = {}
        self._closed = threading.Event()
        descriptor, taken = memory_file("mithril-lifeline", mmap.PAGESIZE), threading.Event()
        try:
            lifeline = Lifeline(descriptor)
            lifeline.initialize()
            background("mithril-life", self._hold, lifeline, taken)
            taken.wait()
            agent.send(ShareLifeline(token), [descriptor])
            agent.expect(Done)
        except BaseException:
            self._closed.set()
            raise
        finally:
            agent.close()
            os.close(descriptor)

    def follow(self, addresses: Mapping[str, bytes]) -> None:
        """Watch these ranks, under names of the caller's choice, and no others. Does not block."""
        try:
            wanted = {name: msgspec.json.decode(data, type=_WatchAddress) for name, data in addresses.items()}
        except (msgspec.DecodeError, TypeError) as error:
            raise InvalidArgument(f"follow() takes the `address` of other ranks' watches: {error}") from None
        before = self._followed
        kept = {name: each for name, each in before.items() if each.address == wanted.get(name)}
        fresh = {name: _Followed(address) for name, address in wanted.items() if name not in kept}
        self._followed = kept | fresh
        for name, followed in fresh.items():
            background("mithril-watch", self._listen, name, followed)

    def close(self) -> None:
        """Stop following. To those who follow this rank, it has exited."""
        self._followed = {}
        self._closed.set()

    def _hold(self, lifeline: Lifeline, taken: threading.Event) -> None:
        lifeline.take()
        taken.set()
        self._closed.wait()
        lifeline.drop()

    def _listen(self, name: str, followed: "_Followed") -> None:
        cause, node = None, followed.address.node
        # One broken connection proves nothing; two in a row, with no heartbeat between, do.
        while cause is None and self._followed.get(name) is followed:
            try:
                with closing(Channel.dial(node, self._secret, self._lease_s)) as channel:
                    followed.missed = 0
                    channel.send(WatchTrainer(followed.address.token, self._lease_s / _BEATS_PER_LEASE))
                    cause = self._hear(name, followed, channel)
            except (OSError, CheckpointError) as error:
                followed.breaks += 1
                # A refusal comes from their node. No route, no descriptor or no answer may be our own fault.
                unanswered = isinstance(error, OSError) and not isinstance(error, ConnectionError)
                followed.missed += _BEATS_PER_LEASE * unanswered
                if followed.breaks >= (4 if unanswered and self._cut_off() else 2):
                    cause = (Silence if unanswered else str)(f"lost its agent on node {node.name} ({error})")
                elif unanswered and not isinstance(error, TimeoutError):
                    self._closed.wait(self._lease_s)
        if cause and self._followed.get(name) is followed:
            self._on_fault(name, cause)

    def _hear(self, name: str, followed: "_Followed", channel: Channel) -> str | None:
        # Beats are counted, not timed, so that a pause of this process costs nobody their lease.
        stopped = 0
        while self._followed.get(name) is followed:
            if not channel.readable(self._lease_s / _BEATS_PER_LEASE):
                followed.missed += 1
                if followed.missed >= _BEATS_PER_LEASE * (2 if self._cut_off() else 1):
                    return Silence(
                        f"is on node {followed.address.node.name}, whose lease of {self._lease_s:g} s ran out"
                    )
                continue
            state = channel.expect(Heartbeat).state
            if state == "exited":
                return "exited" if not followed.breaks else "exited or lost its agent"
            followed.missed = followed.breaks = 0
            stopped = stopped + 1 if state == "stopped" else 0
            if stopped >= _BEATS_PER_LEASE:
                return f"was frozen by a signal for {self._lease_s:g} s"
        return None

    def _cut_off(self) -> bool:
        """If all have gone quiet at once, the fault is likely ours: let them be the first to say so."""
        followed = list(self._followed.values())
        return len(followed) > 1 and all(each.missed >= _BEATS_PER_LEASE // 2 for each in followed)


class _Followed:
    def __init__(self, address: _WatchAddress) -> None:
        self.address = address
        self.missed = 0
        self.breaks = 0
