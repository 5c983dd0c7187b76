"""How much RAM each choice of settings takes, and which would fit. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from mithril_ckpt.agent.rules.slots import COPIES_PER_RANK
from mithril_ckpt.tiers.shared_memory import SLOT_SLACK

USUAL_GROUP = 8


class Settings(NamedTuple):
    slots: int
    peers: int
    parity_group: int | None = None

    @property
    def times_share(self) -> float:
        """The RAM that a node needs, over what its ranks save in a step."""
        copies = self.peers / (self.parity_group - self.peers) if self.parity_group else self.peers
        return (self.slots + COPIES_PER_RANK * copies) * (1 + SLOT_SLACK)

    def spelled(self, *, alone: bool = False) -> str:
        named = {"slots": self.slots, "peers": self.peers, "parity_group": self.parity_group}
        shown = [("slots", self.slots)] if alone else named.items()
        return ", ".join(f"{name}={value}" for name, value in shown if value is not None)


def choices(nodes: int, peers: int = 1, parity_group: int | None = None) -> Iterator[Settings]:
    """The best first: speed is given up before protection is."""
    peers = min(peers, nodes - 1)
    group = min(nodes, max(parity_group or USUAL_GROUP, 2 * peers))
    protections = [(peers, None)] + [(peers, group)] * (0 < peers < group - 1)
    for slots in (3, 2):
        yield from (Settings(slots, *protection) for protection in protections)
    yield Settings(1, *protections[-1])
    if peers:
        yield Settings(1, 0)


def advice(share_bytes: int, room_bytes: int, nodes: int, peers: int, parity_group: int | None) -> str:
    """A sentence that names the settings with which a node's share of the state fits in its room."""
    fitting = [
        one for one in choices(nodes, peers, parity_group) if one.times_share * share_bytes <= room_bytes
    ]
    if not fitting:
        return "Not even slots=1 would fit."
    named = (
        f"{one.spelled(alone=nodes == 1)} ({one.times_share * share_bytes / 2**30:.2f} GiB)"
        for one in fitting[:3]
    )
    return f"These settings would fit: {'; or '.join(named)}."
