"""A world of replicas that meet at one c10d store. Nothing here waits for a replica except `roster`."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch.distributed as dist

from mithril_ckpt.errors import CheckpointError, Fenced, InvalidArgument, Timeout
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import count
from mithril_ckpt.state.place import Place
from mithril_ckpt.threads import background
from mithril_ckpt.wire.channel import HANDSHAKE_TIMEOUT_S, Channel
from mithril_ckpt.wire.messages import Done, Fence, Node
from mithril_ckpt.world.agreement import Agreement, poll
from mithril_ckpt.world.bounded_store import BoundedStore
from mithril_ckpt.world.roster import OwnAgent, Roster, group_by_node, listen_host, own_node


@dataclass(frozen=True)
class Replicas:
    """One process's view of one generation. It never changes, so any thread may use it."""

    given_store: Any
    store: BoundedStore
    agreement: Agreement
    node: Node
    secret: str
    replica: int | None = None
    members: tuple[int, ...] = ()
    generation: int = -1
    # A `ReplicaGroup`'s word, in place of a request to the store from every rank at every step.
    is_fenced: Callable[[], bool] | None = None
    should_stop: Callable[[], bool] | None = None

    @classmethod
    def meet(cls, given_store: Any, agreement: Agreement, session: OwnAgent) -> "Replicas":
        if not isinstance(given_store, dist.Store | BoundedStore):
            raise InvalidArgument(
                f"store must be a torch.distributed Store, not {type(given_store).__name__}"
            )
        bounded = (
            BoundedStore(given_store, agreement.timeout_s)
            if isinstance(given_store, dist.Store)
            else given_store
        )
        store = bounded.under("mithril/ckpt", agreement.timeout_s)
        inner = store.raw
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        url = session.address.root
        if (theirs := store.compare_set("root", "", url).decode()) != url:
            raise InvalidArgument(f"the replicas at this store save to {theirs}, and this one to {url}")
        secret = store.compare_set("secret", "", secrets.token_hex(32)).decode()
        host = listen_host(store.raw, one_machine=not isinstance(inner, dist.TCPStore))
        node = own_node(session, host, session.listen(host, secret))
        store.append("agents", msgspec.json.encode(node) + b"\n")
        return cls(given_store, store, agreement, node, secret)

    def join(self, replica: int | None, members: Sequence[int], generation: int) -> "Replicas":
        if not isinstance(members, Iterable):
            raise InvalidArgument(f"members must be a list of replicas, such as [0, 1], not {members!r}")
        listed = tuple(sorted(count(member, "a member", 0) for member in members))
        if not listed or len(set(listed)) < len(listed):
            raise InvalidArgument(f"members must name each replica once, not {list(members)}")
        if replica is not None and count(replica, "replica", 0) not in listed:
            raise InvalidArgument(f"replica {replica} is not among the members {list(listed)}")
        joined = replace(self, replica=replica, members=listed, generation=count(generation, "generation", 0))
        if joined != self and self.replica is not None and generation <= self.generation:
            raise InvalidArgument(f"generation {generation} does not come after {self.generation}")
        if replica is not None:
            key = joined._key(replica, self.agreement.rank)
            if joined != self and self.store.check([key]):
                self.store.set(joined.stop_key, "")  # What it holds is an earlier job's.
            self.store.set(key, msgspec.json.encode((self.node, listed, self.agreement.size)))
        return joined

    @property
    def stop_key(self) -> str:
        return f"stop/{self.generation}"

    @property
    def place(self) -> Place:
        index = 0 if self.replica is None else self.members.index(self.replica)
        return Place(self.agreement.ranks, self.agreement.rank, index, len(self.members), joined=True)

    def roster(self, interrupted: Callable[[], bool]) -> Roster:
        """Waits until every member has joined this generation."""
        keys = {
            member: [self._key(member, rank) for rank in range(self.agreement.size)]
            for member in self.members
        }
        every = [key for own in keys.values() for key in own]
        if not poll(lambda: interrupted() or self.store.check(every), self.agreement.timeout_s):
            absent = [member for member, own in keys.items() if not self.store.check(own)]
            raise Timeout(
                f"replicas {absent} did not join generation {self.generation} within "
                f"{self.agreement.timeout_s:g} s. Fence them, and join a new generation without them."
            )
        entries = [self._entry(data) for data in self.store.multi_get(every)]
        for _, members, size in entries:
            if (members, size) != (self.members, self.agreement.size):
                raise InvalidArgument(
                    f"generation {self.generation} has members {list(self.members)} of {self.agreement.size} "
                    f"ranks here, but {list(members)} of {size} elsewhere"
                )
        return Roster(group_by_node(node for node, _, _ in entries), self.secret)

    def agents(self) -> Roster:
        """Every agent that has met here, dead or alive: a fenced replica's still serves reads."""
        nodes = msgspec.json.Decoder(Node).decode_lines(self.store.get("agents"))
        return Roster(tuple({node.name: node for node in nodes}.values()), self.secret)

    def shared_claim(self, proposal: Claim | None = None) -> Claim | None:
        """The one epoch that all who meet at this store write under. The first proposal wins."""
        store = self.store
        data = (
            store.compare_set("claim", "", msgspec.json.encode(proposal)) if proposal else store.peek("claim")
        )
        return msgspec.json.decode(data, type=Claim) if data else None

    def record_fence(self, replica: int) -> None:
        # One who has taken the replica's place means its predecessor.
        generation = self.generation - (count(replica, "replica", 0) == self.replica)
        key, seen = f"fenced/{replica}", b""
        while not seen or int(seen) < generation:
            seen = self.store.compare_set(key, seen, str(generation))

    def notify_fenced(self, replica: int) -> None:
        """Have the replica's agents end any wait that it is in. This does not wait for them."""
        keys = [self._key(replica, rank) for rank in range(self.agreement.size)]
        if not self.store.check(keys):
            return
        nodes = {self._entry(data)[0] for data in self.store.multi_get(keys)}
        first = self.members.index(replica) * self.agreement.size
        notice = Fence(
            self.generation, tuple(range(first, first + self.agreement.size)), self._fenced(replica)
        )
        for node in nodes:
            background("mithril fence", self._notify, node, notice)

    def check_may_save(self) -> None:
        if self.replica is None:
            raise InvalidArgument("a spare has nothing to save. Join as a replica first.")
        if (self.is_fenced or self.has_recorded_fence)():
            raise Fenced(self._fenced(self.replica))

    def has_recorded_fence(self) -> bool:
        """Whether `Checkpointer.fence` has named this replica. A script may call it in a group too."""
        recorded = self.store.peek(f"fenced/{self.replica}")
        return recorded is not None and int(recorded) >= self.generation

    def _fenced(self, replica: int | None) -> str:
        return (
            f"replica {replica} was fenced in generation {self.generation}. Exit, or join a newer generation."
        )

    def _notify(self, node: Node, notice: Fence) -> None:
        with (
            suppress(OSError, CheckpointError),
            closing(Channel.dial(node, self.secret, HANDSHAKE_TIMEOUT_S)) as channel,
        ):
            channel.call(notice, Done)

    def _key(self, replica: int, rank: int) -> str:
        return f"member/{self.generation}/{replica}/{rank}"

    @staticmethod
    def _entry(data: bytes) -> tuple[Node, tuple[int, ...], int]:
        return msgspec.json.decode(data, type=tuple[Node, tuple[int, ...], int])
