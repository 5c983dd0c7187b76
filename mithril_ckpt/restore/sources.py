"""The places that a process can read a run from, cheapest first. No torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Literal, TypeVar

from mithril_ckpt.storage.retry import retrying
from mithril_ckpt.tiers.memory import MemoryTier
from mithril_ckpt.tiers.parity import ParityTier
from mithril_ckpt.tiers.peer import AgentTier, IdleConnections
from mithril_ckpt.tiers.root import Root, local_tier
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.tiers.tier import ReadableTier, Unreachable
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.local_agents import Address
from mithril_ckpt.wire.messages import Node, TierName

T = TypeVar("T")
Holder = tuple[Literal["memory", "parity", "local"], str]
"""A tier of a named node. "parity" is each of the nodes that can rebuild a piece between them."""
_DEARER = {"memory": 0, "parity": 1, "local": 2}


class NodesOnDemand(Mapping[str, Node]):
    """By name. They are listed when first needed, which on most ranks is never."""

    def __init__(self, listing: Callable[[], Iterable[Node]]) -> None:
        self._listing = listing

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self._listing()}

    def __getitem__(self, name: str) -> Node:
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)


@dataclass(frozen=True)
class Sources:
    """With only `root`, no agent is involved."""

    root: Root
    node: str = ""
    agent: Address | None = None
    local_dirs: Sequence[str] = ()
    mapped: Mapping[int, Region] = field(default_factory=dict)
    others: Mapping[str, Node] = field(default_factory=dict)  # It may have this node too.
    secret: str = ""
    others_may_be_dead: bool = False
    timeout_s: float = 30.0
    guest: bool = False  # Outside the job: see `AgentTier`.
    idle: IdleConnections = field(default_factory=IdleConnections)

    def insist(self, attempt: Callable[[], T]) -> T:
        """Try again while an agent cannot be reached; only once where a dead one is to be expected."""
        return retrying(attempt, Unreachable, 1 if self.others_may_be_dead else None)

    def holders(self) -> list[Holder]:
        nodes = dict.fromkeys((self.node, *self.others))
        return [(tier, node) for tier in ("memory", "local") for node in nodes]

    def tiers(self, holder: Holder, run: str) -> list[tuple[TierName, ReadableTier]]:
        tier, name = holder
        assert tier != "parity"
        if name == self.node and tier == "local":
            return [("local", local_tier(local_dir, self.root.where, run)) for local_dir in self.local_dirs]
        if name == self.node:
            return [("memory", MemoryTier(self.agent.connect, self.mapped))] if self.agent else []
        if name not in self.others:
            return []
        connect = partial(Channel.dial, self.others[name], self.secret, self.timeout_s)
        return [
            (
                "peer" if tier == "memory" else "local",
                AgentTier(name, connect, tier, self.idle, guest=self.guest),
            )
        ]

    def cheapest_first(self, holders: Sequence[Holder], run: str) -> Iterator[tuple[TierName, ReadableTier]]:
        """The root comes last even if it was not seen to hold the piece: an upload may have ended since."""
        ordered = sorted(holders, key=lambda holder: (_DEARER[holder[0]], holder[1] != self.node))
        for kind, same in groupby(ordered, key=lambda holder: holder[0]):
            if kind == "parity":
                yield "peer", self.parity_tier([name for _, name in same], run)
            else:
                yield from (tier for holder in same for tier in self.tiers(holder, run))
        yield "remote", self.root

    def parity_tier(self, nodes: Sequence[str], run: str) -> ReadableTier:
        memories = [tier for node in nodes for _, tier in self.tiers(("memory", node), run)]
        disks = [tier for node in nodes for _, tier in self.tiers(("local", node), run)]
        return ParityTier(memories, disks, self.root)
