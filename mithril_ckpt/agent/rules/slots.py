"""Who owns each slot, and which one is written next. Pure: it never touches the memory itself.

A slot is a block of shared memory with room for one rank's image. Its owner, a trainer or the stream of
copies from a rank on another node, gets a few with `reserve` and fills them in turn. An image is overwritten
only once the ledger no longer needs it. Slots outlive their owners, so a restarted trainer finds its state.
It may `adopt` some, to pin them early. That gives it no right to them, and only orders what `reserve` picks.
A slot grows in place when its owner's state does, and keeps its piece and its state meanwhile.
Shared parts that lie apart from a slot belong to the pieces that refer to them, and go with the last.

    State    Meaning                              Event                           Next
    free     Empty, or its piece is not needed    `grant`, which drops the piece  filling
             and nobody is reading it             A reader takes a lease          held
                                                  `sweep`, if it has no owner     removed
    filling  Its owner is writing to it           `fill`                          held
                                                  The write or the owner fails    free
    held     Its piece is needed, or being read   Neither is true any more        free

A *guest* is a reader from outside the job, and holds no slot: one that only guests read is free. But it is
granted last, and to a trainer only once that asks. The guests are then evicted, and their checksums fail.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from mithril_ckpt.format.parity import Parity
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.tiers.held_parts import HeldPart, region_bytes_for
from mithril_ckpt.tiers.shared_memory import HUGE_PAGE_BYTES
from mithril_ckpt.wire.messages import Node, TierName

if TYPE_CHECKING:
    from mithril_ckpt.agent.rules.ledger import Ledger
    from mithril_ckpt.tiers.shared_memory import Region

COPIES_PER_RANK = 2  # The newest peer-complete step, and the one on its way.


@dataclass(eq=False)
class Guard:
    """A node's parity of one snapshot, and the way to the other nodes of its group."""

    parity: Parity
    nodes: tuple[Node, ...]
    secret: str = field(repr=False)


@dataclass(eq=False)
class Piece:
    """One rank's part of one snapshot, as this agent knows it. It may outlive its slot."""

    receipt: Receipt
    manifest: bytes
    slot: "Slot | None"
    own: bool  # Saved on this node, rather than a peer copy.
    done: set[TierName] = field(default_factory=set)  # The tiers that it has reached.
    copied_to: set[str] = field(default_factory=set)  # Nodes.
    rescue: set[TierName] = field(default_factory=set)  # To be written without a coordinator.
    waived: set[TierName] = field(default_factory=set)  # Never to be written.
    losses: dict[TierName, str] = field(default_factory=dict)  # Of those, the failures, with their reasons.
    sealed: bool = False  # Its local commit record is written.
    replayed: bool = False  # An earlier agent may have written it already.
    released: bool = False  # An earlier job saved it, and its slot's owner counts on overwriting it.
    parts: list[HeldPart] = field(default_factory=list)  # Its shared ones, while it has a slot.
    guard: Guard | None = None  # It is no rank's piece, but this parity.
    ward_of: Guard | None = None  # It is another node's, and a rescue can rebuild it from this.
    snapshot: SnapshotId = field(init=False)
    term: tuple[int, int] = field(init=False)  # The job that saved it: epoch and generation.

    def __post_init__(self) -> None:
        self.snapshot = self.receipt.snapshot
        self.term = self.snapshot.epoch, self.snapshot.generation


@dataclass(eq=False)
class Guest:
    is_reading: bool = True  # It has asked for bytes since its slot was last passed over.
    is_evicted: bool = False


@dataclass(eq=False)
class Slot:
    id: int
    nbytes: int
    region: "Region"
    owner: Hashable | None  # None once its writer or its job is gone.
    piece: Piece | None = None
    filling: bool = False
    leases: int = 0  # Open readers, but for guests.
    guests: set[Guest] = field(default_factory=set)
    numa_node: int | None = None
    adopter: Hashable | None = None
    is_retired: bool = False  # It failed to grow, so nobody is given it again.

    def mark_filling(self, filling: bool) -> None:
        self.filling = filling

    def count_readers(self, change: int) -> None:
        self.leases += change


def in_turn(slots: list[Slot]) -> list[Slot]:
    """In the order in which they are written: the empty ones, then by their piece's age."""
    return sorted(slots, key=lambda slot: slot.piece.snapshot if slot.piece else SnapshotId(0, 0, 0))


def _well_over(nbytes: int) -> int:
    return nbytes + max(nbytes // 16, HUGE_PAGE_BYTES)


class CopiesOf(NamedTuple):
    """The owner of the slots that take the copies of a rank on another node."""

    rank: int


class SlotPool:
    """Owns an agent's slots. Call it, and touch a slot or a piece, only under the agent's lock."""

    def __init__(self, rules: "Ledger") -> None:
        self.slots: dict[int, Slot] = {}
        self._rules = rules

    def owned(self, owner: Hashable | None) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.owner == owner]

    def held_bytes(self) -> int:
        apart = {part for part in self.parts() if part.is_apart}
        return sum(s.nbytes for s in self.slots.values()) + sum(region_bytes_for(p.nbytes) for p in apart)

    def parts(self) -> Iterator[HeldPart]:
        """Of every piece in a slot, the newest first."""
        for slot in reversed(in_turn(list(self.slots.values()))):
            yield from slot.piece.parts if slot.piece else ()

    def add(self, region: "Region", owner: Hashable | None, numa_node: int | None = None) -> Slot:
        fresh = Slot(region.id, region.nbytes, region, owner, numa_node=numa_node)
        slot = self.slots.setdefault(region.id, fresh)
        slot.owner = owner
        return slot

    def is_free(self, slot: Slot) -> bool:
        return not (slot.filling or slot.leases or (slot.piece and self._rules.is_needed(slot.piece)))

    def reserve(self, owner: Hashable, count: int, nbytes: int, numa_node: int | None = None) -> int:
        """Give `owner` up to `count` large enough slots from those at hand. Returns how many it lacks.

        One of them must be able to come free, or the job could never complete the snapshot that
        releases the others.
        """
        mine = self.owned(owner)
        for slot in mine:
            slot.owner = None
        for slot in self.owned(None):
            if slot.piece:
                slot.piece.released = False
        taken = lasting = 0
        for slot in self._fitting(owner, nbytes, numa_node, mine):
            stuck = bool(slot.piece and self._rules.is_inherited(slot.piece))
            protected = slot.piece and self._rules.is_protected(slot.piece)
            if slot not in mine and (slot.filling or (protected and not stuck)):
                continue  # What lands there, or what a state that grew left there, may wait for this owner.
            if taken < count and lasting + stuck < count:
                slot.owner, slot.adopter = owner, None
                taken, lasting = taken + 1, lasting + stuck
                if slot.piece:
                    slot.piece.released = not protected
        return count - taken

    def is_prepared(self, owner: Hashable, nbytes: int) -> bool:
        """Whether its slots are of about that size, and one of them is empty."""
        mine = self.owned(owner)
        return any(not s.piece for s in mine) and all(nbytes <= s.nbytes <= _well_over(nbytes) for s in mine)

    def note_growth(self, slot: Slot, region: "Region | None") -> None:
        """None if it failed. Then other processes may take it to be larger than it is."""
        if not region:
            slot.owner, slot.is_retired = None, True
        elif self.slots.get(slot.id) is slot:
            slot.region, slot.nbytes = region, region.nbytes

    def has_one_to_come(self, taker: Hashable, nbytes: int) -> bool:
        """Whether `taker` has no slot, and one that would fit is still protected for the last job."""
        pieces = (slot.piece for slot in self._fitting(taker, nbytes, None, []) if slot.piece)
        return not self.owned(taker) and any(one.own and self._rules.is_protected(one) for one in pieces)

    def adopt(self, adopter: Hashable, count: int, nbytes: int, numa_node: int | None) -> list[Slot]:
        """Before its job has begun: what `reserve` will give, if the job inherits what is protected now."""
        adopted: list[Slot] = []
        lasting = 0
        for slot in self._fitting(adopter, nbytes, numa_node, []):
            stuck = bool(slot.piece and self._rules.is_protected(slot.piece))
            if len(adopted) < count and lasting + stuck < count and not slot.filling:
                slot.adopter, lasting = adopter, lasting + stuck
                adopted.append(slot)
        return adopted

    def grant(self, owner: Hashable, nbytes: int = 0, *, evicts: bool = True) -> Slot | None:
        """Start filling the first free slot in turn that has room for `nbytes`, and no guest if possible."""
        free = [slot for slot in in_turn(self.owned(owner)) if slot.nbytes >= nbytes and self.is_free(slot)]
        slot = next((slot for slot in free if not slot.guests), None)
        if not slot and evicts:
            # Guests that have stopped go first. Then the latest to come, so that the others can finish.
            slot = min(reversed(free), key=lambda one: any(g.is_reading for g in one.guests), default=None)
        if not slot:
            return None
        for passed_over in free:
            for guest in passed_over.guests:
                guest.is_reading = False
        self._empty(slot)
        slot.filling = True
        return slot

    def fill(self, slot: Slot, piece: Piece, manifest: bytes, apart: Sequence[HeldPart] = ()) -> None:
        """`apart` are the piece's last shared parts. The others are in the slot."""
        self._empty(slot)
        areas = piece.receipt.areas[1 : 1 + len(piece.receipt.parts) - len(apart)]
        piece.parts = [*(HeldPart(slot.region, area.start, area.nbytes) for area in areas), *apart]
        if piece.slot:
            piece.slot.piece = None
        slot.piece, slot.filling, piece.slot, piece.manifest = piece, False, slot, manifest

    def disown(self, owner: Hashable, *, still_running: bool = False) -> None:
        """A writer that is still running may yet write to the slot it was granted, so that one stays."""
        for slot in self.owned(owner):
            if not (still_running and slot.filling):
                slot.owner, slot.filling = None, False
        for slot in self.slots.values():
            if slot.adopter == owner:
                slot.adopter = None

    def drop_larger(self, owner: Hashable, nbytes: int) -> None:
        """Those well over `nbytes`, after a guess that was too high or once bytes have moved into a part."""
        for slot in self.owned(owner):
            if slot.nbytes > _well_over(nbytes) and not slot.filling:
                slot.owner = None
                if self.is_free(slot):
                    self._remove(slot)

    def disown_copies(self) -> None:
        """One that is filling too: the old job's copy that lands there may have to stay."""
        for slot in self.slots.values():
            if isinstance(slot.owner, CopiesOf):
                slot.owner = None

    def sweep(self, at_least_bytes: float = float("inf")) -> list[int]:
        """Remove free slots that nobody owns, smallest first. Returns their ids."""
        removed = []
        for slot in sorted(self.owned(None), key=lambda slot: slot.nbytes):
            if at_least_bytes > 0 and self.is_free(slot):
                self._remove(slot)
                removed.append(slot.id)
                at_least_bytes -= slot.nbytes
        return removed

    def _remove(self, slot: Slot) -> None:
        self._empty(slot)
        del self.slots[slot.id]
        del slot.region  # Closed with the last reference, which a queued reply may hold.

    def _fitting(self, taker: Hashable, nbytes: int, numa_node: int | None, mine: list[Slot]) -> list[Slot]:
        """Slots without an owner that are large enough and not wasteful, the best first."""

        def rank(slot: Slot) -> tuple[int, ...]:
            elsewhere = slot.numa_node != numa_node
            return slot not in mine, slot.adopter != taker, slot.adopter is not None, elsewhere, slot.nbytes

        fits = (s for s in self.owned(None) if s.nbytes >= nbytes and (s in mine or s.nbytes <= 2 * nbytes))
        return sorted((slot for slot in fits if not slot.is_retired), key=rank)

    @staticmethod
    def _empty(slot: Slot) -> None:
        while slot.guests:
            slot.guests.pop().is_evicted = True
        if slot.piece:
            slot.piece.slot, slot.piece.manifest, slot.piece.parts, slot.piece = None, b"", [], None
