"""The shared memory behind the ledger's slots."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

from mithril_ckpt.agent.rules.slots import Piece, Slot
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.tiers.tier import SlotReader

if TYPE_CHECKING:
    from mithril_ckpt.agent.agent import Agent


class SlotMemory:
    """Owns each slot's region. Call with the agent's lock, unless told otherwise."""

    def __init__(self, agent: "Agent") -> None:
        self._agent, self._pool = agent, agent.ledger.pool
        self.regions: dict[int, Region] = {}
        self._allocating = agent.system.lock()

    def held_bytes(self) -> int:
        return sum(region.nbytes for region in self.regions.values())

    def reserve(self, owner: Hashable, count: int, nbytes: int, numa_node: int | None = None) -> None:
        """Give `owner` exactly `count` slots of at least `nbytes`. Call without the lock."""
        agent = self._agent
        with self._allocating:
            with agent.change():
                lacking = self._pool.reserve(owner, count, nbytes)
                self.sweep(lacking * nbytes)
            if lacking:
                agent.system.require_memory(lacking * nbytes, f"{lacking} slots on node {agent.node}")
            for _ in range(lacking):
                region = agent.system.allocate_region(nbytes, numa_node)
                with agent.lock:
                    self.adopt(region, owner)
                    agent.health.advance()

    def adopt(self, region: Region, owner: Hashable | None) -> Slot:
        slot = self._pool.add(region.id, region.nbytes, owner)
        self.regions.setdefault(slot.id, region)
        return slot

    def sweep(self, at_least_bytes: float = math.inf) -> None:
        """Give back free slots that nobody owns."""
        for freed in self._pool.sweep(at_least_bytes):
            del self.regions[freed]  # Closed with the last reference, which a queued reply may hold.

    def lease(self, piece: Piece) -> SlotReader | None:
        """Read a piece's slot, which is not reused until the reader closes. Takes the lock."""
        with self._agent.lock:
            if (slot := piece.slot) is None:
                return None
            slot.count_readers(+1)

            def release() -> None:
                with self._agent.change():
                    slot.count_readers(-1)

            return SlotReader(self.regions[slot.id], piece.manifest, release)
