"""Writes pieces to the local and remote tiers."""

from contextlib import closing, suppress
from functools import partial

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.health import OUT_OF_ROOM
from mithril_ckpt.agent.retention import with_room
from mithril_ckpt.agent.rules.slots import Guard, Piece
from mithril_ckpt.agent.system import Task
from mithril_ckpt.errors import CheckpointError, Damaged, Fenced
from mithril_ckpt.format.pieces import SnapshotId, whole
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.tier import Reader, Tier, Unreadable, reading
from mithril_ckpt.wire.messages import JobSpec, TierName

_BACKLOG_SHARE_OF_FREE_DISK = 0.1
_FEW_RANKS = 16  # As many as one node may have.
_REBUILD_ATTEMPTS = 3
_READ_ATTEMPTS = 8
_READ_ATTEMPTS_IF_TRANSIENT = 100  # About five minutes: the whole disk may be away, and come back.


class Flusher:
    """The work of a tier's write thread."""

    def __init__(self, agent: Agent, tier: TierName) -> None:
        self._agent, self._tier = agent, tier
        self._furthest: tuple[Piece | None, int] = None, 0
        self._unreadable: dict[Piece, int] = {}  # Attempts, for the last piece whose local copy failed.

    def pick(self) -> Task | None:
        agent = self._agent
        if self._tier == "remote" and (snapshot := agent.ledger.to_fetch) and agent.job:
            return partial(self._look_on_disk, agent.job, agent.local, snapshot)
        piece = agent.ledger.next_write(self._tier, local_failing=agent.health.is_failing("local"))
        target = agent.local if self._tier == "local" else agent.root
        return (lambda: self._write(piece, target)) if piece and target else None

    def _look_on_disk(self, job: JobSpec, local: DurableTier | None, snapshot: SnapshotId) -> None:
        """A disk that fails now must not hold up the uploads of other steps."""
        agent, receipts = self._agent, []
        with suppress(CheckpointError):
            if local and not ((marks := local.marks(snapshot)) and marks.not_finite):
                receipts = local.receipts(job.claim.run, snapshot)
        with agent.change() as ledger:
            world = next((p.receipt.world for p in ledger.pieces.values() if job.wrote(p.snapshot)), 0)
            if world and whole(receipts) and len(receipts) > _FEW_RANKS:  # Its nodes share the folder.
                ranks = next(node.ranks for node in job.nodes if node.name == agent.node)
                receipts = [receipt for receipt in receipts if receipt.rank % world in ranks]
            ledger.found_on_disk(snapshot, receipts)

    def _write(self, piece: Piece, target: DurableTier) -> None:
        agent, tier, lost, full = self._agent, self._tier, None, None
        try:
            if tier == "local":
                if full := with_room(agent, target, partial(self._store, piece, target)):
                    lost = f"the disk of node {agent.node} is full. {full}".removesuffix(".")
                    if piece.own:
                        target.discard(piece.receipt)  # Or it would take the next step's room.
            elif self._may_upload(piece):
                self._store(piece, target)
            else:
                return
        except (Damaged, Fenced) as error:
            if tier not in piece.waived:
                agent.system.log.warning("gave up on the %s tier: %s", tier, error)
            lost = str(error)
        room = self._room_for_backlog(piece, target) if tier == "local" else None
        with agent.change() as ledger:
            if lost:
                ledger.lose(piece, tier, lost)
            else:
                ledger.stored(piece, tier)
            if full:
                agent.health.report("local", OUT_OF_ROOM, full)
            elif tier == "local" and ledger.has_stored_own(piece.snapshot, "local", len(agent.writers())):
                # Not sooner: there may be room for only some of the ranks.
                agent.health.report("local", OUT_OF_ROOM, None)
            if room is not None:
                ledger.limit_backlog(room)
            agent.health.advance()

    def _store(self, piece: Piece, target: DurableTier) -> None:
        begun = piece.replayed or piece.rescue
        if not (begun and target.has(piece.receipt)):
            self._copy(piece, target)
        if begun:
            target.finish(piece.receipt)

    def _may_upload(self, piece: Piece) -> bool:
        agent = self._agent
        job, root = agent.job_and_root()
        assert root and job
        if piece.rescue or not job.wrote(piece.snapshot):
            root.check_run(piece.receipt.run, piece.snapshot.epoch)
        elif successor := root.successor(job.claim):
            with agent.change() as ledger:
                if agent.job is job:
                    agent.displace(successor)
                    ledger.rescue(everything=False, only=[piece])
            return False
        return True

    def _copy(self, piece: Piece, target: Tier) -> None:
        agent, receipt = self._agent, piece.receipt
        damage: Exception = Damaged(f"{receipt} is no longer on node {agent.node}")
        # What an earlier agent took out of its slot, it had put on the disk.
        if "local" in piece.done or (piece.replayed and not piece.slot):
            try:
                return self._put(piece, agent.open_local(receipt), f"the local tier of {agent.node}", target)
            except Damaged as error:
                damage = error
            except Unreadable as error:
                damage = Damaged(str(error)) if self._is_in_the_way(piece, error) else error
        if slot := agent.lease(piece):
            return self._put(piece, slot, f"the memory of node {agent.node}", target)
        if not piece.ward_of:
            raise damage
        self._rebuild(piece, piece.ward_of, target)

    def _rebuild(self, piece: Piece, guard: Guard, target: Tier) -> None:
        """From its own node, or else from parity. Each try lists afresh, since a piece may have moved.

        It waits for no node: those of a job that has crashed may never answer again.
        """
        agent, receipt, faults = self._agent, piece.receipt, dict[str, Exception]()
        root = agent.root if self._tier == "remote" else None  # Its outage must not hold up the disk.
        for _ in range(_REBUILD_ATTEMPTS):
            group = agent.system.parity_tier(guard.nodes, guard.secret, root)
            source = group if faults else group.source_of(receipt)
            try:
                with reading():
                    reader = source.open(receipt)
                return self._put(piece, reader, source.where, target)
            except (Damaged, Unreadable) as error:
                faults[source.where] = error
        told = "; ".join(f"from {where}, {error}" for where, error in faults.items())
        raise Damaged(f"{receipt} cannot be read or rebuilt: {told}")

    def _is_in_the_way(self, piece: Piece, error: Unreadable) -> bool:
        """Uploads go oldest first, so one bad sector must not keep every later step from the root."""
        self._unreadable = {piece: self._unreadable.get(piece, 0) + 1}
        attempts = _READ_ATTEMPTS_IF_TRANSIENT if error.transient else _READ_ATTEMPTS
        given_up = self._unreadable[piece] >= attempts
        return given_up and self._agent.ledger.holds_up_others(piece.snapshot, self._tier)

    def _put(self, piece: Piece, source: Reader, where: str, target: Tier) -> None:
        def progress(chunks: int) -> None:
            # Getting as far as the last attempt did is not progress, or a wait would never time out.
            if self._furthest[0] is not piece or chunks > self._furthest[1]:
                self._furthest = piece, chunks
                self._agent.health.advance()

        with closing(source):
            target.put(piece.receipt, source, where, progress)

    def _room_for_backlog(self, piece: Piece, target: DurableTier) -> int | None:
        """In steps."""
        with suppress(OSError):
            free_bytes = self._agent.system.disk_usage(target.where).free
            step_bytes = piece.receipt.geometry.image_bytes * max(1, len(self._agent.trainers))
            return int(free_bytes * _BACKLOG_SHARE_OF_FREE_DISK / step_bytes)
        return None
