"""The state that an agent's threads share, under one lock. Nothing blocks while holding it."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mithril_ckpt.agent.rules.coordinator import Coordinator
from mithril_ckpt.agent.rules.ledger import Arrival, Ledger
from mithril_ckpt.agent.rules.slots import Piece, Slot
from mithril_ckpt.errors import Damaged, OutOfMemory, StorageError
from mithril_ckpt.format.events import Trouble
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.format.records import Claim
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.root import Root, local_tier
from mithril_ckpt.tiers.shared_memory import Region, require_memory
from mithril_ckpt.tiers.tier import Reader, SlotReader
from mithril_ckpt.wire.messages import DURABLE, JobHealth, JobSpec, Message, TierFault, TierName

log = logging.getLogger("mithril_ckpt.agent")
# Activities whose failures are told apart.
PRUNING = "retention"
MAKING_ROOM = "making room"
OUT_OF_ROOM = "finding room"
_FAULTS_SHOWN = 16
_PULSES_PER_S = 1000  # For all of a job's agents together: the coordinator hears each, and answers it.


@dataclass(eq=False)
class Trainer:
    """An attached process. It becomes a writer when it begins a job."""

    pid: int
    has_news: Callable[[], bool]  # Whether its socket holds something that has not been read.
    starts_agents: bool = True
    job: JobSpec | None = None
    rank: int = 0
    has_slots: bool = False
    granted: Slot | None = None
    grant_sent: bool = False
    fenced: str = ""
    statuses_sent: int = 0
    outbox: list[tuple[Message, list[Region]]] = field(default_factory=list)


@dataclass
class _Outage:
    since_s: float
    error: BaseException
    tried_s: float = 0.0
    attempts: int = 0


class Agent:
    def __init__(self, url: str, node: str, ledger: Ledger | None = None) -> None:
        self.url, self.node = url, node
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        # A coordinator has a link per node. Woken at every change, they would cost it nodes squared.
        self.announcers: set[threading.Condition] = set()  # Woken when there is something to announce.
        self.confirmed = threading.Condition(self.lock)  # Notified when `followers` changes.
        self.ledger = ledger or Ledger()
        self.regions: dict[int, Region] = {}
        self.trainers: set[Trainer] = set()
        self.local_dirs: list[str] = []
        self.secrets: list[str] = []
        self.root: Root | None = None
        self.local: DurableTier | None = None
        self.coordinator: Coordinator | None = None
        self.successor: Claim | None = None
        self.crashed = False  # A writer of this job left without closing.
        self.orphaned = False  # And now none is left.
        self.leaving = False  # It goes as soon as it has stored what it holds.
        self.closing = False
        self.progress = 0
        self.outages: dict[tuple[TierName, str], _Outage] = {}
        self.failures: Counter[str] = Counter()  # Attempts, by tier.
        self.last_error: Trouble | None = None
        self.heard: dict[Hashable, JobHealth] = {}  # From the followers, or from the coordinator.
        self.followers: dict[Hashable, int] = {}  # The version of the status table that each has confirmed.
        self.health = JobHealth()  # Of this agent alone.
        self.pulse = JobHealth()  # Of the job.
        self._tallied: set[Arrival] = set()
        self._announced: tuple[object, ...] = ()
        self._pulsed_at_s = 0.0
        self._allocating = threading.Lock()

    @property
    def job(self) -> JobSpec | None:
        return self.ledger.job

    def writers(self) -> list[Trainer]:
        return [trainer for trainer in self.trainers if trainer.job and not trainer.fenced]

    def is_failing(self, tier: TierName) -> bool:
        return any(at == tier and activity != MAKING_ROOM for at, activity in self.outages)

    @contextmanager
    def change(self) -> Iterator[Ledger]:
        """Hold the lock, then draw the consequences of whatever was done and wake the threads."""
        with self.changed:
            try:
                yield self.ledger
            finally:
                self._follow_up()
                self._wake()

    def _wake(self) -> None:
        self.changed.notify_all()
        ledger = self.ledger
        if (news := (ledger.statuses, ledger.statuses.version, self.pulse)) != self._announced:
            self._announced = news
            for announcer in self.announcers:
                announcer.notify()

    def _follow_up(self) -> None:
        ledger = self.ledger
        if self.coordinator:
            self.tally(ledger.arrivals(self._tallied))
        floor = ledger.floor
        ledger.settle()
        # After a crash, spare slots wait for the next trainer instead.
        if ledger.floor != floor and not self.crashed:
            self._free(ledger.pool.sweep())
        for trainer in self.writers():
            if trainer.has_slots and trainer.granted is None:
                trainer.granted, trainer.grant_sent = ledger.pool.grant(trainer), False

    def tally(self, arrivals: Iterable[tuple[Receipt, TierName]]) -> None:
        if self.coordinator and arrivals:
            now_s, failing = time.monotonic(), {fault.tier for fault in self.pulse.faults}
            for receipt, tier in arrivals:
                self.coordinator.arrive(receipt, tier, now_s, failing)

    def serve(self, run: str) -> None:
        """Forget any other run. Call inside `change`."""
        if run != self.ledger.run:
            self.ledger.serve(run)
            self.root = self.local = self.coordinator = self.successor = None
            self.outages.clear()

    def forget(self) -> None:
        """Give all memory back. Call inside `change`."""
        self.serve("")
        self._free(self.ledger.pool.sweep())

    def begin(self, job: JobSpec) -> None:
        """Switch to a newer job. Call inside `change`."""
        root = Root.at_canonical(self.url, job.settings.storage_options)
        local_dir = job.settings.local_dir
        if self.job and self.job.claim != job.claim and self.writers():
            self.displace(job.claim)
        if self.job and (self.job.claim.run, self.job.settings) == (job.claim.run, job.settings):
            root = self.root or root  # Keeps its connections.
        self.ledger.begin(job)
        self.root, self.local = root, local_tier(local_dir, self.url, job.claim.run) if local_dir else None
        coordinates = job.nodes[0].name == self.node
        self.coordinator = Coordinator(job, self.ledger.statuses, time.monotonic()) if coordinates else None
        self.successor, self.crashed, self.orphaned = None, False, False
        self._tallied, self._announced = set(), ()
        self.heard.clear()
        self.outages.clear()
        self.take_pulse()

    def displace(self, successor: Claim) -> None:
        """Another job has taken the run over. Call inside `change`."""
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
            self.fence(trainer, reason)
        self.take_pulse()

    def fence(self, trainer: Trainer, reason: str) -> None:
        trainer.fenced, trainer.has_slots = reason, False
        self.ledger.pool.disown(trainer, still_running=True)

    # Health.

    def report(self, tier: TierName, activity: str, error: BaseException | None) -> int:
        """Note how an attempt ended. Returns the failures in a row. Call with the lock."""
        if error is None:
            if self.outages.pop((tier, activity), None):
                self.take_pulse()
            return 0
        outage = self.outages.setdefault((tier, activity), _Outage(time.monotonic(), error))
        outage.error, outage.tried_s, outage.attempts = error, time.monotonic(), outage.attempts + 1
        self.failures[tier] += 1
        if tier in DURABLE:
            self.last_error = Trouble(time.time(), self.node, tier, str(error))
        if outage.attempts == 1:
            log.warning("%s tier, %s: %s", tier, activity, error)
        self.take_pulse()
        return outage.attempts

    def take_pulse(self) -> None:
        """Call with the lock."""
        now_s = time.monotonic()
        own = tuple(
            TierFault(
                tier,
                self.node,
                str(o.error),
                _may_pass(o.error),
                o.attempts,
                # A full disk is not tried again until its next step, and may have room by now.
                round((o.tried_s if activity == OUT_OF_ROOM else now_s) - o.since_s, 1),
                pruning=activity in (PRUNING, MAKING_ROOM),
                full=activity in (OUT_OF_ROOM, MAKING_ROOM),
            )
            for (tier, activity), o in self.outages.items()
        )
        health = JobHealth(self.progress, own, (), self.successor)
        heard = self.heard.values()
        others = [fault for pulse in heard for fault in pulse.faults if fault.node != self.node]
        faults = sorted([*own, *others], key=lambda f: (f.pruning, f.transient, -f.age_s))[:_FAULTS_SHOWN]
        progress = self.progress + sum(pulse.progress for pulse in heard)
        if self.coordinator:
            progress, lags = progress + self.coordinator.progress, self.coordinator.lags()
        else:
            lags = tuple(lag for pulse in heard for lag in pulse.lags)
        pulse = JobHealth(progress, tuple(faults), lags, self.successor)
        if (health, pulse) != (self.health, self.pulse):
            self.health, self.pulse = health, pulse
            self._wake()

    def tick(self, now_s: float) -> None:
        """Take the pulse, less often in a larger job. Call with the lock."""
        if not self.job or now_s - self._pulsed_at_s >= len(self.job.nodes) / _PULSES_PER_S:
            self._pulsed_at_s = now_s
            self.take_pulse()

    def advance(self) -> None:
        """Count progress. No lock: a lost update still leaves the number changed."""
        self.progress += 1

    # Memory.

    def reserve(self, owner: Hashable, count: int, nbytes: int, numa_node: int | None = None) -> None:
        """Give `owner` exactly `count` slots of at least `nbytes`. Call without the lock."""
        with self._allocating:
            with self.change() as ledger:
                lacking = ledger.pool.reserve(owner, count, nbytes)
                self._free(ledger.pool.sweep(lacking * nbytes))
            if lacking:
                require_memory(lacking * nbytes, f"{lacking} slots on node {self.node}")
            for _ in range(lacking):
                region = Region.allocate(nbytes, numa_node)
                with self.changed:
                    self.adopt(region, owner)
                    self.advance()

    def adopt(self, region: Region, owner: Hashable | None) -> Slot:
        slot = self.ledger.pool.add(region.id, region.nbytes, owner)
        self.regions.setdefault(slot.id, region)
        return slot

    def _free(self, slot_ids: list[int]) -> None:
        for freed in slot_ids:
            del self.regions[freed]  # Closed with the last reference, which a queued reply may hold.

    def lease(self, piece: Piece) -> SlotReader | None:
        """Read a piece's slot, which is not reused until the reader closes. Call with the lock."""
        slot = piece.slot
        if slot is None:
            return None
        slot.leases += 1

        def release() -> None:
            with self.change():
                slot.leases -= 1

        return SlotReader(self.regions[slot.id], piece.manifest, release)

    def local_tiers(self, run: str) -> list[DurableTier]:
        return [local_tier(local_dir, self.url, run) for local_dir in reversed(self.local_dirs)]

    def open_local(self, receipt: Receipt) -> Reader:
        doubtful = None
        for tier in self.local_tiers(receipt.run):
            try:
                if receipt in tier.receipts(receipt.run, receipt.snapshot):
                    return tier.open(receipt)
            except StorageError:
                doubtful = doubtful or tier  # Only a record may be unreadable; the checksums will tell.
        if doubtful:
            return doubtful.open(receipt)
        raise Damaged(f"{receipt} is not in the local tier of node {self.node}")


def _may_pass(error: BaseException) -> bool:
    return error.transient if isinstance(error, StorageError) else not isinstance(error, OutOfMemory)
