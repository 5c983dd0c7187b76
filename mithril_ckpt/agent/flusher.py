"""Writes pieces to the local and remote tiers."""

import shutil
from contextlib import closing, suppress
from functools import partial

from mithril_ckpt.agent.agent import OUT_OF_ROOM, Agent, log
from mithril_ckpt.agent.disk_space import with_room
from mithril_ckpt.agent.rules.ledger import MAX_BACKLOG_STEPS, MIN_BACKLOG_STEPS
from mithril_ckpt.agent.rules.slots import Piece
from mithril_ckpt.agent.worker import Task
from mithril_ckpt.errors import Damaged, Fenced
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.tier import Reader, Tier, Unreadable
from mithril_ckpt.wire.messages import TierName

_BACKLOG_SHARE_OF_FREE_DISK = 0.1
_READ_ATTEMPTS = 8
_READ_ATTEMPTS_IF_TRANSIENT = 100  # About five minutes: the whole disk may be away, and come back.


class Flusher:
    def __init__(self, agent: Agent, tier: TierName) -> None:
        self._agent, self._tier = agent, tier
        self._furthest: tuple[Piece | None, int] = None, 0
        self._unreadable: dict[Piece, int] = {}  # Attempts, for the last piece whose local copy failed.

    def pick(self) -> Task | None:
        agent = self._agent
        piece = agent.ledger.next_write(self._tier, local_failing=agent.is_failing("local"))
        target = agent.local if self._tier == "local" else agent.root
        return (lambda: self._write(piece, target)) if piece and target else None

    def _write(self, piece: Piece, target: DurableTier) -> None:
        agent, lost, full = self._agent, None, None
        try:
            if self._tier == "local":
                if full := with_room(agent, target, partial(self._store, piece, target)):
                    lost = f"the disk of node {agent.node} is full. {full}".removesuffix(".")
                    if piece.own:
                        target.discard(piece.receipt)  # Or it would take the next step's room.
            elif self._may_upload(piece):
                self._store(piece, target)
            else:
                return
        except (Damaged, Fenced) as error:
            log.warning("gave up on the %s tier: %s", self._tier, error)
            lost = str(error)
        limit = self._backlog_limit(piece, target) if self._tier == "local" else None
        with agent.change() as ledger:
            if lost:
                ledger.lose(piece, self._tier, lost)
            else:
                ledger.stored(piece, self._tier)
            if full:
                agent.report("local", OUT_OF_ROOM, full)
            elif self._tier == "local" and ledger.has_stored_own(
                piece.snapshot, "local", len(agent.writers())
            ):
                agent.report(
                    "local", OUT_OF_ROOM, None
                )  # Not sooner: there may be room for only some of the ranks.
            ledger.backlog_limit = limit or ledger.backlog_limit
            agent.advance()

    def _store(self, piece: Piece, target: DurableTier) -> None:
        begun = piece.replayed or piece.rescue
        if not (begun and target.has(piece.receipt)):
            self._copy(piece, target)
        if begun:
            target.finish(piece.receipt)

    def _may_upload(self, piece: Piece) -> bool:
        agent = self._agent
        with agent.changed:
            root, job = agent.root, agent.job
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
        with agent.changed:
            slot = agent.lease(piece)
        if slot is None:
            raise damage
        self._put(piece, slot, f"the memory of node {agent.node}", target)

    def _is_in_the_way(self, piece: Piece, error: Unreadable) -> bool:
        """Uploads go oldest first, so one bad sector must not keep every later step from the root."""
        self._unreadable = {piece: self._unreadable.get(piece, 0) + 1}
        with self._agent.changed:
            ledger = self._agent.ledger
            others = (other for other in ledger.pieces.values() if other.snapshot != piece.snapshot)
            blocks = any(self._tier in ledger.owed(other) for other in others)
        return blocks and self._unreadable[piece] >= (
            _READ_ATTEMPTS_IF_TRANSIENT if error.transient else _READ_ATTEMPTS
        )

    def _put(self, piece: Piece, source: Reader, where: str, target: Tier) -> None:
        def progress(chunks: int) -> None:
            # Getting as far as the last attempt did is not progress, or a wait would never time out.
            if self._furthest[0] is not piece or chunks > self._furthest[1]:
                self._furthest = piece, chunks
                self._agent.advance()

        with closing(source):
            target.put(piece.receipt, source, where, progress)

    def _backlog_limit(self, piece: Piece, target: DurableTier) -> int | None:
        with suppress(OSError):
            step_bytes = piece.receipt.geometry.image_bytes * max(1, len(self._agent.trainers))
            steps = int(shutil.disk_usage(target.where).free * _BACKLOG_SHARE_OF_FREE_DISK / step_bytes)
            return max(MIN_BACKLOG_STEPS, min(MAX_BACKLOG_STEPS, steps))
        return None
