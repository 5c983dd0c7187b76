"""Sends this node's pieces to its peers, and takes in theirs."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import partial
from typing import cast

from mithril_ckpt.agent import log
from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.rules.placement import partners_of
from mithril_ckpt.agent.rules.slots import COPIES_PER_RANK, CopiesOf, Piece, Slot
from mithril_ckpt.agent.system import back_off, needing_threads
from mithril_ckpt.errors import CheckpointError, Damaged, Fenced, Timeout
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.held_parts import HeldPart
from mithril_ckpt.tiers.landing import PUSH_TIMEOUT_S, Landings
from mithril_ckpt.tiers.peer import PeerTier
from mithril_ckpt.tiers.shared_memory import slot_bytes_for
from mithril_ckpt.tiers.tier import Reader, Unreachable, check_window, checked_crcs
from mithril_ckpt.wire.bulk import Pacer
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Done, JobSpec, Node, Push, Repair, Reserve, SnapshotStatus, Tiers

_OFFER_WAIT_S = 1.0
_IDLE_CHECK_S = 0.2
_ATTEMPTS = 3
_CONNECTIONS = 4  # To each peer, at the least: a single one cannot fill a fast link.


def start_senders(agent: Agent, job: JobSpec) -> None:
    """One for each rank and peer."""
    pacer = Pacer(job.settings.peer_bytes_per_s)
    ranks = next(node.ranks for node in job.nodes if node.name == agent.node)
    for peer in partners_of(job, agent.node):
        for rank in ranks:
            sender = _PeerSender(agent, job, rank, peer, pacer, -(-_CONNECTIONS // len(ranks)))
            agent.system.start_when_possible(f"rank {rank} to {peer.name}", sender.run)


class _PeerSender:
    """Owns the connections for one rank and one peer, and has a thread of its own."""

    def __init__(
        self, agent: Agent, job: JobSpec, rank: int, peer: Node, pacer: Pacer, connections: int = 1
    ) -> None:
        self._agent, self._job, self._rank, self._peer = agent, job, rank, peer
        self._tier = _peer_tier(peer, job.secret, pacer, connections)
        self._rejections: dict[Piece, int] = {}

    def run(self) -> None:
        agent = self._agent
        while piece := self._next():
            failure: CheckpointError | None = None
            try:
                if _copy(agent, piece, self._tier):
                    with agent.change() as ledger:
                        ledger.copied(piece, self._peer.name)
            except Timeout:
                continue  # The peer is well, but has no room yet.
            except Damaged as error:
                self._rejections = {piece: self._rejections.get(piece, 0) + 1}
                if self._rejections[piece] >= _ATTEMPTS:  # Once may be the wire; again and again is the slot.
                    with agent.change() as ledger:
                        ledger.lose(piece, "peer", str(error))
                continue
            except CheckpointError as error:
                self._hang_up()
                failure = error
            activity = f"copy of rank {self._rank} to {self._peer.name}"
            if failures := agent.health.report("peer", activity, failure, self._job):
                back_off(failures)
        self._tier.close()

    def _next(self) -> Piece | None:
        agent = self._agent
        with agent.lock:
            while agent.job is self._job and not agent.successor:
                if self._tier.has_hung_up():
                    self._hang_up()
                if piece := agent.ledger.next_copy(self._rank, self._peer.name):
                    return piece
                agent.changed.wait(_IDLE_CHECK_S)
        return None

    def _hang_up(self) -> None:
        """The peer's agent may have died with our copies, so offer them all again."""
        self._tier.close()
        with self._agent.lock:
            if self._agent.job is self._job:
                self._agent.ledger.doubt_copies(self._rank, self._peer.name)


def _peer_tier(
    node: Node,
    secret: str,
    pacer: Pacer,
    connections: int,
    *,
    repair: bool = False,
    scheduled: Tiers = frozenset(),
) -> PeerTier:
    dial = partial(Channel.dial, node, secret, PUSH_TIMEOUT_S)
    return PeerTier(node.name, dial, pacer, repair=repair, scheduled=scheduled, connections=connections)


def _copy(agent: Agent, piece: Piece, peer: PeerTier) -> bool:
    """False if the piece has left its slot."""
    peer.connect()
    if (slot := agent.lease(piece)) is None:
        return False
    with closing(slot), needing_threads():
        peer.put(piece.receipt, slot, f"the memory of node {agent.node}", lambda _: agent.health.advance())
    return True


def repair(agent: Agent, request: Repair) -> None:
    """Best effort: the next peer-complete step restores redundancy in any case."""
    pacer = Pacer(request.bytes_per_s)
    for receipt, node in request.orders:
        try:
            if piece := agent.ledger.find(receipt):
                scheduled = agent.ledger.scheduled(receipt.snapshot)
                peer = _peer_tier(node, request.secret, pacer, _CONNECTIONS, repair=True, scheduled=scheduled)
                with closing(peer):
                    _copy(agent, piece, peer)
        except CheckpointError as error:
            cause = error.__context__ if isinstance(error, Unreachable) else error
            log.warning("could not copy %s to node %s: %s", receipt, node.name, cause)


def receive(agent: Agent, landings: Landings, channel: Channel, offer: Push) -> None:
    receipt = offer.receipt
    where = f"the copy sent to node {agent.node}"
    crcs = checked_crcs(offer.manifest, receipt, where)
    _take_in(agent, offer, lambda rooms: landings.receive(channel, offer, rooms, crcs, where))
    channel.send(Done())


def fetch(agent: Agent, receipt: Receipt, source: Reader, pacer: Pacer) -> None:
    """A repair that this agent reads for itself."""
    offer, where = Push(receipt, source.manifest(), True, part_names=source.part_names()), "its parity group"
    crcs = checked_crcs(offer.manifest, receipt, where)

    def read(rooms: Sequence[memoryview | None]) -> None:
        for area, room in zip(receipt.areas, rooms, strict=True):
            at = 0
            for window in source.stream(area.start, area.stop) if room else ():
                check_window(window, area.start + at, crcs, receipt, where)
                cast(memoryview, room)[at : at + len(window)] = window
                at += len(window)
                pacer.take(len(window))

    _take_in(agent, offer, read)


def _take_in(agent: Agent, offer: Push, fill: Callable[[Sequence[memoryview | None]], None]) -> None:
    if slot := slot_for(agent, offer):
        landed, parts = False, list[HeldPart]()
        try:
            parts, fresh = parts_for(agent, offer.receipt, offer.part_names)
            fill([slot.region.view, *(part.view if part in fresh else None for part in parts)])
            for part in fresh:
                part.seal()
            landed = True
        finally:
            finish_copy(agent, offer, slot, parts, landed=landed)


def parts_for(agent: Agent, receipt: Receipt, names: Sequence[str]) -> tuple[list[HeldPart], list[HeldPart]]:
    """Memory for each of a piece's shared parts, and those of them to fill and then `seal`."""
    if len(names) != len(receipt.parts):
        raise Damaged(f"{receipt} came without a name for each of its shared parts")
    with agent.lock:
        held = {(p.name, p.nbytes): p for p in agent.ledger.pool.parts() if p.is_apart and not p.spoilt}
    parts, fresh = [], []
    for area, name in zip(receipt.areas[1:], names, strict=True):
        part = held.get((name, area.nbytes))
        if part and not part.passes_next_check():
            log.warning("a shared part in this node's memory is damaged, so it is made again")
            part = None
        if not part:
            fresh.append(part := HeldPart(agent.allocator.part(area.nbytes), 0, area.nbytes, name))
        parts.append(part)
    return parts, fresh


def finish_copy(
    agent: Agent, offer: Push, slot: Slot, parts: Sequence[HeldPart] = (), *, landed: bool
) -> None:
    with agent.change() as ledger:
        slot.mark_filling(False)
        if landed and ledger.run == offer.receipt.run and not ledger.holds(offer.receipt):
            piece = ledger.hold(offer.receipt, offer.manifest, slot, parts, own=False)
            if agent.orphaned and not offer.repair:
                ledger.rescue(everything=True, only=[piece])


def slot_for(agent: Agent, offer: Push) -> Slot | None:
    """None if the copy is not needed. Raises `Timeout` to have the sender offer it again."""
    receipt = offer.receipt
    if offer.repair:
        return slot_for_repair(agent, receipt, offer.scheduled)
    term = receipt.snapshot.epoch, receipt.snapshot.generation
    with agent.lock:
        if not (job := agent.await_job(receipt.run, term)):
            raise Timeout(f"node {agent.node} is not part of this job yet")
        if job.term > term:
            raise Fenced(f"node {agent.node} refused {receipt}: it serves a newer epoch or generation")
    return slot_of(agent, job, CopiesOf(receipt.rank), receipt)


def slot_of(agent: Agent, job: JobSpec, owner: Hashable, receipt: Receipt) -> Slot | None:
    """The next of the slots that `owner` fills in turn."""
    ledger, image_bytes = agent.ledger, receipt.geometry.image_bytes
    nbytes = slot_bytes_for(image_bytes)
    with agent.lock:
        if not ledger.wants_copy(receipt):
            return None
        if receipt.parts and ledger.job is job:
            ledger.pool.drop_larger(owner, nbytes)
        fitting = [slot for slot in ledger.pool.owned(owner) if slot.nbytes >= image_bytes]
    if len(fitting) < COPIES_PER_RANK:
        # An owner of copies goes by the same name in the next job, so it gets slots only during its own.
        agent.allocator.reserve(owner, Reserve(COPIES_PER_RANK, nbytes, grows=True), lambda: agent.job is job)
    with agent.lock:
        slot = agent.changed.wait_for(
            lambda: ledger.job is job and ledger.pool.grant(owner, image_bytes), _OFFER_WAIT_S
        )
    if not slot:
        raise Timeout(f"node {agent.node} has no free slot yet")
    return slot


def slot_for_repair(agent: Agent, receipt: Receipt, scheduled: Tiers = frozenset()) -> Slot | None:
    with agent.change() as ledger:
        if ledger.run != receipt.run and agent.writers():
            raise Fenced(f"node {agent.node} refused {receipt}: it serves another run")
        agent.switch_run(receipt.run)
        ledger.statuses.merge(SnapshotStatus(receipt.snapshot, scheduled=scheduled))  # For a rescue's record.
        if not ledger.wants_copy(receipt):
            return None
        ledger.keep(receipt.snapshot)
    region = agent.system.allocate_region(slot_bytes_for(receipt.geometry.image_bytes))
    with agent.lock:
        (slot := ledger.pool.add(region, None)).mark_filling(True)
    return slot
