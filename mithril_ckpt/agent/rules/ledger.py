"""What one agent holds and owes: which pieces must stay in RAM, and where each goes next. Pure.

A piece is one rank's part of a snapshot: saved on this node (`own`), or a copy for a peer. The agent's
threads tell the ledger what has happened, and ask it what to do next (`next_write`, `next_copy`, ...).

The *floor* is the job's newest snapshot that is complete in its safest RAM tier: at the peers, if it has any.
A restart falls back on it, so its pieces are *protected*, as are those of later snapshots that have not
failed there. Until a new job has a floor, what it may resume from is protected too (`kept`). A slot is free
once its piece is not protected and no write needs it. An upload can go by way of the local tier, so that a
slow root holds no slot; such snapshots are the *backlog*, which has a limit.

Copies and parity go on arriving after a crash. But the floor stands still once a restore has listed the slots
(`hold_floor`), since the next job keeps only the snapshots that it saw protected.

A node's parity of a snapshot is held like a peer's copy, and protected like one. A job with one slot has no
room to protect its own pieces: it keeps each only until its snapshot is durable, and at its peers. The local
tier then stands in for the slot: it keeps the floor, and a rescue takes that and the newest from there.

`kept` may grow during a job, by a repair or by what trainers tell a new agent. That does not reach a piece
that is *released*: its slot went to an owner as one that can come free, and may be the only such one it has.

For each durable tier, a piece is:

    State   Meaning                            Event                                        Next
    idle    Nobody wants it there              Its snapshot becomes pending there, if own   owed
                                               `rescue`                                     owed
    owed    This agent has to write it there   `stored`                                     done
                                               `lose`, or `displace` by another job         waived
                                               It stops being pending, and is not rescued   idle
    done    It is there                        Local only: the snapshot is complete, and    sealed
                                               this node has written its commit record
    waived  It will never be written there

A *rescue* stores pieces without the coordinator, after a crash or when another job begins. It also stores
what a job resumed from, if that job's first step is not healthy. The agent then looks whether the snapshot is
whole, and may commit it (`tiers/rescue.py`). `settle` forgets a piece that has no slot, is owed nowhere, and
about which the job expects no more news.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from mithril_ckpt.agent.rules.slots import COPIES_PER_RANK, Guard, Piece, Slot, SlotPool
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.tiers.held_parts import HeldPart
from mithril_ckpt.wire.messages import (
    DURABLE,
    TIERS,
    Begin,
    JobSpec,
    SnapshotStatus,
    StatusChanged,
    TierName,
    Tiers,
)
from mithril_ckpt.wire.snapshot_status import StatusTable

MIN_BACKLOG_STEPS = 4
MAX_BACKLOG_STEPS = 64
_NONE: Tiers = frozenset()
Arrival = tuple[SnapshotId, int, TierName]


class Ledger:
    """Owns an agent's pieces, slots and statuses. Call with the agent's lock, unless told otherwise."""

    def __init__(
        self, min_backlog_steps: int = MIN_BACKLOG_STEPS, lock: AbstractContextManager[object] | None = None
    ) -> None:
        self._lock = lock or nullcontext()
        self.run: str | None = None
        self.job: JobSpec | None = None
        self.statuses = StatusTable()
        self.pool = SlotPool(self)
        self.pieces: dict[tuple[SnapshotId, int], Piece] = {}
        self.floor: SnapshotId | None = None
        self.backlog_limit = self._min_backlog_steps = min_backlog_steps
        # Rescued snapshots to commit if they turn out whole, with the receipt of a piece that is stored.
        self.uncommitted: dict[TierName, dict[SnapshotId, Receipt]] = {tier: {} for tier in DURABLE}
        # Snapshots that were on the local tier only to be uploaded from there, or that it has given up on.
        self.staged: set[SnapshotId] = set()
        self.kept: set[SnapshotId] = set()
        # The ranks whose pieces of expired snapshots the coordinator has asked this node to delete.
        self.to_delete: list[tuple[SnapshotId, list[int]]] = []
        self.to_fetch: SnapshotId | None = None  # To be rescued too, as far as the local tier has it.
        self._floor_is_held = False
        self._term: tuple[int, int] | None = None
        self._safest: TierName = "memory"
        self._durable: Tiers = frozenset()
        self._one_slot = False
        self._newest: SnapshotId | None = None  # Complete in memory.
        self._last_floor: SnapshotId | None = None  # Of an earlier job, if that had peers.
        self._floor_version = 0
        self._last: SnapshotId | None = None  # Where a preempted job stops.

    # Events.

    def serve(self, run: str) -> None:
        """A different id means that the root was deleted: what we hold is not this run's state."""
        if run != self.run:
            self.run, self.job, self.floor, self.statuses = run, None, None, StatusTable()
            self._term, self._durable, self._last = None, frozenset(), None
            self._newest = self._last_floor = self.to_fetch = None
            self.pieces.clear()
            self.staged.clear()
            self.uncommitted = {tier: {} for tier in DURABLE}

    def begin(self, job: JobSpec) -> None:
        """Switch to a newer job. What was owed to the old one is rescued."""
        self.serve(job.claim.run)
        kept = set(job.inherited)
        if self.job and self.job.claim.epoch == job.claim.epoch:
            # Other agents may know a snapshot to be complete that we do not, so keep all of the last
            # generation's. Of earlier ones, which would pile up, keep the newest and the two oldest:
            # peers take copies in order, and have room for no more.
            held = sorted({piece.snapshot for piece in self.pieces.values() if self.is_protected(piece)})
            complete = [snapshot for snapshot in held if "memory" in self.statuses[snapshot].complete]
            safest = [snapshot for snapshot in complete if self._safest in self.statuses[snapshot].complete]
            kept = {*held[-2:], *complete[-1:], *safest[-1:], *held[:COPIES_PER_RANK]}
            kept.update(filter(self.job.wrote, held))
        if self.floor:
            self._last_floor = self.floor if self._safest == "peer" else None
        if job.settings.one_slot and self._last_floor:
            kept.add(self._last_floor)  # A restore counts the copies in RAM, where this has one too few.
        self.rescue(everything=False)
        self.pool.disown_copies()
        for piece in self.pieces.values():
            piece.released = False
        self.job, self.kept, self.floor, self._floor_version = job, kept, None, 0
        self._floor_is_held, self.to_delete = False, []
        self._term, self._safest = job.term, "peer" if job.peers else "memory"
        self._durable = frozenset(DURABLE if job.settings.local_dir else ("remote",))
        self._one_slot = job.settings.one_slot
        self._newest = self._newest if self._one_slot else None  # Its slot may go, but a rescue needs it.
        if self._one_slot:
            own = [piece for piece in self.pieces.values() if piece.own]
            self.rescue(everything=True, only=[piece for piece in own if not self._is_durable(piece)])

    def hold(
        self,
        receipt: Receipt,
        manifest: bytes,
        slot: Slot | None,
        apart: Sequence[HeldPart] = (),
        *,
        own: bool,
    ) -> Piece:
        """A piece that is known already keeps what it owes, and what is done."""
        piece = self.pieces.setdefault((receipt.snapshot, receipt.rank), Piece(receipt, b"", None, own))
        piece.own |= own
        piece.done.add("memory")
        if slot:
            self.pool.fill(slot, piece, manifest, apart)
        return piece

    def hold_parity(self, guard: Guard, manifest: bytes, slot: Slot, apart: Sequence[HeldPart]) -> Piece:
        """This node has done its share for the peer tier, which its own pieces then report."""
        parity = self.hold(guard.parity.receipt, manifest, slot, apart, own=False)
        parity.guard = guard
        for piece in self._own(parity.snapshot):
            piece.done.add("peer")
        return parity

    def give_up_encoding(self, snapshot: SnapshotId, reason: str) -> None:
        for piece in self._own(snapshot):
            self.lose(piece, "peer", reason)

    def replay(self, begin: Begin, slots: Mapping[int, Slot], bases: Mapping[int, HeldPart] = {}) -> None:
        """Take over what a trainer had handed to an agent that died."""
        for status in begin.statuses:
            self.statuses.merge(status)
        self.kept.update(begin.kept or ())
        sealed = {status.snapshot for status in begin.statuses if "local" in status.complete}
        for held in begin.held:
            apart = [bases[held.base]] if held.base and held.base in bases else []
            slot = slots.get(held.slot or -1) if apart or not held.base else None
            piece = self.hold(held.receipt, held.manifest, slot, apart, own=True)
            # Sealed again, a snapshot that retention has deleted since would get a record.
            piece.replayed, piece.sealed = True, piece.snapshot in sealed
            if not self._is_current(piece):
                piece.released = begin.kept is not None and piece.snapshot not in begin.kept
                if begin.kept is None and piece.snapshot.epoch == begin.job.claim.epoch:
                    self.keep(piece.snapshot)
                self.rescue(everything=False, only=[piece])
            elif not piece.slot:
                self._lose_from_ram(piece)

    def _lose_from_ram(self, piece: Piece) -> None:
        pending = self.statuses[piece.snapshot].pending
        if failed := frozenset(TIERS) if "memory" in pending else pending & {"peer"}:
            reason = f"the slot of rank {piece.receipt.rank} was lost with its agent"
            self.statuses.fail(piece.snapshot, failed, reason)

    def learn(self, news: StatusChanged) -> None:
        self.statuses.merge(news.status)
        if news.last:
            self._last = news.status.snapshot

    def hold_floor(self, held: bool) -> None:
        if self._floor_is_held and not held:
            self._floor_version = 0  # So the floor catches up.
        self._floor_is_held = held

    def keep(self, snapshot: SnapshotId) -> None:
        """A restore chose this snapshot: it stays until a job completes a newer one."""
        self.kept.add(snapshot)

    def limit_backlog(self, steps: int) -> None:
        """The disk has room for this many snapshots that wait for their upload."""
        self.backlog_limit = max(self._min_backlog_steps, min(MAX_BACKLOG_STEPS, steps))

    def stored(self, piece: Piece, tier: TierName) -> None:
        piece.done.add(tier)
        # Word that a step is bound may come after its job has ended, and then no coordinator counts it.
        is_late = tier == "remote" and tier in self._bound(piece) and not self._is_current(piece)
        if (tier in piece.rescue or is_late) and piece.receipt.run == self.run:
            self.uncommitted[tier][piece.snapshot] = piece.receipt

    def sealed(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            piece.sealed = True
        self.statuses.touch(pieces[0].snapshot)

    def copied(self, piece: Piece, node: str) -> None:
        piece.copied_to.add(node)
        if self.job and len(piece.copied_to) >= self.job.peers:
            piece.done.add("peer")

    def doubt_copies(self, rank: int, node: str) -> None:
        for piece in self.pieces.values():
            if piece.slot and piece.receipt.rank == rank and self._is_current(piece):
                piece.copied_to.discard(node)
                piece.done.discard("peer")

    def lose(self, piece: Piece, tier: TierName, reason: str) -> None:
        """The piece cannot be written to this tier: no good source is left, or there is no room."""
        if tier in piece.waived:
            return  # As when `displace` has freed the slot of a write that had just begun.
        piece.waived.add(tier)
        if piece.own and piece.receipt.run == self.run:
            piece.losses[tier] = reason
            self._tell_losses(piece)

    def _tell_losses(self, piece: Piece) -> None:
        """Again after every event: `close` or a timed schedule may bind the step only after the loss."""
        for tier in piece.losses.keys() & self.statuses[piece.snapshot].pending:
            self.statuses.fail(piece.snapshot, [tier], piece.losses[tier])

    def rescue(self, *, everything: bool, only: Iterable[Piece] | None = None) -> None:
        """Stop counting on the coordinator for what is owed, or for everything that is at hand."""
        for piece in list(self.pieces.values() if only is None else only):
            status = self.statuses[piece.snapshot]
            if "memory" in status.failed - status.complete:
                continue  # It was never whole. If it once was, copies may make it so again.
            at_hand = piece.slot or (self._one_slot and piece.own and "local" in piece.done)
            tiers = self._durable if everything and at_hand else self._bound(piece)
            if tiers := tiers - status.complete - piece.rescue:
                piece.rescue |= tiers
                for one in self._wards(piece.guard) if piece.guard else [piece]:
                    one.rescue |= tiers
                    for tier in tiers & one.done:
                        self.stored(one, tier)

    def _wards(self, guard: Guard) -> Iterable[Piece]:
        """What is stored in place of parity: the pieces that this node would hold copies of, without it."""
        for receipt in guard.parity.wards:
            ward = self.pieces.setdefault((receipt.snapshot, receipt.rank), Piece(receipt, b"", None, False))
            ward.ward_of = guard
            yield ward

    def displace(self, resumed_from: SnapshotId | None) -> None:
        """A successor has taken over from a running writer: only its ancestors are still worth storing."""
        self.rescue(everything=False)
        for piece in self.pieces.values():
            if self._is_current(piece) and (resumed_from is None or piece.snapshot > resumed_from):
                piece.waived.update(DURABLE)
                for snapshots in self.uncommitted.values():
                    snapshots.pop(piece.snapshot, None)

    def settle(self) -> None:
        """Call after every event: raises the floor, and forgets pieces that need nothing more."""
        for piece in self.pieces.values():
            if piece.losses:
                self._tell_losses(piece)
            if self._one_slot and piece.own and piece.slot and self._is_current(piece):
                self._pass_full_disk(piece)
        if self.job and self._floor_version != self.statuses.version:
            self._raise_floor(self.job)
        for piece in [piece for piece in self.pieces.values() if not piece.slot]:
            # `close` sends the newest step to every tier, and has to hear if a piece of it is gone.
            stays = piece.snapshot == self._newest or piece.snapshot in self._protected_on_disk()
            if not ((piece.own and stays) or self.is_awaited(piece) or self.owed(piece)):
                del self.pieces[piece.snapshot, piece.receipt.rank]
                if (piece.own or "local" in piece.done) and self.is_left_over(piece.snapshot):
                    self.staged.add(piece.snapshot)

    def _pass_full_disk(self, piece: Piece) -> None:
        """The only slot must not be written again before its step is stored somewhere.

        Not for a piece that has left its slot: other nodes may have forgotten theirs, and would never upload.
        """
        status = self.statuses[piece.snapshot]
        if "local" in status.failed - status.complete and "memory" not in status.failed:
            self.statuses.merge(SnapshotStatus(piece.snapshot, bound=frozenset({"remote"})))

    def _raise_floor(self, job: JobSpec) -> None:
        # One slot has no third snapshot to make room for, and hands its floor on to the next job.
        stands_still = self._floor_is_held and not self._one_slot
        news = [s for s in self.statuses.since(self._floor_version) if s.complete and job.wrote(s.snapshot)]
        is_first = not (self._newest and job.wrote(self._newest))
        if news and is_first and min(news, key=lambda status: status.snapshot).not_finite:
            self._rescue_last_healthy(job)
        for status in news:
            self._newest = max(status.snapshot, self._newest or status.snapshot)
            if self._safest in status.complete and not stands_still:
                self.floor = max(status.snapshot, self.floor or status.snapshot)
        if self.floor and job.peers:
            for piece in self.pieces.values():
                overtaken = piece.snapshot < self.floor and self._is_current(piece)
                if overtaken and "peer" in self.statuses[piece.snapshot].pending:
                    self.statuses.fail(piece.snapshot, ["peer"], "a newer step reached the peers first")
        self._floor_version = self.statuses.version

    def _rescue_last_healthy(self, job: JobSpec) -> None:
        """An earlier job saved it, so no coordinator counts it. In this epoch, it is one of those kept."""
        held = {snapshot for snapshot in (*self.kept, self._newest) if snapshot}
        wanted = {s for s in held if s.epoch == job.claim.epoch or s == job.claim.resumed_from}
        healthy = {snapshot for snapshot in wanted if not self.statuses[snapshot].not_finite}
        self.rescue(everything=True, only=[p for p in self.pieces.values() if p.snapshot in healthy])
        if "local" in self._durable:
            self.to_fetch = job.claim.resumed_from

    def found_on_disk(self, snapshot: SnapshotId, receipts: Iterable[Receipt]) -> None:
        """The answer to `to_fetch`."""
        if snapshot != self.to_fetch:
            return
        self.to_fetch = None
        for receipt in receipts:
            piece = self.pieces.setdefault((snapshot, receipt.rank), Piece(receipt, b"", None, False))
            piece.done.add("local")
            piece.rescue.add("remote")

    # Questions.

    def owed(self, piece: Piece) -> Tiers:
        """The durable tiers that this agent still has to write the piece to."""
        if piece.guard or (not piece.rescue and (not piece.own or self._durable <= piece.done)):
            return _NONE
        tiers = (self._bound(piece) | (self._durable & piece.rescue)) - piece.done - piece.waived
        if "remote" in tiers and "local" in self._durable and "local" not in piece.done | piece.waived:
            return tiers | {"local"}  # So the upload does not hold the slot.
        return tiers

    def is_awaited(self, piece: Piece) -> bool:
        """Whether the job has yet to hear that the piece is everywhere it is bound."""
        unfinished = self.statuses[piece.snapshot].pending or self._is_unsealed(piece)
        return piece.own and self._is_current(piece) and bool(unfinished)

    def has_stored_own(self, snapshot: SnapshotId, tier: TierName, ranks: int) -> bool:
        """Whether that many of this node's own pieces of the snapshot are in the tier."""
        return ranks <= sum(p.own and p.snapshot == snapshot and tier in p.done for p in self.pieces.values())

    def _uploading(self, job: JobSpec) -> set[SnapshotId]:
        """The job's snapshots that are on their way to the root, from any node."""
        return {s.snapshot for s in self.statuses if "remote" in s.pending and job.wrote(s.snapshot)}

    def holds(self, receipt: Receipt) -> bool:
        piece = self.pieces.get((receipt.snapshot, receipt.rank))
        return bool(piece and (piece.slot or piece.own))

    def wants_copy(self, receipt: Receipt) -> bool:
        return not self.holds(receipt) and (self.floor is None or receipt.snapshot >= self.floor)

    def owing(self, tier: TierName) -> set[SnapshotId]:
        return {piece.snapshot for piece in self.pieces.values() if tier in self.owed(piece)}

    def is_left_over(self, snapshot: SnapshotId) -> bool:
        """Whether what the local tier has of a snapshot serves nobody: it was passing through, or failed."""
        status = self.statuses[snapshot]
        if "local" not in self._durable or "local" in status.complete or "memory" in status.failed:
            return False
        if "local" in status.failed:
            return "remote" in status.complete or "remote" not in status.bound
        # `close` may yet bind the newest for the local tier.
        return "local" not in status.bound and "remote" in status.complete and snapshot != self._newest

    def next_write(self, tier: TierName, *, local_failing: bool = False) -> Piece | None:
        """Oldest first; but the newest healthy in a rescue or a preempted job, which may be cut short."""
        candidates = [p for p in self.pieces.values() if tier not in p.done and tier in self.owed(p)]
        if not candidates:
            return None
        if tier == "remote" and not local_failing:
            # In a hurry the newest goes from its slot, or an older upload would start meanwhile.
            newest = max(piece.snapshot for piece in candidates)
            candidates = [
                piece
                for piece in candidates
                if "local" not in self.owed(piece) or (piece.snapshot == newest and self._is_urgent(piece))
            ]
        if tier == "local" and len(backlog := self.backlog()) >= self.backlog_limit:
            candidates = [
                piece
                for piece in candidates
                if self._is_urgent(piece)
                or "remote" not in self.owed(piece)
                or piece.snapshot <= max(backlog)
            ]
        if urgent := [piece for piece in candidates if self._is_urgent(piece)]:
            return max(urgent, key=lambda p: (not self.statuses[p.snapshot].not_finite, p.snapshot, p.own))
        return min(candidates, key=lambda piece: piece.snapshot, default=None)

    def backlog(self) -> set[SnapshotId]:
        """Snapshots on the local tier that some rank may still have to upload from there."""
        return {
            piece.snapshot
            for piece in self.pieces.values()
            if "local" in piece.done
            and ("remote" in self.owed(piece) or ("remote" in self._bound(piece) and not piece.rescue))
        }

    def next_copy(self, rank: int, node: str) -> Piece | None:
        """The peer has room only for the oldest pieces that are still protected."""
        of_rank = [piece for piece in self.pieces.values() if piece.own and piece.receipt.rank == rank]
        pieces = [piece for piece in of_rank if self._is_due_at_peers(piece)]
        pieces.sort(key=lambda piece: piece.snapshot)
        wanted = (p for p in pieces[:COPIES_PER_RANK] if node not in p.copied_to and "peer" not in p.waived)
        return next(wanted, None)

    def next_encoding(self) -> SnapshotId | None:
        """There is room for the parity of the same pieces. What a dead agent had made is made again, last."""
        pieces = [p for p in self.pieces.values() if p.own and self._is_due_at_peers(p)]
        due = set(sorted({piece.snapshot for piece in pieces})[:COPIES_PER_RANK])
        due -= {piece.snapshot for piece in pieces if "peer" in piece.done | piece.waived}
        ready = [self.statuses[snapshot] for snapshot in due if "memory" in self.statuses[snapshot].complete]
        return min(ready, key=lambda s: ("peer" in s.complete, s.snapshot)).snapshot if ready else None

    def next_seal(self) -> list[Piece]:
        """This node's pieces of the oldest snapshot that is complete on the local tier but not recorded."""
        oldest = min((p.snapshot for p in self.pieces.values() if self._is_unsealed(p)), default=None)
        return [p for p in self.pieces.values() if p.own and p.snapshot == oldest] if oldest else []

    def next_rescue_commit(self, tier: TierName) -> SnapshotId | None:
        waiting = self.uncommitted[tier].keys()
        return max(waiting - self.owing(tier), default=None) if waiting else None

    def rescuing(self) -> bool:
        owing = any(piece.rescue and self.owed(piece) for piece in self.pieces.values())
        return owing or any(self.uncommitted.values()) or bool(self.to_fetch)

    def arrivals(self, sent: set[Arrival]) -> list[tuple[Receipt, TierName]]:
        """What the coordinator has not been told yet, in order. Updates `sent`."""
        due: dict[Arrival, Receipt] = {}
        for piece in self.pieces.values():
            if piece.own and piece.term == self._term:
                for tier in piece.done & self.statuses[piece.snapshot].pending:
                    due[piece.snapshot, piece.receipt.rank, tier] = piece.receipt
        if due.keys() == sent:
            return []
        fresh = sorted(due.keys() - sent, key=lambda key: (key[2] != "memory", key))
        sent.clear()
        sent.update(due)
        return [(due[key], key[2]) for key in fresh]

    def for_trainer(self, status: SnapshotStatus, rank: int) -> SnapshotStatus:
        """A trainer hears that the local tier is complete only once the record is on its disk."""
        piece = self.pieces.get((status.snapshot, rank))
        # An earlier job's piece, or one given up on, may have been forgotten before there was a record.
        forgotten = "local" in status.failed or not (self.job and self.job.wrote(status.snapshot))
        if self._is_unsealed(piece) if piece else forgotten:
            return replace(status, complete=status.complete - {"local"})
        return status

    def blocker(self, slots: Iterable[Slot]) -> tuple[SnapshotId, TierName] | None:
        """The snapshot and tier whose progress would free one of these slots."""
        pieces = sorted((slot.piece for slot in slots if slot.piece), key=lambda piece: piece.snapshot)
        for piece in pieces:
            if not self.is_protected(piece) and (owed := self.owed(piece)):
                full = "remote" in owed and len(self.backlog()) >= self.backlog_limit
                # A piece that only passes through the disk can do without it.
                passing = "remote" in owed and "local" not in self._bound(piece)
                return piece.snapshot, "local" if "local" in owed and not (full or passing) else "remote"
        for piece in pieces:
            for tier in TIERS if self._one_slot else TIERS[:2]:
                if self._is_current(piece) and tier in self.statuses[piece.snapshot].pending:
                    return piece.snapshot, tier
        return None

    # These take the lock, for a thread that is between two storage calls.

    def find(self, receipt: Receipt) -> Piece | None:
        with self._lock:
            piece = self.pieces.get((receipt.snapshot, receipt.rank))
            return piece if piece and piece.receipt == receipt else None

    def scheduled(self, snapshot: SnapshotId) -> Tiers:
        with self._lock:
            return self.statuses[snapshot].scheduled

    def is_extra(self, snapshot: SnapshotId, tier: TierName) -> bool:
        """Whether the snapshot goes to this tier though no schedule asked for it."""
        return tier not in self.scheduled(snapshot)

    def not_finite(self, snapshot: SnapshotId) -> str:
        with self._lock:
            return self.statuses[snapshot].not_finite

    def holds_up_others(self, snapshot: SnapshotId, tier: TierName) -> bool:
        with self._lock:
            return bool(self.owing(tier) - {snapshot})

    def finals(self) -> set[SnapshotId]:
        with self._lock:
            return {status.snapshot for status in self.statuses if status.final}

    def in_use(self) -> set[SnapshotId]:
        """Snapshots that must not be deleted from the local tier."""
        with self._lock:
            used = {p.snapshot for p in self.pieces.values() if self.owed(p) or self.is_awaited(p)}
            return used | self._protected_on_disk()

    def in_use_at_root(self, job: JobSpec) -> set[SnapshotId]:
        with self._lock:
            return self._uploading(job) | self.owing("remote") | self.uncommitted["remote"].keys()

    def spare(self, job: JobSpec, expired: set[SnapshotId], unfinished: set[SnapshotId]) -> set[SnapshotId]:
        """Those that a full disk can do without. None awaits upload, since nodes may share the folder."""
        with self._lock:
            return expired.union(filter(self.is_left_over, unfinished)) - self.in_use() - self._uploading(job)

    def unstage(self, snapshots: set[SnapshotId]) -> None:
        with self._lock:
            self.staged -= snapshots

    def deleted(self, share: object) -> None:
        with self._lock:
            if self.to_delete is share:
                self.to_delete = []

    def take_uncommitted(self, snapshot: SnapshotId, tier: TierName) -> Receipt | None:
        """A piece that is stored during the commit puts it back for another look."""
        with self._lock:
            return self.uncommitted[tier].pop(snapshot, None)

    def commit_failed(self, receipt: Receipt, tier: TierName) -> None:
        with self._lock:
            if receipt.run == self.run:
                self.uncommitted[tier][receipt.snapshot] = receipt

    # Rules.

    def _is_current(self, piece: Piece) -> bool:
        return piece.term == self._term

    def _own(self, snapshot: SnapshotId) -> list[Piece]:
        return [piece for piece in self.pieces.values() if piece.own and piece.snapshot == snapshot]

    def _protected_on_disk(self) -> set[SnapshotId]:
        """With one slot, what the peers hold of these makes them whole only together with the local tier."""
        if not (self._one_slot and "local" in self._durable):
            return set()
        if self._safest == "peer":
            return {self.floor} if self.floor else self.kept
        return {self._last_floor} if self._last_floor and not self.floor else set()

    def _is_due_at_peers(self, piece: Piece) -> bool:
        """The floor too, which a single slot holds without protecting it: a peer may have lost it."""
        is_floor = piece.slot is not None and piece.snapshot == self.floor
        return self._is_current(piece) and (is_floor or self.is_protected(piece))

    def _is_durable(self, piece: Piece) -> bool:
        return not self.statuses[piece.snapshot].complete.isdisjoint(DURABLE)

    def _is_urgent(self, piece: Piece) -> bool:
        last = self._last
        return bool(
            piece.rescue or (last and piece.term == (last.epoch, last.generation) and piece.snapshot <= last)
        )

    def _bound(self, piece: Piece) -> Tiers:
        return self._durable & self.statuses[piece.snapshot].pending if piece.own else _NONE

    def _is_unsealed(self, piece: Piece) -> bool:
        return piece.own and not piece.sealed and "local" in self.statuses[piece.snapshot].complete

    def is_inherited(self, piece: Piece) -> bool:
        """Whether it is protected, and an earlier job saved it."""
        if self.job is None:
            return True
        if self._one_slot and piece.own:
            return False
        ahead = piece.snapshot in self.kept and (self.floor is None or piece.snapshot >= self.floor)
        return ahead and not self._is_current(piece) and not piece.released

    def is_protected(self, piece: Piece) -> bool:
        """The newest complete snapshot stays, and so does every one that may yet replace it."""
        if piece.slot is None or piece.receipt.run != self.run:
            return False
        if not self._is_current(piece):
            return self.is_inherited(piece)
        status = self.statuses[piece.snapshot]
        if self._one_slot and piece.own:
            settled = self._is_durable(piece) or "remote" in status.failed
            return "peer" in status.pending or not settled
        if self._safest in status.failed - status.complete:
            return False
        return self.floor is None or piece.snapshot >= self.floor

    def is_needed(self, piece: Piece) -> bool:
        if piece.receipt.run != self.run:
            return False
        if self.is_protected(piece):
            return True
        owed = self.owed(piece)
        # A broken disk must not keep a new job from the slots of steps that are in the root.
        for_disk = "local" in owed and ("local" in self._bound(piece) or "remote" not in piece.done)
        # What a disk had of a step that failed there may have gone before the step was bound for the root.
        on_disk = "local" in piece.done and "local" not in self.statuses[piece.snapshot].failed
        return for_disk or ("remote" in owed and not on_disk)
