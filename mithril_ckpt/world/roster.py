"""Which node each rank is on, and the address of that node's agent."""

import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import msgspec
import torch.distributed as dist

from mithril_ckpt.agent.rules.placement import neighbours, partners
from mithril_ckpt.errors import CheckpointError, InvalidArgument, warn
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.records import Claim
from mithril_ckpt.options import Options
from mithril_ckpt.wire.local_agents import Address, namespace_id
from mithril_ckpt.wire.messages import SCALES, SHARES_PARTS, AgentSettings, JobHealth, JobSpec, Message, Node
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.own_addresses import own_addresses

_LOOPBACK = "127.0.0.1"
_EVERYONE = "roster"  # A key in the store.


class Roster(msgspec.Struct, frozen=True):
    """A job's nodes as one of them needs to know them: all, or only its neighbours. See `JobSpec`."""

    nodes: tuple[Node, ...]
    secret: str
    dated: str | None = None  # A node of the job whose agent an earlier release left running.
    left_out: int = 0
    partners: tuple[str, ...] = ()

    @classmethod
    def of(cls, nodes: tuple[Node, ...], secret: str) -> "Roster":
        return cls(nodes, secret, next((node.name for node in nodes if node.ability < SHARES_PARTS), None))

    def abridged(self, settings: AgentSettings) -> dict[str, "Roster"]:
        """By node, for all but the coordinator and agents of earlier releases. Those need it whole."""
        first, found = self.nodes[0], partners(self.nodes, settings)

        def for_node(node: Node) -> Roster:
            nodes, names = neighbours(first, node, found[node.name]), [one.name for one in found[node.name]]
            if left_out := len(self.nodes) - len(nodes):
                return Roster(nodes, self.secret, self.dated, left_out, tuple(names))
            return self

        return {node.name: for_node(node) for node in self.nodes[1:] if node.ability >= SCALES}

    def job(
        self, claim: Claim, generation: int, settings: AgentSettings, inherited: tuple[SnapshotId, ...]
    ) -> JobSpec:
        nodes, secret = self.nodes, self.secret
        return JobSpec(claim, generation, nodes, secret, settings, inherited, self.left_out, self.partners)

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)


class _Answer(NamedTuple):
    node: str
    machine: str
    sockets: str
    options: dict[str, str]


class OwnAgent(Protocol):
    """What the world needs of this rank's `AgentSession`."""

    address: Address
    health: JobHealth
    ability: int

    def listen(self, host: str, secret: str, *, for_readers: bool = False) -> int: ...
    def begin(self, job: JobSpec, rank: int) -> None: ...
    def end_job(self, reason: str) -> None: ...
    def abandon(self, reason: str) -> None: ...
    def check_not_abandoned(self) -> bool: ...
    def latest(self) -> Any: ...
    def tell(self, message: Message) -> None: ...


def own_node(agent: OwnAgent, for_readers: tuple[str, int] | None, host: str = "", port: int = 0) -> Node:
    rack = os.environ.get("MITHRIL_RACK", "")
    return Node(agent.address.node, rack, host, port, ability=agent.ability, for_readers=for_readers)


def group_by_node(placed: Iterable[tuple[Node, Iterable[int]]]) -> tuple[Node, ...]:
    """One entry per node with all of its ranks, in the order in which they first come."""
    first: dict[str, Node] = {}
    ranks: dict[str, list[int]] = {}
    for node, some in placed:
        first.setdefault(node.name, node)
        ranks.setdefault(node.name, []).extend(some)
    return tuple(msgspec.structs.replace(node, ranks=tuple(ranks[name])) for name, node in first.items())


def listen_host(store: Any, *, one_machine: bool) -> str:
    """`MITHRIL_HOST`, else the one address from which this machine reaches the job's store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    chosen = os.environ.get("MITHRIL_HOST")
    if not chosen and one_machine:
        return _LOOPBACK
    target = store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")
    try:
        found = socket.getaddrinfo(chosen or target or socket.gethostname(), 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not chosen:
            with socket.socket(family, kind) as route:
                route.connect(address)  # Picks a route and sends nothing.
                address = route.getsockname()
    except OSError as error:
        raise InvalidArgument(f"cannot find an address for the agent ({error}). Set MITHRIL_HOST.") from None
    if address[0] in ("0.0.0.0", "::"):
        raise InvalidArgument(
            "MITHRIL_HOST must be one address that the other nodes can reach, not a wildcard"
        )
    return str(address[0])


def _host_for_readers(store: Any, *, one_machine: bool) -> str:
    """As `listen_host`, but a job on one machine too takes an address that others can reach."""
    if os.environ.get("MITHRIL_HOST") or not one_machine:
        return listen_host(store, one_machine=one_machine)
    if host := next(own_addresses(), None):
        return host
    warn(
        "serve=True, but this machine has no address that others can reach, so it serves on loopback. If it "
        "has one, set MITHRIL_HOST to it."
    )
    return _LOOPBACK


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    with suppress(OSError):
        return namespace_id("net")
    return socket.gethostname()


def call_roll(agreement: Agreement, session: OwnAgent, options: Options) -> Roster:
    """Check that the ranks were given the same options, and open a port if they span nodes or serve."""
    name, shared_options = session.address.node, options.shared()

    def count(answers: list[_Answer]) -> tuple[str, int, int]:
        for rank, (*_, theirs) in enumerate(answers):
            for option, value in shared_options.items():
                if theirs.get(option) != value:
                    raise InvalidArgument(
                        f"{option} is {value} on rank {agreement.ranks[0]} but {theirs.get(option)} on rank "
                        f"{agreement.ranks[rank]}. Give every rank the same."
                    )
        firsts: dict[str, _Answer] = {}
        for answer in answers:
            first = firsts.setdefault(answer.node, answer)
            if answer.machine != first.machine:
                raise InvalidArgument(
                    f"two machines are both named {answer.node!r}. Set MITHRIL_NODE apart on each."
                )
            if answer.sockets != first.sockets:
                raise InvalidArgument(
                    f"the ranks of node {answer.node!r} have different socket folders, so they would not "
                    "share an agent. Give them one MITHRIL_SOCKET_DIR, or set MITHRIL_NODE apart."
                )
        return secrets.token_hex(32), len(firsts), len({first.machine for first in firsts.values()})

    what = "open the Checkpointer"
    folder = session.address.stem.parent.stat()
    own = _Answer(name, _machine(), f"{folder.st_dev}:{folder.st_ino}", shared_options)
    secret, nodes, machines = agreement.agree(own, count, (_Answer, tuple[str, int, int]), what)
    if nodes == 1 and not options.serve:
        return Roster.of(group_by_node([(own_node(session, None), range(agreement.size))]), secret)

    def serve() -> tuple[str, int]:
        host = _host_for_readers(agreement.store and agreement.store.raw, one_machine=machines == 1)
        return host, session.listen(host, secret, for_readers=True)

    def listen() -> Node:
        for_readers = serve() if options.serve else None
        if nodes == 1:
            return own_node(session, for_readers)
        host = listen_host(agreement.store.raw, one_machine=machines == 1)
        if machines > 1 and host.startswith(("127.", "::1")):
            raise InvalidArgument(
                f"node {name} would listen on {host}, which the job's other machines cannot reach. Set "
                "MITHRIL_HOST to its address on the job's network."
            )
        return own_node(session, for_readers, host, session.listen(host, secret))

    def hand_out(by_rank: list[Node]) -> list[Roster]:
        whole = Roster.of(group_by_node((node, [rank]) for rank, node in enumerate(by_rank)), secret)
        if nodes > 1:
            agreement.put(_EVERYONE, msgspec.msgpack.encode(whole))
        abridged = whole.abridged(options.settings)
        return [abridged.get(node.name, whole) for node in by_rank]

    node = agreement.all_or_none(listen, what, CheckpointError)
    return agreement.deal(node, hand_out, (Node, Roster), what)


def whole_roll(agreement: Agreement) -> Roster:
    """With the nodes that `call_roll` left out."""
    return msgspec.msgpack.decode(agreement.get(_EVERYONE), type=Roster)
