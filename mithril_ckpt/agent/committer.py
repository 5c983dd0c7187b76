"""Writes commit records, and acknowledges them while the job still owns the run."""

from functools import partial

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.retention import with_room
from mithril_ckpt.agent.rules.coordinator import Coordinator
from mithril_ckpt.agent.rules.slots import Piece
from mithril_ckpt.agent.successor_check import SuccessorCheck
from mithril_ckpt.agent.system import Task
from mithril_ckpt.errors import StorageError, name_ranks
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.rescue import is_to_commit
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import JobSpec, TierName


class Committer:
    """The work of a tier's commit thread."""

    def __init__(self, agent: Agent, tier: TierName, successor_check: SuccessorCheck) -> None:
        self._agent, self._tier, self._successor_check = agent, tier, successor_check
        self.commits = 0  # Acknowledged and rescued ones; retention runs after each.
        self._shared: JobSpec | None = None  # Its nodes were seen to write to the same root.

    def pick(self) -> Task | None:
        agent, tier = self._agent, self._tier
        ledger, coordinator = agent.ledger, agent.coordinator
        target = agent.local if tier == "local" else agent.root
        if tier == "local" and (pieces := ledger.next_seal()):
            return partial(self._seal, target, pieces)
        ready = [snapshot for snapshot, at in coordinator.ready if at == tier] if coordinator else []
        if ready and coordinator and agent.root and not agent.successor:
            if tier == "local":
                return partial(self._acknowledge_local, coordinator, sorted(ready))
            return partial(self._commit_remote, coordinator, agent.root, coordinator.ready[min(ready), tier])
        if snapshot := ledger.next_rescue_commit(tier):
            return partial(self._commit_rescued, target, snapshot)
        return None

    def _acknowledge_local(self, coordinator: Coordinator, snapshots: list[SnapshotId]) -> None:
        """One check serves them all: steps may come faster than the root answers."""
        self._successor_check.check_now()
        with self._agent.change():
            if not self._agent.successor and self._agent.coordinator is coordinator:
                for snapshot in snapshots:
                    coordinator.acknowledge(snapshot, "local")

    def _seal(self, local: DurableTier | None, pieces: list[Piece]) -> None:
        if local:  # With no room even for the record, the receipts beside the images vouch for the step.
            ledger, snapshot = self._agent.ledger, pieces[0].snapshot
            extra, not_finite = ledger.is_extra(snapshot, "local"), ledger.not_finite(snapshot)
            claim = job.claim if (job := self._agent.job) and job.claim.epoch == snapshot.epoch else None
            receipts = [piece.receipt for piece in pieces]
            commit = partial(local.commit, receipts, extra=extra, not_finite=not_finite, claim=claim)
            with_room(self._agent, local, commit)
        with self._agent.change() as ledger:
            ledger.sealed(pieces)
            self.commits += 1

    def _commit_remote(self, coordinator: Coordinator, root: Root, receipts: list[Receipt]) -> None:
        claim = coordinator.job.claim
        successor = root.successor(claim)
        if not successor:
            self._check_shared(coordinator.job, root, receipts)
            root.commit(receipts, extra=self._agent.ledger.is_extra(receipts[0].snapshot, "remote"))
            successor = root.successor(claim)
        with self._agent.change():
            if not successor:
                coordinator.acknowledge(receipts[0].snapshot, "remote")
                self.commits += 1
            elif self._agent.coordinator is coordinator:
                self._agent.displace(successor)

    def _check_shared(self, job: JobSpec, root: Root, receipts: list[Receipt]) -> None:
        """Once in each job. Transient, since a network file system may show a new folder late."""
        if len(job.nodes) == 1 or self._shared is job:
            return
        snapshot = receipts[0].snapshot
        if not (unseen := root.lacks(snapshot, len(receipts))):
            self._shared = job
        elif all(other < snapshot for other in root.committed()):  # Or a later generation has pruned it.
            raise StorageError(
                f"node {self._agent.node} does not see what {name_ranks(unseen)} stored in {root.where}. "
                "The root must be one place that all nodes share; a node's own disk is for local_dir.",
                transient=True,
            )

    def _commit_rescued(self, target: DurableTier | None, snapshot: SnapshotId) -> None:
        """Nobody is told: the record only helps the next restore, which can also do without it."""
        ledger, tier = self._agent.ledger, self._tier
        if not (receipt := ledger.take_uncommitted(snapshot, tier)) or not target:
            return

        def commit() -> None:
            # Retention follows, or a job that crashes again and again would pile its steps up.
            self.commits += target.commit_if_whole(
                receipt.run, snapshot, receipt.world, extra=ledger.is_extra(snapshot, tier)
            )

        try:
            if isinstance(target, Root):
                target.check_run(receipt.run, snapshot.epoch)
                if is_to_commit(target, receipt, self._agent.node, extra=ledger.is_extra(snapshot, tier)):
                    commit()
            else:
                with_room(self._agent, target, commit)
        except BaseException:
            ledger.commit_failed(receipt, tier)
            raise
