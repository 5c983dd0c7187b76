"""Gives steps their health and their metric, and checks what is kept for those, by rules of its own."""

from itertools import pairwise

from msgspec.structs import replace

from mithril_ckpt.format.metrics import Best
from tests.simulation.clock import Violation

# After these, a step may be gone with its node, or be given up for a successor's sake.
_EXCUSES = ("node_loss", "preemption", "takeover", "lost_rollback", "rollback_command", "fenced")
_EXCUSES += ("group_loss", "encoding_loss", "loss_and_preemption", "loss_before_upload")


class StepMarks:
    def __init__(self, cluster):
        self._cluster, self.best = cluster, Best("loss", count=cluster.rng.choice((1, 2)))
        self._steps = {}  # By run and snapshot: the rank that has NaN or None, and the loss or None.

    def put_on(self, receipt):
        rng, key = self._cluster.rng, (receipt.run, receipt.snapshot)
        if key not in self._steps:
            faulty = rng.randrange(receipt.world) if rng.random() < 0.35 else None
            self._steps[key] = faulty, rng.random() if rng.random() < 0.3 else None
        faulty, loss = self._steps[key]
        receipt = replace(receipt, not_finite="w" * (receipt.rank == faulty))
        if receipt.rank:
            return receipt
        return replace(receipt, metrics=() if loss is None else (("loss", loss),), best=self.best)

    def _is_healthy(self, snapshot):
        return self._steps[self._cluster.launch.job.claim.run, snapshot][0] is None

    def _loss(self, snapshot):
        return self._steps[self._cluster.launch.job.claim.run, snapshot][1]

    def deleting(self, tier, snapshot, descendants, newer):
        """`newer` are the later steps that the tier has ever had, and `descendants` some of those."""
        if descendants == newer and self._is_healthy(snapshot) and not any(map(self._is_healthy, newer)):
            raise Violation(f"{snapshot}, the newest healthy step, is deleted from {tier.where}")

    def check_end(self):
        cluster, referee = self._cluster, self._cluster.referee
        if any(cluster.seen[excuse] for excuse in _EXCUSES):
            return
        agent_died = cluster.seen["agent_crash"] or cluster.seen["agent_sigterm"]
        if agent_died and (cluster.launches > 1 or cluster.seen["growth"]):
            return  # It alone had some pieces.
        line = referee.line()
        for step, following in pairwise(line):
            if self._is_healthy(step) and not self._is_healthy(following) and referee.was_complete(following):
                self._check_stored(step, following)
        if cluster.seen["rollback"]:
            return  # Better steps, which are superseded now, may have displaced the line's.
        if cluster.launches > cluster.settings.keep + 1:
            return  # Retention waits no longer for an unfinished step.
        scored = [step for step in line if self._is_healthy(step) and self._loss(step) is not None]
        for step in sorted(scored, key=self._loss)[: self.best.count]:
            if step in cluster.root.commits:
                cluster.seen["best step kept"] += step != line[-1]
            elif referee.was_split_by_a_regroup(step):  # A real group's saves have no metrics.
                cluster.seen["best step went with a node"] += 1
            else:
                raise Violation(f"{step} is among the best, and is not in the root")

    def _check_stored(self, step, following):
        cluster = self._cluster
        same_job = (step.epoch, step.generation) == (following.epoch, following.generation)
        deleted_in = cluster.referee.first_deleted_in.get(step, following.epoch)
        expired = cluster.seen["rollback"] and deleted_in < following.epoch
        if cluster.referee.was_sent_to_the_root(step):  # Retention may delete it for a later healthy one.
            cluster.seen[f"last healthy step {'stored' if same_job else 'rescued'}"] += 1
        elif step in cluster.referee.left_in_parity or expired:  # Gaps in the fault model.
            cluster.seen["last healthy step was on its way out"] += 1
        elif cluster.referee.lost_a_node(step, following):
            cluster.seen["last healthy step went with a node"] += 1
        else:
            raise Violation(f"{step}, the last healthy step before {following}, never reached the root")
