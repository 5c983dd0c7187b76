"""Test doubles for machines and storage. The rules in `Root`, `Catalog` and `Sources` are inherited."""

import hashlib
import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from mithril_ckpt.agent.system import System
from mithril_ckpt.errors import Damaged, Fenced, StorageError
from mithril_ckpt.format import paths
from mithril_ckpt.format.marks import Marks
from mithril_ckpt.format.records import Pin
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.storage.retry import DiskFull
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.notices import Notices
from mithril_ckpt.tiers.parity import ParityTier
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.tiers.tier import SlotReader, Unreachable
from mithril_ckpt.wire.messages import Holdings, Survey
from tests.simulation.clock import ConditionDouble, Violation

BACKLOG_STEPS = 2  # Lower than the engine's, so that short schedules reach it.


class Sink:
    """Takes any call, at any depth of attributes. It stands for logs and metrics."""

    def __getattr__(self, name):
        return self

    def __call__(self, *args, **kwargs):
        return None


class HungUp(Unreachable):
    """An agent died while another was reading from it."""


class RegionDouble:
    """A slot's memory. `content` is the receipt of the image in it. A shared part is the digest in `view`."""

    def __init__(self, slot_id, nbytes):
        self.id, self.nbytes, self.content, self.writer = slot_id, nbytes, None, None
        self.view = memoryview(bytearray(32))

    @property
    def fd(self):
        return self


class SystemDouble(System):
    """A machine of the cluster, as its agent sees it."""

    log = require_memory = Sink()
    start_thread = start_when_possible = Sink()  # The simulation starts its own threads.
    min_backlog_steps = BACKLOG_STEPS

    def __init__(self, machine):
        self._machine, self._cluster = machine, machine.cluster

    def monotonic(self):
        return self._cluster.clock.now

    def condition(self, lock=None):
        return ConditionDouble(self._cluster.clock)

    lock = condition

    def peer_process(self, socket):
        return next(self._cluster.clock.numbers)

    def allocate_region(self, nbytes, numa_node=None):
        return RegionDouble(next(self._cluster.slot_ids), nbytes)

    def grow_region(self, region, nbytes, numa_node=None):
        self._cluster.seen["slot grew"] += 1
        if self._cluster.slots > 1 and self._cluster.rng.random() < 0.2:
            raise PermissionError("sealed by an earlier release")
        region.nbytes = nbytes
        return region

    def map_region(self, region):
        return region

    def root(self, url, storage_options):
        return self._cluster.root

    def local_tier(self, local_dir, url, run):
        return self._machine.disk

    def parity_tier(self, nodes, secret, root):
        machines = self._cluster.machines_of[secret]
        group = [machines[node.name] for node in nodes]
        return SerialParityTier(
            [MemoryDouble(one, for_agent=True) for one in group], [one.disk for one in group], root
        )

    def disk_usage(self, path):
        return SimpleNamespace(free=0)


def digest(*values):
    return hashlib.sha256(repr(values).encode()).digest()


def base_of(receipt):
    """What a rank's shared part holds. Its `outline` counts how often that has changed."""
    return digest(receipt.rank, receipt.outline)


def check_content(reader, receipt):
    if isinstance(reader, SlotReader):
        if (process := getattr(reader, "served_by", None)) and not process.alive:
            raise HungUp(f"{receipt} was lost with its agent")
        if reader.region.content != receipt:
            if (process := getattr(reader, "leased_by", None)) and not process.alive:
                raise Damaged(f"{receipt} fails its checksums: its lease ended with its agent")
            raise Violation(f"a slot that is read as {receipt} holds {reader.region.content}")
        if len(reader.parts) != len(receipt.parts):
            raise Violation(f"{receipt} is offered without its shared part")
        if receipt.parts and receipt.rank < receipt.world and reader.parts[0].view != base_of(receipt):
            raise Violation(f"{receipt} is offered with another step's shared part")
    elif isinstance(reader, StoredDouble):
        if receipt.rank not in reader.tier.pieces.get(receipt.snapshot, ()):
            raise Damaged(f"{receipt} is missing from {reader.tier.where}")
    else:
        for _ in reader.stream(0, receipt.nbytes):  # So each piece and parity in its recipe is checked.
            pass


class _CheckingReader:
    """Gives no bytes, but checks that they are there."""

    def __init__(self, tier, receipt):
        self._reader, self._receipt = tier.open(receipt), receipt

    def manifest(self):
        return self._reader.manifest()

    def part_names(self):
        return self._reader.part_names()

    def stream(self, start, stop):
        check_content(self._reader, self._receipt)
        return ()

    def close(self):
        self._reader.close()
        self._reader = None  # A closed socket keeps nothing of the other agent's alive.


def _checking(tier):
    return SimpleNamespace(
        where=tier.where,
        holdings=tier.holdings,
        receipts=getattr(tier, "receipts", None),
        open=partial(_CheckingReader, tier),
    )


class SerialParityTier(ParityTier):
    def __init__(self, memories, disks, root):
        super().__init__([*map(_checking, memories)], [*map(_checking, disks)], root and _checking(root))

    def _ask(self, tiers, run):
        """One at a time instead of on threads."""
        for tier in tiers:
            super()._ask([tier], run)


@dataclass
class StoredDouble:
    tier: "TierDouble"
    manifest, part_names = bytes, list

    def close(self):
        pass


class TierDouble(DurableTier):
    """Whole pieces and records in dicts. Any call may be delayed, fail, or be the caller's last."""

    name = "local"
    read_threads = 1

    def __init__(self, cluster, where):
        self._cluster, self.where = cluster, where
        self.pieces, self.commits, self.groups = {}, {}, set()
        self.extras, self.not_finite, self._claims = set(), {}, {}
        self.outages = 0
        self.room = math.inf  # For this many pieces.
        self.was_full = False

    def call(self, chance=None):
        self._cluster.clock.pause(chance)
        if self.outages:
            self._cluster.seen[f"failed {self.name} call"] += 1
            raise StorageError(f"{self.where} is down", transient=True)

    def committed(self):
        self._cluster.referee.listing()
        self.call()
        return sorted(self.commits)

    def started(self):
        self.call()
        return sorted(self.pieces.keys() | self.groups)

    def receipts(self, run, snapshot):
        self.call()
        found = {r.rank: r for r in self.commits.get(snapshot, ())} | self.pieces.get(snapshot, {})
        return [found[rank] for rank in sorted(found)]

    def has(self, receipt):
        """A piece's shared parts are stored with it here. `shared_store` simulates the real thing."""
        return self._receipt(receipt.run, receipt.snapshot, receipt.rank) == receipt

    def open(self, receipt):
        return StoredDouble(self)

    def put(self, receipt, source, where, progress=None):
        self.call()
        check_content(source, receipt)
        if sum(map(len, self.pieces.values())) >= self.room:
            self.was_full = True
            self._cluster.seen["write to a full disk"] += 1
            raise DiskFull(f"{self.where} is full")
        self.pieces.setdefault(receipt.snapshot, {})[receipt.rank] = receipt
        self._cluster.referee.stored(self, receipt)
        self.call()

    def commit(self, receipts, *, extra=False, not_finite="", claim=None):
        receipts = list(receipts)
        snapshot = receipts[0].snapshot
        self.call()
        self.groups.add(snapshot)
        self.call()
        if not (extra and snapshot in self.commits):
            self.commits[snapshot], self.not_finite[snapshot] = receipts, not_finite
            self._claims.update({claim.epoch: claim} if claim else {})
            (self.extras.add if extra else self.extras.discard)(snapshot)
        self._cluster.referee.committed(self, receipts)

    def is_extra(self, snapshot):
        self.call()
        return snapshot in self.extras or snapshot not in self.commits

    def committed_marks(self, snapshot):
        """At once, as it mostly is from the cache."""
        if snapshot in self.commits:
            marks = Marks.of(sorted(self.commits[snapshot], key=lambda receipt: receipt.rank))
            return marks._replace(not_finite=marks.not_finite or self.not_finite[snapshot])
        return None

    def _loose_marks(self, snapshot, ranks):
        first = self.pieces.get(snapshot, {}).get(0)
        return first and Marks.of([first])

    def has_group(self, snapshot):
        self.call()
        return snapshot in self.groups

    def uncommit(self, snapshot):
        self.call()
        self.commits.pop(snapshot, None)

    def delete(self, snapshot):
        self.uncommit(snapshot)
        self.call(0.3 if self._cluster.pinning else None)
        self._cluster.referee.deleting(self, snapshot)
        self.pieces.pop(snapshot, None)
        self.uncommit(snapshot)
        self.groups.discard(snapshot)

    def tidy(self):
        """No write here is ever half done."""

    def sweep_parts(self):
        return []

    def discard(self, receipt):
        """So there is nothing to remove."""

    def finish(self, receipt):
        """Nor is one ever left unsynced."""

    def _ranks(self, snapshot):
        self.call()
        return list(self.pieces.get(snapshot, ()))

    def _receipt(self, run, snapshot, rank):
        self.call()
        return self.pieces.get(snapshot, {}).get(rank)


class NoticesDouble:
    """The root's store, for the only objects that the rules put there themselves."""

    def __init__(self, call):
        self._call, self.keys = call, set()

    def put(self, key, data):
        self._call()
        self.keys.add(key)

    def delete(self, keys):
        self._call()
        self.keys.difference_update(keys)

    def children(self, folder):
        self._call()
        return [key.split("/")[2] for key in self.keys if key.startswith(f"{folder}/")]


class RootDouble(TierDouble, Root):
    name = "remote"

    def __init__(self, cluster):
        super().__init__(cluster, "the root")
        self.claims, self._records, self._pins = {}, {}, set()
        self.store = NoticesDouble(self.call)
        self.notices = Notices(cluster.clock.monotonic, self._running_machine)
        self.refused = set()  # Ranks.

    def put(self, receipt, source, where, progress=None):
        if receipt.rank in self.refused:
            raise StorageError(f"{self.where} does not take {receipt} just now", transient=True)
        super().put(receipt, source, where, progress)

    def _running_machine(self):
        return f"{self._cluster.clock.running.process.machine.number:016x}"

    def notices_of(self, snapshot):
        return [key for key in self.store.keys if key.startswith(f"{paths.snapshot_folder(snapshot)}/")]

    def delete(self, snapshot, takes_down):
        super().delete(snapshot)
        self.store.keys.difference_update(filter(takes_down, self.notices_of(snapshot)))

    def record(self, key, kind):
        self.call()
        return self._records.get(key)

    def names(self, group, parse):
        self.call()
        return sorted(self.claims if group == paths.EPOCHS else self._pins)

    def claim(self, claim):
        self.call()
        if self.claims.setdefault(claim.epoch, claim) != claim:
            raise Fenced(f"another job claimed epoch {claim.epoch} first")
        self._records[paths.claim(claim.epoch)] = claim
        self._cluster.referee.claimed(claim)

    def pin(self, name, snapshot):
        self.call()
        self._pins.add(name)
        self._records[paths.pin(name)] = Pin(snapshot)

    def unpin(self, name, *, missing_ok=False):
        self.call()
        self._pins.discard(name)
        self._records.pop(paths.pin(name), None)


class MemoryDouble:
    """An agent's slots, as a restore reaches them."""

    def __init__(self, machine, *, for_agent=False):
        self._machine, self.where = machine, f"the memory of {machine.name}"
        self._for_agent = for_agent  # A restore would have started an agent where there is none.

    def holdings(self, run):
        if not (process := self._machine.process):
            if self._for_agent:
                raise Unreachable(f"{self.where} does not answer")
            return Holdings()
        for session in process.agent.departing():  # The agent waits for these, which this caller cannot.
            session._channel.up.drain()
        return process.agent.list_pieces(Survey(run, "memory", self._for_agent))

    def open(self, receipt):
        process = self._machine.process
        piece = process and process.agent.ledger.pieces.get((receipt.snapshot, receipt.rank))
        if reader := piece and process.agent.lease(piece):
            reader.served_by, reader.leased_by = process if self._for_agent else None, process
            return reader
        raise Damaged(f"{receipt} is no longer in {self.where}")


class SourcesDouble(Sources):
    """`others` holds every machine, by name."""

    def holders(self):
        tiers = ("memory", "local") if self.local_dirs else ("memory",)
        return [(tier, name) for tier in tiers for name in self.others]

    def tiers(self, holder, run):
        tier, machine = holder[0], self.others[holder[1]]
        return [(tier, MemoryDouble(machine) if tier == "memory" else machine.disk)]

    def parity_tier(self, nodes, run):
        machines = [self.others[name] for name in nodes]
        return SerialParityTier(
            map(MemoryDouble, machines), [machine.disk for machine in machines], self.root
        )


class SerialCatalog(Catalog):
    def _ask_nodes(self, run, enough):
        """One at a time instead of on threads. A disk that is down fails the survey."""
        for holder in self.sources.holders():
            for _, tier in self.sources.tiers(holder, run):
                self._note(holder, tier.holdings(run), run)
