"""Holds the cluster to the guarantees. It is told of every write, overwrite, delete and acknowledgement,
keeps its own account of them, and uses none of the engine's rules."""

import gc
from collections import defaultdict

from tests.simulation.clock import Violation
from tests.simulation.doubles import BACKLOG_STEPS


class _Story:
    """What has happened to one snapshot."""

    def __init__(self, job, world, losses):
        self.job, self.world = job, world
        self.losses_before = losses
        self.reached = defaultdict(lambda: defaultdict(set))  # Tier, rank: the machines or tiers.
        self.removed = set()  # Tiers from which the engine took a piece.
        self.complete = set()
        self.outlasted_its_job = False  # It was complete only once the next job had begun.
        self.late = set()  # Tiers that it reached only after a successor's claim.
        self.saved_on = defaultdict(set)  # By machine, the ranks.
        self.parity = {}  # By the rank in its receipt: the ranks that it stands beside, and those in it.
        self.encoders = {}  # By machine, the first of those that it made.


class Referee:
    def __init__(self, cluster, gone_runs=()):
        self._cluster, self.gone_runs = cluster, gone_runs
        self.dropped = set()  # On purpose.
        self.pinned = set()
        self.left_in_parity = set()  # A restore found some piece of these nowhere else.
        self.first_deleted_in = {}  # From a disk: the epoch in which that was decided.
        self._listed_in = {}  # By an agent's thread: the epoch in which it last listed a tier.
        self.looked_in_vain = False
        self.newest = {}  # The newest complete snapshot of each tier.
        self.promised = {}  # The same, as far as a restore owes it.
        self._stories = {}
        self._losses = []  # Machine, and whether its disk went too.
        self._ever_committed = defaultdict(set)
        self._versions = {}
        self.meant_as_rollback = set()  # Claims, made or not.
        self.rollbacks = []  # Those that were made.
        self._counted = defaultdict(set)  # By tier: what was committed there as a scheduled step.
        self._finals = set()
        self._restored_with = {}  # By claim: the losses until then, and whether peers had to have its step.

    # Events.

    def saved(self, machine, receipt, job):
        if not (story := self._stories.get(receipt.snapshot)):
            story = self._stories[receipt.snapshot] = _Story(job, receipt.world, len(self._losses))
            if job.claim.epoch + 1 in self._cluster.root.claims:
                story.late.add("local")
        story.reached["memory"][receipt.rank].add(machine)
        story.saved_on[machine].add(receipt.rank)

    def encoded(self, machine, parity, sources):
        story = self._stories[parity.receipt.snapshot]
        if any(receipt.snapshot != parity.receipt.snapshot for receipt in sources):
            raise Violation(f"the parity of {parity.receipt.snapshot} is made from {sources}")
        made = set(parity.group.ranks[parity.position]), {receipt.rank for receipt in sources}
        if story.parity.setdefault(parity.receipt.rank, made) != made:
            raise Violation(f"the parity of {parity.receipt.snapshot} is made again from other pieces")
        story.encoders.setdefault(machine, made)
        self._cluster.log(machine.name, "has parity of", parity.receipt.snapshot, "for ranks", made[0])

    def rebuilt(self, snapshot, job):
        """All rebuilds after a restore have ended. Unless more has happened, the step is as safe as ever."""
        cluster, story = self._cluster, self._stories[snapshot]
        losses, owed = self._restored_with.get(job.claim, (None, False))
        calm = losses == len(self._losses) and cluster.launch.job is job and cluster.claim == job.claim
        if not (calm and owed and len(story.saved_on) <= len(job.nodes)) or self._is_overtaken(
            snapshot, "peer"
        ):
            return
        if max(job.inherited, default=snapshot) > snapshot:  # A rollback: agents may have let it go for good.
            return
        # With no copy of some piece, it came from storage, and there is nothing to rebuild from.
        if 0 < min(self._copies_in_ram().get(snapshot, [0])) <= story.job.peers:
            raise Violation(f"{snapshot} is not protected again after its rebuild")
        cluster.seen["protected again"] += len(self._losses) > story.losses_before

    def line(self):
        """The steps of this run that were complete, and that the newest descends from. Oldest first."""
        complete = sorted(
            s for s, story in self._stories.items() if story.complete or self.was_in_the_root(s)
        )
        line = complete[-1:]
        for snapshot in reversed(complete[:-1]):
            line += [snapshot] * self._leads_to(snapshot, line[-1])
        return line[::-1]

    def was_complete(self, snapshot):
        return bool(self._stories[snapshot].complete)

    def lost_a_node(self, snapshot, following):
        """A node that saved it had left the group before it could hear that `following` was complete."""
        secret, nodes = self._stories[following].job.secret, self._stories[snapshot].saved_on.keys()
        launches = filter(None, map(self._cluster.machines_of.get, (secret, str(int(secret) + 1))))
        return any(not nodes <= set(machines.values()) for machines in launches)

    def was_split_by_a_regroup(self, snapshot):
        """A node left the group before the others had heard all about it."""
        return self._stories[snapshot].outlasted_its_job and self.lost_a_node(snapshot, snapshot)

    def was_in_the_root(self, snapshot):
        return snapshot in self._ever_committed[self._cluster.root]

    def was_sent_to_the_root(self, snapshot):
        story = self._stories[snapshot]
        return all(story.reached["remote"][rank] for rank in range(story.world))

    def count_losses(self):
        return len(self._losses)

    def chose(self, snapshot, claim, losses):
        """`losses` are those before its survey, which may not have seen a later one."""
        self._restored_with[claim] = losses, self.owed_to_restore().get("peer") == snapshot

    def allocated(self, process):
        """For a trainer. One that has been replaced, or restarts at another size, may leave a slot behind."""
        cluster, slots = self._cluster, process.agent.ledger.pool.slots.values()
        if cluster.slots == 1 and not (cluster.seen["growth"] or cluster.seen["takeover"]):
            left = [slot for slot in slots if slot.owner is None and slot.piece and slot.piece.own]
            own = left + [slot for slot in slots if slot.owner in process.agent.writers()]
            if any(getattr(slot.owner, "fenced", "") for slot in slots):
                return  # It may still be writing to the slot that it was granted.
            if len(own if cluster.settings.peers else slots) <= cluster.ranks_per_node:
                return
            dead = [one for one in process.agent.trainers if not one.job and one.has_hung_up()]
            if not any(slot.owner in dead for slot in slots):
                raise Violation(f"{process.machine.name} has a second slot for a rank")
            cluster.seen["slot prepared for a dead trainer"] += 1  # The agent has yet to hear of the death.

    def check_parts(self, process):
        """When all is quiet: no shared part is in an agent's memory, but for a piece in a slot."""
        pieces = [slot.piece for slot in process.agent.ledger.pool.slots.values() if slot.piece]
        needed = {part for piece in pieces for part in piece.parts}
        if not process.parts <= needed:
            gc.collect()
            if not process.parts <= needed:
                raise Violation(f"{process.machine.name} never frees a shared part")

    def copied(self, machine, receipt):
        self._stories[receipt.snapshot].reached["memory"][receipt.rank].add(machine)

    def stored(self, tier, receipt):
        story = self._stories[receipt.snapshot]
        story.reached[tier.name][receipt.rank].add(tier)
        machine = getattr(self._running(), "machine", None)
        if story.parity and machine and machine not in story.reached["memory"][receipt.rank]:
            self._cluster.seen["rescued from parity"] += hasattr(self._running(), "agent")

    def committed(self, tier, receipts):
        if receipts[0].run in self.gone_runs and tier is not self._cluster.root:  # In the one that is gone.
            return
        snapshot = receipts[0].snapshot
        story = self._stories[snapshot]
        if any(tier not in story.reached[tier.name][receipt.rank] for receipt in receipts):
            raise Violation(f"the commit record of {snapshot} in {tier.where} came before a piece")
        if tier.name == "remote":
            if len(receipts) != story.world:
                raise Violation(f"the commit record of {snapshot} lacks ranks")
            if snapshot not in self._ever_committed[tier] and snapshot.epoch + 1 in tier.claims:
                story.late.add("remote")
        self._ever_committed[tier].add(snapshot)
        every, by_agent = self._cluster.every.get(tier.name), hasattr(self._running(), "agent")
        if snapshot not in tier.extras:
            self._counted[tier].add(snapshot)
            if every and snapshot.step % every:
                raise Violation(f"{snapshot} counts as scheduled in {tier.where}")
        elif every and not snapshot.step % every and by_agent and not self._losses[story.losses_before :]:
            # A new agent, or one that is leaving, may have a copy and never hear the step's schedule.
            if not self._running().agent.leaving:
                raise Violation(f"the scheduled {snapshot} is taken for an extra one in {tier.where}")
            self._cluster.seen["stored with no schedule"] += 1

    def claimed(self, claim):
        if claim in self.rollbacks or not (claim.by_command or claim in self.meant_as_rollback):
            return
        self.rollbacks.append(claim)
        self.promised = {tier: s for tier, s in self.promised.items() if not self._is_abandoned(s, [claim])}
        if claim.by_command:
            root, target = self._cluster.root, claim.resumed_from
            if len(root.pieces.get(target, ())) != self._stories[target].world:
                raise Violation(f"the rollback's {target} is not in the root")
            self.promised = {"remote": target}
            self.newest.clear()

    def closed_at(self, snapshot, was_stopped):
        if not was_stopped:
            self._finals.add(snapshot)

    def lost_memory(self, machine, *, and_disk=False):
        self._losses.append((machine, and_disk))

    def observe(self, process):
        """After an event in an agent: judge whatever it newly holds to be complete, and its size."""
        ledger = process.agent.ledger
        table = ledger.statuses
        if ledger.run in self.gone_runs:
            return
        if process.alive and (version := self._versions.get(table, 0)) != table.version:
            self._versions[table] = table.version
            for status in sorted(table.since(version), key=lambda status: status.snapshot, reverse=True):
                if status.complete and not status.complete <= self._stories[status.snapshot].complete:
                    self._completed(status)
            self._check_size(process)

    def heard(self, trainer, statuses):
        for status in statuses:
            if status.complete and not status.complete <= self._stories[status.snapshot].complete:
                self._completed(status)
            if status.failed:
                self._check_failure(status)
            # An agent that hears of a step that it has no part in passes the news on as it is.
            if "local" in status.complete and status.snapshot in trainer.session.steps:
                steps = trainer.session.steps
                if steps[status.snapshot].held and not steps[status.snapshot].abandoned:
                    self._check_sealed(trainer, status.snapshot)

    def overwriting(self, machine, region):
        if (receipt := region.content) and machine.process:
            piece = machine.process.agent.ledger.pieces.get((receipt.snapshot, receipt.rank))
            if piece and piece.slot and piece.slot.id == region.id:
                raise Violation(f"{receipt} is overwritten while its agent still offers it")

    def evicted(self, machine, receipt):
        if receipt.run in self.gone_runs:
            return
        snapshot = receipt.snapshot
        story = self._stories[snapshot]
        self.observe(machine.process)
        story.removed |= {"memory", "peer"}
        self._cluster.log(machine.name, "lets go of", receipt, snapshot.generation)
        if machine not in self._cluster.machines.values():
            return
        if self._cluster.slots == 1 and receipt.rank in story.saved_on.get(machine, ()):
            return self._check_durable(machine, receipt)
        if "peer" in machine.process.agent.ledger.statuses[snapshot].failed:
            return  # With two slots, one of the two has to go, and the step that the peers have is the safer.
        for tier, needed in (
            ("memory", 1),
            ("peer", min(story.job.peers, self._cluster.launch.job.peers) + 1),
        ):
            if tier == "peer" and self._was_short_of_copies(snapshot):
                continue
            if tier == "memory" and self._gave_way_before_a_loss(snapshot):
                continue
            if self._cluster.slots == 1 and (tier == "memory" or not self._rests_on_disks(snapshot)):
                continue
            # During a takeover, `newest` stands still and some of its machines are out of sight.
            if self._is_overtaken(snapshot, tier) and self._cluster.claim is None:
                continue
            if self.newest.get(tier) == snapshot and not self._is_superseded(snapshot):
                kept = any(s >= snapshot and min(n) >= needed for s, n in self._copies_in_ram().items())
                if not kept and min(self._copies_in_ram([(machine, receipt)])[snapshot]) >= needed:
                    raise Violation(f"{machine.name} let go of {receipt}, the newest complete in {tier}")

    def listing(self):
        if (agent := getattr(self._running(), "agent", None)) and agent.job:
            self._listed_in[self._cluster.clock.running] = agent.job.claim.epoch

    def deleting(self, tier, snapshot):
        cluster, story = self._cluster, self._stories[snapshot]
        was_taken_for_lost = tier.name == "local" and self._was_taken_for_lost(snapshot, tier)
        story.removed.add(tier.name)
        cluster.seen[f"{tier.name} delete"] += 1
        cluster.log("deleting", snapshot, "from", tier.where)
        own_claim = self._running().agent.job.claim
        settings, epoch = cluster.settings, own_claim.epoch
        if snapshot.epoch > epoch:
            raise Violation(f"epoch {epoch} deletes {snapshot} from {tier.where}")
        if tier.name == "local":
            self.first_deleted_in.setdefault(snapshot, self._listed_in.get(cluster.clock.running, epoch))
        if tier.name == "remote" and snapshot in self.pinned:
            raise Violation(f"the pinned {snapshot} is deleted")
        if tier.name == "remote" and not tier.notices_of(snapshot):
            raise Violation(f"{snapshot} is deleted with no notice standing, so a pin would not wait")
        if tier.name == "local" and cluster.slots == 1 and self._rests_on_disks(snapshot):
            raise Violation(f"{snapshot} is deleted from {tier.where}, which its peers cannot do without")
        if was_taken_for_lost:
            cluster.seen["deleted step taken for lost"] += 1
            return
        newer = [s for s in self._ever_committed[tier] if s > snapshot]
        # A job that takes over from a rollback before that has saved goes back too, with nobody asking.
        repeated = [own_claim] * (own_claim.rollback and tier.was_full)
        is_abandoned = self._is_abandoned(snapshot, self.rollbacks + repeated)
        if cluster.marks and tier.name in story.complete and not is_abandoned:
            cluster.marks.deleting(tier, snapshot, [s for s in newer if self._leads_to(snapshot, s)], newer)
        for claim in self.rollbacks[-1:] if tier.name == "remote" else ():
            if (
                claim.by_command
                and snapshot == claim.resumed_from
                and all(s.epoch < claim.epoch for s in newer)
            ):
                raise Violation(f"{snapshot} is deleted, though a rollback rests on it")
        if tier.name not in story.complete or (tier.was_full and is_abandoned):
            return
        # Only scheduled steps, and a run's last, push out a scheduled one. Any step replaces an extra one.
        scheduled = snapshot in self._counted[tier] and not tier.was_full
        any_counts = not scheduled or not all(self._leads_to(snapshot, tip) for tip in newer)  # Superseded.
        rivals = [s for s in newer if any_counts or s in self._counted[tier] or s in self._finals]
        # A disk knows only its own job's claim, so there the older epochs count whatever their line.
        lines = ({s.step for s in rivals if tier.name == "local" or self._leads_to(s, tip)} for tip in newer)
        if max(map(len, lines), default=0) < (settings.keep if scheduled else 1):
            raise Violation(f"{snapshot} is deleted from {tier.where}, with only {sorted(newer)} after it")
        if tier.name == "remote" and settings.keep_every and snapshot.step % settings.keep_every == 0:
            again = any(s.step == snapshot.step for s in newer)
            if not again and all(self._leads_to(snapshot, tip) for tip in newer):
                raise Violation(f"{snapshot} is deleted in spite of keep_every")

    def owed_to_restore(self):
        """The snapshots that the faults so far cannot have destroyed, by tier."""
        owed = {}
        for tier, snapshot in self.promised.items():
            story = self._stories[snapshot]
            losses = self._losses[story.losses_before :]
            survives = {
                "memory": not losses,
                "peer": len({machine for machine, _ in losses}) <= story.job.peers,
                "local": not any(and_disk for _, and_disk in losses),
                "remote": True,
            }
            if survives[tier]:
                owed[tier] = snapshot
        return owed

    def rests_on_parity(self, snapshot):
        """A restore owes it, though a node with a piece has been lost."""
        story = self._stories.get(snapshot)
        lost = story and story.parity and self._losses[story.losses_before :]
        return bool(lost) and self.owed_to_restore().get("peer") == snapshot and not self.rollbacks

    def restored(self, snapshot, owed, rollbacks):
        """`rollbacks` are those that were made before the restore began. It may have seen a later one."""
        seen = self.rollbacks[len(rollbacks) - 1 :] if rollbacks else []
        if snapshot and seen and all(self._is_abandoned(snapshot, [claim]) for claim in seen):
            raise Violation(f"restore gave {snapshot}, which a rollback had abandoned")
        for tier, promised in owed.items():
            removed = self._stories[promised].removed
            expired = self.rollbacks and tier in removed  # For steps abandoned since.
            # No rescue stores a step again: a gap in the fault model.
            expired = expired or ("remote" in removed and any(c.resumed_from == promised for c in rollbacks))
            if expired or self._is_abandoned(promised, self.rollbacks):
                continue
            if snapshot is None or snapshot < promised:
                raise Violation(f"restore gave {snapshot}, but {promised} was complete in the {tier} tier")
        self.promised = {tier: s for tier, s in self.promised.items() if snapshot and s <= snapshot}

    def restored_beside_a_writer(self):
        """That job goes on replacing steps until the new one claims, and what it adds is superseded."""
        self.promised = {tier: s for tier, s in self.promised.items() if tier == "remote"}
        self.newest.clear()

    def check_pin(self, snapshot):
        root = self._cluster.root
        if len(root.pieces.get(snapshot, ())) != self._stories[snapshot].world:
            raise Violation(f"the pinned {snapshot} is not in the root")
        self.pinned.add(snapshot)

    # Rules.

    def _completed(self, status):
        snapshot, cluster = status.snapshot, self._cluster
        story = self._stories[snapshot]
        story.outlasted_its_job |= not story.complete and story.job.term < cluster.launch.job.term
        for tier in sorted(status.complete - story.complete):
            story.complete.add(tier)
            cluster.seen[f"complete in {tier}"] += 1
            cluster.log(snapshot, snapshot.generation, "is complete in", tier)
            if tier in story.late and not (tier == "local" and self.looked_in_vain):
                raise Violation(f"{snapshot} is acknowledged in the {tier} tier after a successor's claim")
            # What a job completes behind its successor's back is superseded from the start.
            current = story.job.claim == cluster.claim
            replaced = snapshot < self.newest.get(tier, snapshot)
            if tier == "peer" and story.job.settings.parity_group:
                self._check_parity(snapshot)
            elif tier != "peer" or not replaced:
                reached = story.reached["memory" if tier == "peer" else tier]
                needed = story.job.peers + 1 if tier == "peer" else 1
                if any(len(reached[rank]) < needed for rank in range(story.world)):
                    raise Violation(
                        f"{snapshot} is acknowledged in the {tier} tier, but a piece never got there"
                    )
            if tier == "remote" and snapshot not in self._ever_committed[cluster.root]:
                raise Violation(f"{snapshot} is acknowledged in the root without a commit record")
            if current and not replaced:
                if tier in story.removed and story.job.term < cluster.launch.job.term:
                    continue  # By a node that the next generation has left behind, and that nobody hears.
                if tier in story.removed and self._losses[story.losses_before :] and cluster.seen["growth"]:
                    continue  # Lost with its agent after the receipt was sent: a gap in the fault model.
                if tier == "remote" and tier in story.removed and max(cluster.root.committed()) > snapshot:
                    continue  # A rescue has committed a later step, and retention has let this one go for it.
                if tier in story.removed:
                    raise Violation(
                        f"{snapshot} is acknowledged in the {tier} tier after a piece was removed"
                    )
                self.newest[tier] = self.promised[tier] = snapshot

    def _check_parity(self, snapshot):
        """Every node has summed all other nodes of its group, on which they agree."""
        story = self._stories[snapshot]
        settings, groups = story.job.settings, defaultdict(list)
        for machine, ranks in story.saved_on.items():
            beside, summed = story.encoders.get(machine, (None, None))
            if beside != ranks:
                raise Violation(
                    f"{snapshot} is acknowledged in the peer tier without {machine.name}'s parity"
                )
            groups[frozenset(ranks | summed)].append(ranks)
        for group, members in groups.items():
            if group != set().union(*members) or len(members) < min(
                settings.parity_group, len(story.saved_on)
            ):
                raise Violation(f"the parity of {snapshot} is made from the wrong pieces: {dict(groups)}")
        self._cluster.seen["uneven groups"] += len(story.saved_on) % settings.parity_group > 0

    def _check_durable(self, machine, receipt):
        """The only slot is about to be written again. A lost node's piece may need this one, too."""
        cluster, story = self._cluster, self._stories[receipt.snapshot]
        if self.rests_on_parity(receipt.snapshot):
            cluster.clock.start("trial restore", cluster, cluster.try_restore(receipt.snapshot))
        if story.reached["local"][receipt.rank] or story.reached["remote"][receipt.rank]:
            cluster.seen["only slot reused"] += 1
        elif "memory" in story.complete or not machine.process.agent.ledger.statuses[receipt.snapshot].failed:
            resumed = cluster.root.claims.get(receipt.snapshot.epoch + 1)
            if not resumed or (resumed.resumed_from and receipt.snapshot <= resumed.resumed_from):
                raise Violation(f"{machine.name} let go of {receipt}, which is in no durable tier")

    def _check_failure(self, status):
        excused = {"peer"} if self.newest.get("peer", status.snapshot) > status.snapshot else set()
        if "local" not in self._cluster.every:
            excused.add("local")  # A timed schedule may give its turn to a newer step.
        if self._cluster.seen["write to a full disk"]:
            excused.add("local")
        story = self._stories.get(status.snapshot)
        if story and self._losses[story.losses_before :]:
            if story.job.term < self._cluster.launch.job.term:
                return  # Nobody waits for the steps of an earlier generation.
            if self._cluster.seen["growth"]:
                return  # Once a state has outgrown its slots, only the agent holds them.
            # A new agent cannot tell a piece that was lost from one that retention has deleted since.
            excused |= story.removed & story.complete
        if status.snapshot in self.dropped or story.job.claim != self._cluster.claim:
            return
        if status.failed - status.complete - excused:
            raise Violation(
                f"{status.snapshot} failed in {sorted(status.failed)} for no cause: {status.reason}"
            )

    def _check_sealed(self, trainer, snapshot):
        if snapshot not in self._ever_committed[trainer.machine.disk]:
            raise Violation(
                f"rank {trainer.rank} hears that {snapshot} is on a disk that has no record of it"
            )

    def _check_size(self, process):
        cluster, ledger = self._cluster, process.agent.ledger
        ranks = cluster.ranks_per_node * (cluster.slots + 2 * cluster.settings.peers)
        # Each launch may leave a set of slots behind until the next one has a complete step.
        if len(ledger.pool.slots) > (2 * cluster.launches + 1) * ranks:
            raise Violation(f"{process.machine.name} has {len(ledger.pool.slots)} slots")
        on_disk = [p for p in ledger.pieces.values() if not (p.slot or p.rescue or p.replayed)]
        waiting = {piece.snapshot for piece in on_disk if ledger.owed(piece)}
        if cluster.marks:  # A last healthy step is on the disk already when it is bound for the root.
            waiting = {snapshot for snapshot in waiting if "remote" in ledger.statuses[snapshot].scheduled}
        if len(waiting) > BACKLOG_STEPS + cluster.slots * (1 + len(self._losses)):
            raise Violation(f"the disk of {process.machine.name} has a backlog of {len(waiting)} steps")

    def _was_taken_for_lost(self, snapshot, disk):
        """By a new agent. Retention has taken it from a disk, or the root has it and this disk no record."""
        story, status = self._stories[snapshot], self._running().agent.ledger.statuses[snapshot]
        if "local" not in status.failed or not self._losses[story.losses_before :]:
            return False
        is_unrecorded = snapshot not in self._ever_committed[disk]
        return "local" in story.removed or (is_unrecorded and self.was_in_the_root(snapshot))

    def _was_short_of_copies(self, snapshot):
        """After a loss, copies that are sent again may land too late for the next job's survey to count."""
        lost = self._losses[self._stories[snapshot].losses_before :]
        return bool(lost) and snapshot.epoch < self._cluster.launch.job.claim.epoch

    def _gave_way_before_a_loss(self, snapshot):
        """To a later step that a restore found whole. The memory tier does not promise to survive a loss."""
        job = self._cluster.launch.job
        lost = self._losses[self._restored_with.get(job.claim, (len(self._losses),))[0] :]
        return bool(lost) and any(other > snapshot for other in job.inherited)

    def _rests_on_disks(self, snapshot):
        """It is the last protected step, and nothing has been lost or has made it needless."""
        story = self._stories[snapshot]
        later = (s for other, s in self._stories.items() if other >= snapshot)
        in_root = any(all(s.reached["remote"][rank] for rank in range(s.world)) for s in later)
        needless = in_root or self._is_overtaken(snapshot, "peer") or self._is_superseded(snapshot)
        # A job that has shrunk to one node has no safer step to offer than one on its disk.
        needless |= not self._cluster.launch.job.peers and self._is_overtaken(snapshot, "local")
        return self.promised.get("peer") == snapshot and not (needless or self._losses[story.losses_before :])

    def _is_overtaken(self, snapshot, tier):
        return any(other > snapshot and tier in story.complete for other, story in self._stories.items())

    def _is_superseded(self, snapshot):
        """By a later epoch's step that is complete somewhere, or that a job has found whole."""
        resumed = (claim.resumed_from for claim in self._cluster.root.claims.values())
        complete = (other for other, story in self._stories.items() if story.complete)
        inherited = self._cluster.launch.job.inherited
        later = any(other and other.epoch > snapshot.epoch for other in (*resumed, *complete, *inherited))
        return later or self._is_abandoned(snapshot, self.rollbacks)

    def _is_abandoned(self, snapshot, rollbacks):
        return any(
            snapshot.epoch < c.epoch and not self._leads_to(snapshot, c.resumed_from) for c in rollbacks
        )

    def _running(self):
        return self._cluster.clock.running.process

    def _copies_in_ram(self, also=()):
        """By snapshot and rank, how many machines have to be lost for the piece to be."""
        held = defaultdict(lambda: defaultdict(set))
        for machine, receipt in (*self._in_ram(), *also):
            held[receipt.snapshot][receipt.rank].add(machine)
        return {snapshot: self._copies(self._stories[snapshot], held[snapshot]) for snapshot in held}

    def _in_ram(self):
        for machine in self._cluster.machines.values():
            for piece in machine.process.agent.ledger.pieces.values() if machine.process else ():
                if piece.slot and piece.receipt.run not in self.gone_runs:
                    yield machine, piece.receipt
            for pieces in machine.disk.pieces.values() if self._cluster.slots == 1 else ():
                yield from ((machine, receipt) for receipt in pieces.values())  # In place of the only slot.

    @staticmethod
    def _copies(story, held):
        """A position of a group is whole on a machine with its pieces and its parity. Any N - k will do."""
        copies = [len(held[rank]) for rank in range(story.world)]
        whole = {
            min(own): held[at].intersection(*(held[r] for r in own)) for at, (own, _) in story.parity.items()
        }
        groups = {frozenset(own | summed) for own, summed in story.parity.values()}
        for own, group in (
            (own, group) for own in story.saved_on.values() for group in groups if own <= group
        ):
            others = [ranks for ranks in story.saved_on.values() if ranks <= group - own]
            hosts = [whole[min(ranks)] for ranks in others if whole.get(min(ranks))]
            for rank in own:
                spare = min(len(hosts), len(set().union(*hosts) - held[rank])) - len(others) + story.job.peers
                copies[rank] += max(0, spare)
        return copies

    def _leads_to(self, snapshot, tip):
        while tip and tip.epoch > snapshot.epoch:
            tip = self._cluster.root.claims[tip.epoch].resumed_from
        if not tip or tip.epoch < snapshot.epoch:
            return False
        return snapshot == tip or (snapshot < tip and snapshot.step < tip.step)
