"""Computes this node's parity of each step, and rebuilds what a lost node held.

A node reads the segments that it needs from the other nodes' slots, and adds each to its parity as it
arrives. Nobody answers for another: a node reports its own pieces as being at their peers once its parity is
done, so a step is complete there when every node's is. If a node is lost midway, the step before still has
its own slots.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain

import msgspec

from mithril_ckpt._native import crc32c
from mithril_ckpt.agent import log, replication
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules.placement import parity_group_of
from mithril_ckpt.agent.rules.slots import CopiesOf, Guard, Slot
from mithril_ckpt.agent.system import back_off, needing_threads
from mithril_ckpt.errors import CheckpointError, Damaged, StorageError, Timeout
from mithril_ckpt.format.parity import LAYERS, OWN, SHARED, UNIT_BYTES, Parity, ParityGroup, ParityManifest
from mithril_ckpt.format.pieces import Geometry, Receipt, SharedPart, SnapshotId
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.held_parts import HeldPart
from mithril_ckpt.tiers.parity import WINDOW_BYTES, add_up
from mithril_ckpt.tiers.peer import AgentTier, NeighbourTier
from mithril_ckpt.tiers.tier import Reader, check_window, checked_crcs
from mithril_ckpt.wire.bulk import Pacer
from mithril_ckpt.wire.messages import JobSpec, Node, Rebuild

PARITY = CopiesOf(-1)  # The owner of its slots.
_ATTEMPTS = 3


class _BadBytes(Damaged):
    """A piece is there, and fails its checksums."""

    def __init__(self, receipt: Receipt, error: Damaged) -> None:
        super().__init__(str(error))
        self.receipt = receipt


def describe(
    group: ParityGroup,
    position: int,
    receipts: dict[int, Receipt],
    manifests: Mapping[int, bytes],
    names: Mapping[int, list[str]],
) -> tuple[Parity, bytes, list[str]]:
    """A node's parity, its manifest and its shared part's name, from those of the other nodes' pieces."""
    wards = {rank: (manifests[rank], names[rank]) for rank in group.wards(position)}
    manifest = msgspec.msgpack.encode(ParityManifest(receipts, wards))
    own_bytes, shared_bytes = (group.losses * group.row_bytes(layer, receipts) for layer in LAYERS)
    receipt = msgspec.structs.replace(
        receipts[group.ranks[position][0]],
        rank=group.parity_rank(position),
        geometry=Geometry(own_bytes, UNIT_BYTES, UNIT_BYTES),
        manifest_bytes=len(manifest),
        manifest_crc=crc32c(manifest),
        parts=(SharedPart(shared_bytes, UNIT_BYTES),) if shared_bytes else (),
    )
    content = msgspec.msgpack.encode([group, position, shared_bytes, sorted(names.items())])
    part_names = [hashlib.sha256(content).hexdigest()] if shared_bytes else []
    return Parity(receipt, group, position, [receipts[rank] for rank in wards]), manifest, part_names


class _Encoding:
    """One node's parity of one snapshot, from open readers of the other nodes' pieces."""

    def __init__(
        self, group: ParityGroup, position: int, receipts: dict[int, Receipt], readers: Mapping[int, Reader]
    ) -> None:
        self._group, self._position, self._receipts, self._readers = group, position, receipts, readers
        manifests = {rank: reader.manifest() for rank, reader in readers.items()}
        names = dict(zip(readers, self._each(lambda reader: reader.part_names()), strict=True))
        self._crcs = {rank: checked_crcs(data, receipts[rank], "memory") for rank, data in manifests.items()}
        self.parity, self.manifest, self.part_names = describe(group, position, receipts, manifests, names)

    def fill(self, layer: int, room: memoryview, arrived: Callable[[int], None]) -> None:
        group, row_bytes = self._group, self._group.row_bytes(layer, self._receipts)
        assert len(room) >= group.losses * row_bytes  # Parity has no checksum that would show a short sum.

        def stream(receipt: Receipt, start: int, stop: int) -> Iterator[memoryview]:
            for window in self._readers[receipt.rank].stream(start, stop):
                try:
                    check_window(window, start, self._crcs[receipt.rank], receipt, "its node's memory")
                except Damaged as error:
                    raise _BadBytes(receipt, error) from None
                start += len(window)
                yield window
                arrived(len(window))

        def sum_window(task: tuple[int, int]) -> None:
            row, offset = task
            cells = group.sources(self._position, row)
            terms = [(s, factor) for at, c, factor in cells for s in group.cell(at, c, layer, self._receipts)]
            add_up(
                room[row * row_bytes :][offset : min(offset + WINDOW_BYTES, row_bytes)], offset, terms, stream
            )

        tasks = [(row, offset) for row in range(group.losses) for offset in range(0, row_bytes, WINDOW_BYTES)]
        in_parallel(sum_window, tasks, AgentTier.read_threads)

    def _each(self, ask: Callable[[Reader], list[str]]) -> list[list[str]]:
        """At once where that may take long, since each node then hashes its own parts."""
        threads = len(self._readers) if any(receipt.parts for receipt in self._receipts.values()) else 1
        return in_parallel(ask, list(self._readers.values()), threads)


def keep_encoding(agent: Agent, job: JobSpec) -> None:
    """The thread that makes the parity of this job's steps."""
    nodes, group, position = parity_group_of(job, agent.node)
    pacer, rejections = Pacer(job.settings.peer_bytes_per_s), dict[SnapshotId, int]()
    memories = {node: NeighbourTier(node, job.secret) for node in nodes}
    while snapshot := _next(agent, job):
        failure: CheckpointError | None = None
        try:
            with needing_threads():
                _encode_step(agent, job, snapshot, memories, group, position, pacer)
        except Timeout:
            continue  # No slot is free yet.
        except _BadBytes as error:
            rejections = {snapshot: rejections.get(snapshot, 0) + 1}
            if rejections[snapshot] >= _ATTEMPTS:  # Once may be the wire; again and again is the slot.
                with agent.change() as ledger:
                    ledger.give_up_encoding(snapshot, str(error))
            continue
        except (Damaged, OSError) as error:  # A node has yet to get its pieces back, or descriptors ran out.
            failure = StorageError(str(error), transient=True)
        except CheckpointError as error:
            failure = error
        with agent.lock:  # It is no fault that a node has let go of a step that a newer one has replaced.
            failure = failure if agent.ledger.next_encoding() == snapshot else None
        if failures := agent.health.report("peer", "parity", failure, job):
            back_off(failures)
    for memory in memories.values():
        memory.close()


def _next(agent: Agent, job: JobSpec) -> SnapshotId | None:
    with agent.lock:
        while agent.job is job and not agent.successor:
            if snapshot := agent.ledger.next_encoding():
                return snapshot
            agent.changed.wait()
    return None


def _encode_step(
    agent: Agent,
    job: JobSpec,
    snapshot: SnapshotId,
    memories: Mapping[Node, NeighbourTier],
    group: ParityGroup,
    position: int,
    pacer: Pacer,
) -> None:
    # All are asked first, so that no slot is leased while a dead node is tried.
    listed = [memory.holdings(job.claim.run).receipts for memory in memories.values()]
    receipts, holders = {}, {}
    for (node, memory), held in zip(memories.items(), listed, strict=True):
        for rank in node.ranks:
            if not (receipt := next((r for r in held if (r.snapshot, r.rank) == (snapshot, rank)), None)):
                raise Damaged(f"rank {rank} of {snapshot} is not in the memory of node {node.name}")
            receipts[rank], holders[rank] = receipt, memory
    _encode(
        agent,
        (group, position, receipts),
        lambda receipt: holders[receipt.rank].open(receipt),
        partial(replication.slot_of, agent, job, PARITY),
        partial(Guard, nodes=tuple(memories), secret=job.secret),
        pacer,
    )


def _encode(
    agent: Agent,
    what: tuple[ParityGroup, int, dict[int, Receipt]],
    open_piece: Callable[[Receipt], Reader],
    slot_for: Callable[[Receipt], Slot | None],
    guard: Callable[[Parity], Guard],
    pacer: Pacer,
) -> None:
    group, position, receipts = what

    def arrived(nbytes: int) -> None:
        agent.health.advance()
        pacer.take(nbytes)

    with ExitStack() as stack:
        others = [rank for rank in chain(*group.ranks) if rank not in group.ranks[position]]
        readers = {rank: stack.enter_context(closing(open_piece(receipts[rank]))) for rank in others}
        encoding = _Encoding(group, position, receipts, readers)
        receipt = encoding.parity.receipt
        if slot := slot_for(receipt):
            landed, parts = False, list[HeldPart]()
            try:
                parts, fresh = replication.parts_for(agent, receipt, encoding.part_names)
                encoding.fill(OWN, slot.region.view, arrived)
                for part in fresh:
                    encoding.fill(SHARED, part.view, arrived)
                    part.seal()
                landed = True
            finally:
                finish_parity(agent, guard(encoding.parity), encoding.manifest, slot, parts, landed=landed)


def finish_parity(
    agent: Agent, guard: Guard, manifest: bytes, slot: Slot, parts: list[HeldPart], *, landed: bool
) -> None:
    with agent.change() as ledger:
        slot.mark_filling(False)
        if landed and ledger.run == guard.parity.receipt.run:
            piece = ledger.hold_parity(guard, manifest, slot, parts)
            if agent.orphaned and agent.job and agent.job.wrote(piece.snapshot):
                ledger.rescue(everything=True, only=[piece])


def rebuild(agent: Agent, order: Rebuild) -> None:
    """Take a lost node's place in a group. Best effort: the next step's parity protects in any case."""
    ranks, bad = order.group.ranks[order.position], set[Receipt]()
    for _ in range(_ATTEMPTS):
        try:
            with needing_threads():
                return _take_position(agent, order, bad)
        except _BadBytes as error:
            bad.add(error.receipt)
            failure = str(error)
        except (CheckpointError, OSError) as error:
            failure = str(error)
    log.warning("could not rebuild ranks %s of %s: %s", ranks, order.snapshot, failure)


def _take_position(agent: Agent, order: Rebuild, bad: set[Receipt]) -> None:
    """One try, from what the group lists now. It rebuilds the `bad` pieces, though some node has them."""
    group, position, pacer = order.group, order.position, Pacer(order.bytes_per_s)
    tier = agent.system.parity_tier(order.nodes, order.secret, agent.root)
    receipts = tier.receipts(order.run, order.snapshot, group.ranks[position][0])

    def open_piece(receipt: Receipt) -> Reader:
        return (tier if receipt in bad else tier.source_of(receipt)).open(receipt)

    for receipt in (receipts[rank] for rank in group.ranks[position]):
        with closing(open_piece(receipt)) as source:
            try:
                replication.fetch(agent, receipt, source, pacer)
            except Damaged as error:
                raise _BadBytes(receipt, error) from None
    slot_for = partial(replication.slot_for_repair, agent)
    guard = partial(Guard, nodes=order.nodes, secret=order.secret)
    _encode(agent, (group, position, receipts), open_piece, slot_for, guard, pacer)
