"""Serves a slot to a reader from outside the job, without keeping it from its trainer."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from mithril_ckpt.agent.rules.slots import Guest, Piece, Slot
from mithril_ckpt.errors import Damaged
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.tiers.tier import SlotReader

if TYPE_CHECKING:
    from mithril_ckpt.agent.agent import Agent


class GuestReader(SlotReader):
    """Make it with the agent's lock, and use it without.

    Bytes that are on their way when the slot is reused may be a later step's. So a guest gets copies and
    never the slot itself, and checks them against the manifest of the step that it opened.
    """

    def __init__(self, agent: "Agent", piece: Piece, slot: Slot) -> None:
        self._agent, self._piece, self._guest = agent, piece, (guest := Guest())
        slot.guests.add(guest)

        def leave() -> None:
            with agent.change():
                slot.guests.discard(guest)

        super().__init__(slot.region, piece.manifest, leave, piece.receipt.geometry.image_bytes, piece.parts)

    def places(self, start: int, stop: int) -> Iterator[tuple[Region, int, int]]:
        if self._guest.is_evicted:
            raise self._gone()
        self._guest.is_reading = True
        return super().places(start, stop)

    def part_names(self) -> list[str]:
        """With a real lease, since the agent remembers the names. It lasts only while the agent hashes."""
        if not (reader := self._agent.lease(self._piece)):
            raise self._gone()
        with closing(reader):
            return reader.part_names()

    def _gone(self) -> Damaged:
        return Damaged(
            f"{self._piece.receipt} gave way to a newer step in the memory of node {self._agent.node}"
        )
