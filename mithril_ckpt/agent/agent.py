"""What an agent's threads share."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from mithril_ckpt.agent.allocator import Allocator
from mithril_ckpt.agent.coordinator_link import Downlinks
from mithril_ckpt.agent.guests import GuestReader
from mithril_ckpt.agent.health import Health
from mithril_ckpt.agent.part_names import names_of
from mithril_ckpt.agent.rules.coordinator import Coordinator
from mithril_ckpt.agent.rules.ledger import Arrival, Ledger
from mithril_ckpt.agent.rules.slots import Piece
from mithril_ckpt.agent.system import System
from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.format.records import Claim
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import Reader, SlotReader
from mithril_ckpt.wire.messages import Description, Fence, Holdings, JobSpec, Open, Survey, TierName

if TYPE_CHECKING:
    from mithril_ckpt.agent.trainer_session import TrainerSession

_JOB_WAIT_S = 1.0
_DEPARTURE_WAIT_S = 2.0
_LOCAL_DIRS_KEPT = 4


class Agent:
    """Owns the lock, the job with its tiers and its successor, and the list of trainers.

    Any thread may use it and its parts, and only a field's owner assigns to it. Look with `lock`, and never
    block while holding that, except to exit. What may free a slot or give a thread work goes inside `change`.
    """

    def __init__(self, url: str, node: str, system: System | None = None) -> None:
        self.url, self.node, self.system = url, node, system or System()
        self.lock = self.system.lock()
        self.changed = self.system.condition(self.lock)
        self.ledger = Ledger(self.system.min_backlog_steps, self.lock)
        self.health, self.downlinks, self.allocator = Health(self), Downlinks(self), Allocator(self)
        self.trainers: list[TrainerSession] = []
        self.root: Root | None = None
        self.local: DurableTier | None = None
        self.local_dirs: list[str] = []  # Where this job and earlier ones keep their local tiers.
        self.coordinator: Coordinator | None = None  # On the job's first node.
        self.successor: Claim | None = None  # Of a job that has taken the run over.
        self.writing_group: str | None = None  # That of the last trainer to begin a job.
        self.leaving = False  # It goes as soon as it has stored what it holds.
        self.orphaned = False  # The job has crashed, and no writer is left.
        self._crashed = False  # A writer of this job left without closing.
        self._tallied: set[Arrival] = set()

    @property
    def job(self) -> JobSpec | None:
        return self.ledger.job

    def writers(self) -> "list[TrainerSession]":
        return [trainer for trainer in self.trainers if trainer.job and not trainer.fenced]

    def departing(self) -> "list[TrainerSession]":
        """Writers that are gone, and whose last messages may not have been handled yet."""
        return [trainer for trainer in self.writers() if trainer.has_hung_up()]

    @contextmanager
    def change(self) -> Iterator[Ledger]:
        """Hold the lock, then draw the consequences of whatever was done and wake the threads."""
        with self.lock:
            try:
                yield self.ledger
            finally:
                self._follow_up()
                self.wake()

    def _follow_up(self) -> None:
        ledger = self.ledger
        if self.coordinator:
            self.tally(ledger.arrivals(self._tallied))
        floor = ledger.floor
        ledger.settle()
        # After a crash, spare slots wait for the next trainer instead.
        if ledger.floor != floor and not self._crashed:
            ledger.pool.sweep()
        for trainer in self.writers():
            trainer.grant_slot()

    def describe(self) -> Description:
        with self.lock:
            held_bytes, trainers = self.ledger.pool.held_bytes(), len(self.trainers)
            return Description(os.getpid(), self.node, self.url, held_bytes, trainers, self.local_dirs)

    def job_and_root(self) -> tuple[JobSpec | None, Root | None]:
        with self.lock:
            return self.job, self.root

    def job_writing_to(self, local: DurableTier) -> JobSpec | None:
        with self.lock:
            return self.job if local is self.local and not self.successor else None

    def fence(self, request: Fence) -> None:
        with self.change():
            for trainer in self.writers():
                then = trainer.job and trainer.job.generation == request.generation
                if then and trainer.rank in request.ranks:
                    trainer.fence(request.reason)

    # For those who read from this node. Call without the lock.

    def lease(self, piece: Piece) -> SlotReader | None:
        """Read a piece's slot, which is not reused until the reader closes."""
        with self.lock:
            if (slot := piece.slot) is None:
                return None
            slot.count_readers(+1)

            def release() -> None:
                with self.change():
                    slot.count_readers(-1)

            own_bytes, names = piece.receipt.geometry.image_bytes, partial(names_of, self, piece, piece.parts)
            return SlotReader(slot.region, piece.manifest, release, own_bytes, piece.parts, names)

    def list_pieces(self, request: Survey) -> Holdings:
        if request.tier == "local":
            found = [tier.holdings(request.run) for tier in self._local_tiers(request.run)]
            receipts = [receipt for one in found for receipt in one.receipts]
            return Holdings(receipts, [snapshot for one in found for snapshot in one.committed])
        with self.lock:
            if request.of_job:
                if not self.coordinator or self.ledger.run != request.run:
                    return Holdings()
                return Holdings(self.coordinator.in_memory, nodes=self.coordinator.job.nodes)
            # A dead trainer's last step would otherwise displace the one that a restore chooses from this.
            self.changed.wait_for(lambda: not self.departing(), _DEPARTURE_WAIT_S)
            if self.orphaned and not request.by_agent:
                self.ledger.hold_floor(True)
            pieces = self.ledger.pieces.values() if self.ledger.run == request.run else ()
            held = [piece for piece in pieces if piece.slot]
            return Holdings(
                [p.receipt for p in held if not p.guard], parity=[p.guard.parity for p in held if p.guard]
            )

    def open_piece(self, request: Open) -> Reader:
        receipt = request.receipt
        if request.tier == "local":
            return self.open_local(receipt)
        with self.lock:
            if (piece := self.ledger.find(receipt)) and piece.slot and request.guest:
                return GuestReader(self, piece, piece.slot)
            if piece and (reader := self.lease(piece)):
                return reader
        raise Damaged(f"{receipt} is no longer in the memory of node {self.node}")

    def open_local(self, receipt: Receipt) -> Reader:
        doubtful = None
        for tier in self._local_tiers(receipt.run):
            try:
                if receipt in tier.receipts(receipt.run, receipt.snapshot):
                    return tier.open(receipt)
            except StorageError:
                doubtful = doubtful or tier  # Only a record may be unreadable; the checksums will tell.
        if doubtful:
            return doubtful.open(receipt)
        raise Damaged(f"{receipt} is not in the local tier of node {self.node}")

    def _local_tiers(self, run: str) -> list[DurableTier]:
        return [self.system.local_tier(local_dir, self.url, run) for local_dir in reversed(self.local_dirs)]

    # With the lock.

    def wake(self) -> None:
        self.changed.notify_all()
        self.downlinks.wake_for_news()

    def tally(self, arrivals: Iterable[tuple[Receipt, TierName]]) -> None:
        if self.coordinator and arrivals:
            now_s, failing = self.system.monotonic(), {fault.tier for fault in self.health.of_job.faults}
            for receipt, tier in arrivals:
                self.coordinator.arrive(receipt, tier, now_s, failing)

    def await_job(self, run: str, term: tuple[int, int]) -> JobSpec | None:
        """That job, or a newer one of the run. Other nodes may hear of a job a moment before this one."""
        begun = self.changed.wait_for(
            lambda: self.ledger.run == run and self.job and self.job.term >= term, _JOB_WAIT_S
        )
        return self.job if begun else None

    def set_leaving(self, leaving: bool) -> None:
        self.leaving = leaving

    # Inside `change`.

    def switch_run(self, run: str) -> None:
        """Forget any other run."""
        if run != self.ledger.run:
            self.ledger.serve(run)
            self.root = self.local = self.coordinator = self.successor = None
            self.health.forget_outages()

    def begin(self, job: JobSpec) -> None:
        """Switch to a newer job."""
        system, run, local_dir = self.system, job.claim.run, job.settings.local_dir
        root = system.root(self.url, job.settings.storage_options)
        if self.job and self.job.claim != job.claim and self.writers():
            self.displace(job.claim)
        if self.job and (self.job.claim.run, self.job.settings) == (run, job.settings):
            root = self.root or root  # Keeps its connections.
        self.ledger.begin(job)
        self.root, self.local = root, system.local_tier(local_dir, self.url, run) if local_dir else None
        coordinates = job.nodes[0].name == self.node
        self.coordinator = Coordinator(job, self.ledger.statuses, system.monotonic()) if coordinates else None
        self.successor, self._crashed, self.orphaned, self._tallied = None, False, False, set()
        self.health.start_afresh()

    def displace(self, successor: Claim) -> None:
        """Another job has taken the run over."""
        if self.successor or not self.job or successor == self.job.claim:
            return
        self.successor = successor
        if writers := self.writers():
            self.ledger.displace(successor.resumed_from)
        else:
            self.ledger.rescue(everything=False)
        reason = (
            f"`mithril rollback` has set {self.url} back to {successor.resumed_from}. Start this job again, "
            "or call restore(), to go on from there."
            if successor.by_command
            else f"another job has taken over {self.url}, which this one wrote as epoch "
            f"{self.job.claim.epoch}. Stop this job, or call restore() to take the run back."
        )
        for trainer in writers:
            trainer.fence(reason)
        self.health.refresh()

    def use_local_dir(self, local_dir: str) -> None:
        others = [known for known in self.local_dirs if known != local_dir]
        self.local_dirs = [*others, local_dir][-_LOCAL_DIRS_KEPT:]

    def attach(self, trainer: "TrainerSession") -> None:
        self.trainers.append(trainer)
        if trainer.member:
            self.health.note_member(trainer.member, dead=False)

    def writer_joined(self, trainer: "TrainerSession") -> None:
        self.ledger.hold_floor(False)
        self.orphaned, self.writing_group = False, trainer.member.group if trainer.member else None

    def detach(self, trainer: "TrainerSession", *, clean: bool) -> None:
        self.trainers.remove(trainer)
        self.ledger.pool.disown(trainer)
        if trainer.member and not (clean or trainer.stopping):
            self.health.note_member(trainer.member, dead=True)
        if not clean and trainer.job and self.job and trainer.job.claim == self.job.claim:
            self._crashed = True
        if self._crashed and not self.writers():
            self.orphaned = True
            self.ledger.rescue(everything=True)
        elif self.leaving and not clean:  # The next agent gets only the other trainers' slots.
            self.ledger.rescue(everything=True)
