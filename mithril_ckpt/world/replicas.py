"""A world of replicas that meet at one c10d store. Nothing here waits for a replica except `roster`.

A node speaks for its ranks, and a replica for its nodes:

    Key              Written by                         Holds
    agents           Each node's first rank, once       Every agent that has met here
    nodes/T          The same                           The nodes of the ranks whose `Agreement` has token T
    member/G/R       Rank 0 of replica R, as it joins   Its token, and what it takes generation G to be
    roster/G/.../R   The first rank to save in G        What the nodes of replica R need to know of the others
    saving           The same                           The newest generation that has a roster
    coordinator/G    The same, and a fence empties it   For a newcomer, who need then ask no other node

One rank of each replica fetches its roster, and passes it on through the replica's own store.
"""

import hashlib
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist

from mithril_ckpt.errors import CheckpointError, Fenced, InvalidArgument, Timeout
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import count
from mithril_ckpt.state.place import Place
from mithril_ckpt.threads import background
from mithril_ckpt.wire.channel import HANDSHAKE_TIMEOUT_S, Channel
from mithril_ckpt.wire.messages import AgentSettings, Done, Fence, Node
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.bounded_store import BoundedStore
from mithril_ckpt.world.packed_values import PackedValues
from mithril_ckpt.world.roster import OwnAgent, Roster, group_by_node, listen_host, own_node
from mithril_ckpt.world.waits import once, poll

_WHOLE = ""  # In place of a node's name, for all that have no roster of their own.


class _Shape(NamedTuple):
    """What all members of a generation must agree on."""

    spans: tuple[tuple[int, int], ...]  # Of consecutive members, since a list from each would be quadratic.
    size: int

    @classmethod
    def of(cls, members: Sequence[int], size: int) -> "_Shape":
        runs = (
            [member for _, member in run] for _, run in groupby(enumerate(members), lambda p: p[1] - p[0])
        )
        return cls(tuple((run[0], run[-1] + 1) for run in runs), size)

    @property
    def members(self) -> list[int]:
        return [member for span in self.spans for member in range(*span)]


class _Member(NamedTuple):
    token: str
    shape: _Shape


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
    objection: Callable[[], str] = str  # Why the state as it is must not be saved, if there is a reason.

    @classmethod
    def meet(cls, given_store: Any, agreement: Agreement, session: OwnAgent, here: Node) -> "Replicas":
        """`here` is this node, with the ranks that the replica has on it."""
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
        node = own_node(session, here.for_readers, host, session.listen(host, secret))
        if agreement.rank == here.ranks[0]:
            line = msgspec.json.encode(msgspec.structs.replace(node, ranks=here.ranks)) + b"\n"
            store.append(f"nodes/{agreement.token}", line)
            store.append("agents", line)
            store.add("met", 1)  # Its answer shows that the lines have landed.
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
        if replica is not None and joined != self:
            joined._enter(replica)
        return joined

    @property
    def meeting(self) -> str:
        """Tells this store from any other that a replica has joined."""
        return _digest(self.secret.encode())

    @property
    def stop_key(self) -> str:
        return f"stop/{self.generation}"

    @property
    def place(self) -> Place:
        index = 0 if self.replica is None else self.members.index(self.replica)
        return Place(self.agreement.ranks, self.agreement.rank, index, len(self.members), joined=True)

    def roster(self, settings: AgentSettings, check: Callable[[], object]) -> Roster:
        """This node's. Waits until every member has joined this generation, or `check` raises."""
        agreement, name, key = self.agreement, self.node.name, self._roster_key()
        deadline_s = time.monotonic() + agreement.timeout_s
        check()

        def build() -> bytes:
            self._publish(key, self._await_members(deadline_s, check), settings)
            return b""

        def fetch() -> dict[str, bytes]:
            once(self.store, key, build, len(self.members), check)
            return msgspec.msgpack.decode(self.store.get(f"{key}/{self.replica}"), type=dict[str, bytes])

        def pass_on() -> bytes:
            agreement.put_all({f"{key}/{node}": data for node, data in fetch().items()})
            return b""

        if agreement.size == 1:
            found = (rosters := fetch()).get(name) or rosters.get(_WHOLE)
        else:
            once(agreement.store, key, pass_on, agreement.size, check)
            found = agreement.peek(f"{key}/{name}") or agreement.peek(f"{key}/{_WHOLE}")
        if not found:
            raise InvalidArgument(
                f"other processes joined generation {self.generation} as replica {self.replica}. Join a "
                "higher generation."
            )
        return msgspec.msgpack.decode(found, type=Roster)

    def agents(self) -> tuple[Node, ...]:
        """Every agent that has met here, dead or alive: a fenced replica's still serves reads."""
        return _nodes_in(self.store.peek("agents"))

    def has_saved(self) -> bool:
        """Whether any replica that met here has begun to."""
        return self.store.check(["saving"])

    def coordinator_for(self, newcomer: int) -> Node | None:
        """That of the newest generation to save, unless it saw a fence or had `newcomer`'s predecessor."""
        generation = self.store.peek("saving")
        if not (entry := generation and self.store.peek(f"coordinator/{int(generation)}")):
            return None
        node, shape = msgspec.json.decode(entry, type=tuple[Node, _Shape])
        return None if newcomer in shape.members else node

    def survey_once(self, question: str, survey: Callable[[], bytes], check: Callable[[], object]) -> bytes:
        """One replica's survey serves all that know of the same agents. Only until any `has_saved`."""
        key = f"survey/{self.store.add('met', 0)}/{question}"
        return once(self.store, key, survey, len(self.members), check)

    def survey_pages(self, name: str) -> PackedValues:
        """Room for the bulk of one survey, of which each rank fetches what it needs."""
        return PackedValues(self.store.under(f"pages/{name}"))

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
        self._raise_to(f"fenced/{replica}", generation)
        self.store.set(f"coordinator/{generation}", "")

    def notify_fenced(self, replica: int) -> None:
        """Have the replica's agents end any wait that it is in. This does not wait for them."""
        self.store.set(f"coordinator/{self.generation}", "")
        if not (entry := self.store.peek(self._key(replica))):
            return
        nodes = _nodes_in(self.store.peek(f"nodes/{_member(entry).token}"))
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

    def _raise_to(self, key: str, generation: int) -> None:
        seen = b""
        while not seen or int(seen) < generation:
            seen = self.store.compare_set(key, seen, str(generation))

    def _key(self, replica: int) -> str:
        return f"member/{self.generation}/{replica}"

    def _shape(self) -> _Shape:
        return _Shape.of(self.members, self.agreement.size)

    def _roster_key(self) -> str:
        """Apart for those who disagree, so that each finds that out."""
        return f"roster/{self.generation}/{self.meeting}/{_digest(msgspec.json.encode(self._shape()))}"

    def _enter(self, replica: int) -> None:
        agreement, key = self.agreement, self._key(replica)
        if agreement.rank and self.should_stop:
            return
        entry = self.store.peek(key)
        is_stale = entry and _member(entry).token != agreement.token  # These keys are an earlier job's.
        if is_stale:
            self.store.set(self.stop_key, "")
        if agreement.rank == 0:
            self.store.set(key, msgspec.json.encode(_Member(agreement.token, self._shape())))
            if is_stale:
                self.store.set(self._roster_key(), "")

    def _await_members(self, deadline_s: float, check: Callable[[], object]) -> list[tuple[Node, ...]]:
        """The nodes of each member, with the ranks that they have in it."""
        keys, shape = [self._key(member) for member in self.members], self._shape()
        found: dict[int, tuple[Node, ...]] = {}

        def absent(members: list[int]) -> Timeout:
            return Timeout(
                f"replicas {members} did not join generation {self.generation} within "
                f"{self.agreement.timeout_s:g} s. Fence them, and join a new generation without them."
            )

        def all_nodes_have_met() -> bool:
            asked = [member for member in self.members if member not in found]
            lists = self.store.multi_get([f"nodes/{entries[member].token}" for member in asked])
            for member, nodes in zip(asked, map(_nodes_in, lists), strict=True):
                if sum(len(node.ranks) for node in nodes) == shape.size:
                    found[member] = tuple(sorted(nodes, key=lambda node: node.ranks))
            return len(found) == len(self.members)

        if not poll(lambda: self.store.check(keys), deadline_s - time.monotonic(), len(keys), check=check):
            raise absent([member for member in self.members if not self.store.check([self._key(member)])])
        entries = dict(zip(self.members, map(_member, self.store.multi_get(keys)), strict=True))
        if other := next((entry.shape for entry in entries.values() if entry.shape != shape), None):
            raise InvalidArgument(
                f"generation {self.generation} has members {shape.members} of {shape.size} ranks here, but "
                f"{other.members} of {other.size} elsewhere"
            )
        if not poll(all_nodes_have_met, deadline_s - time.monotonic(), len(keys), check=check):
            raise absent([member for member in self.members if member not in found])
        return [found[member] for member in self.members]

    def _publish(self, key: str, by_member: list[tuple[Node, ...]], settings: AgentSettings) -> None:
        size = self.agreement.size
        placed = (
            (node, [index * size + rank for rank in node.ranks])
            for index, nodes in enumerate(by_member)
            for node in nodes
        )
        whole = Roster.of(group_by_node(placed), self.secret)
        encoded = {name: msgspec.msgpack.encode(one) for name, one in whole.abridged(settings).items()}
        encoded[_WHOLE] = msgspec.msgpack.encode(whole)
        names = ({node.name if node.name in encoded else _WHOLE for node in nodes} for nodes in by_member)
        self.store.set(f"coordinator/{self.generation}", msgspec.json.encode((whole.nodes[0], self._shape())))
        self._raise_to("saving", self.generation)
        self.store.multi_set(
            [f"{key}/{member}" for member in self.members],
            [msgspec.msgpack.encode({name: encoded[name] for name in own}) for own in names],
        )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _member(entry: bytes) -> _Member:
    return msgspec.json.decode(entry, type=_Member)


def _nodes_in(lines: bytes | None) -> tuple[Node, ...]:
    """Of two with one name, the later."""
    return tuple({node.name: node for node in msgspec.json.Decoder(Node).decode_lines(lines or b"")}.values())
