"""One seeded schedule: a configuration, a few incidents, and the supervisor that restarts the job."""

import itertools
import random
from collections import Counter
from contextlib import closing, suppress

from msgspec.structs import replace

from mithril_ckpt.admin.rollback import roll_back
from mithril_ckpt.agent.rules.placement import rebuilds, repairs
from mithril_ckpt.errors import CheckpointError, Damaged, StepNotFound, StorageError
from mithril_ckpt.options import Options
from mithril_ckpt.restore import pinning
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.wire.messages import ABILITY, AgentSettings, JobSpec, Node, Rebuild
from tests.simulation.clock import Clock, ConditionDouble, Violation
from tests.simulation.doubles import (
    RootDouble,
    SerialCatalog,
    SerialParityTier,
    SourcesDouble,
    TierDouble,
    check_content,
)
from tests.simulation.guests import visit
from tests.simulation.machines import BACK_OFF_TICKS, Machine
from tests.simulation.marks import StepMarks
from tests.simulation.referee import Referee
from tests.simulation.trainers import Launch, Trainer

# The seeds of the rare schedules draw from these, so a new incident goes below.
FIRST_INCIDENTS = (
    *("agent_crash", "agent_crash", "cut_link", "outage", "outage", "failed_copy", "growth", "pin"),
    *("trainer_crash", "node_loss", "preemption", "takeover", "rollback", "generation"),
    *("agent_sigterm", "deleted_root"),
)
INCIDENTS = (
    *FIRST_INCIDENTS,
    *("full_disk", "stop_signal", "lost_rollback", "rollback_command", "crash_loop", "gpu_crash"),
)
LOSSES = ("group_loss", "encoding_loss", "loss_and_preemption") * 2
# A schedule without any draws nothing for them, so its seed keeps its meaning.
FEATURES = ("parity", "one_slot", "parts", "marks", "guests", "late_slots", "many_slots")
_TICKS_LIMIT = 200_000


def simulate(seed, log=None, incidents=None, features=()):
    """Run one schedule. Returns how often each thing of note happened."""
    losses = LOSSES * bool({"parity", "one_slot"} & {*features})
    losses += ("loss_before_upload",) * 2 * ({"parity", "one_slot"} <= {*features})
    incidents = incidents or INCIDENTS + losses
    cluster = Cluster(seed, log, incidents, features)
    try:
        cluster.run()
    except Exception as error:
        words = " ".join(map(str, [seed, *features, *["rare"] * (incidents is FIRST_INCIDENTS)]))
        error.add_note(f"Replay with: python -m tests.simulation.cluster {words}")
        raise
    return cluster.seen


class Cluster:
    alive = True  # As the process of the threads that no crash ends.

    def __init__(self, seed, log, incidents, features):
        self.features = features
        self.slot_ids, self.machine_numbers = itertools.count(1), itertools.count()
        self.rng = rng = random.Random(seed)
        self.clock, self._log = Clock(rng, _TICKS_LIMIT), log
        self.changed = ConditionDouble(self.clock)
        self.seen, self.referee, self.root = Counter(), Referee(self), RootDouble(self)
        self.marks = StepMarks(self) if "marks" in features else None
        self._configure(rng)
        self.machines_of, self.trainers = {}, []
        self.launch = self.claim = None
        self.launches = self.pinning = 0
        self.drops_next_copy = self.hurries = self.adopts = self._strikes_encoding = False
        self._incidents = rng.choices(incidents, k=rng.choice((1, 1, 1, 2, 2, 4)))
        self._steps_to_incident, self._final_steps = rng.randint(1, 3), rng.randint(1, 2)
        if "parity" in features or self.marks:  # Mostly once some step is protected.
            self._steps_to_incident += rng.choice((0, self.slots, self.slots + 1))
        self._busy = self._restarting = False
        self._done = False

    def _configure(self, rng):
        nodes, self.ranks_per_node = rng.choice(((1, 1), (1, 2), (2, 1), (2, 1), (2, 1), (2, 2), (3, 1)))
        group, self._racks = None, {}
        if "parity" in self.features:
            nodes, self.ranks_per_node = rng.choice(((2, 1), (2, 2), (3, 1), (3, 1), (3, 2), (4, 1), (5, 1)))
            group = rng.choice((2, 2, 3, 4))
            self._racks = {f"n{index}": rng.choice(("", "a", "b")) for index in range(nodes)}
        self.machines = {f"n{index}": Machine(self, f"n{index}") for index in range(nodes)}
        self.durable = ("local", "remote") if rng.random() < 0.5 else ("remote",)
        self.slots = 1 if "one_slot" in self.features else rng.choice((2, 3))
        self.slots += 3 * ("many_slots" in self.features)
        timed = {t: rng.choice((30, 300)) for t in self.durable if self.slots > 2 and rng.random() < 0.5}
        intervals = (1, 3, 7, 7) if group or self.marks else (1, 1, 2, 3)  # Or those would seldom matter.
        self.every = {tier: rng.choice(intervals) for tier in self.durable if tier not in timed}
        self.settings = AgentSettings(
            local_dir="/nvme" if "local" in self.durable else None,
            keep=rng.choice((1, 1, 2)),
            keep_every=2 * self.every["remote"] if "remote" in self.every and rng.random() < 0.2 else None,
            peers=rng.randrange(1, group) if group else min(nodes - 1, rng.choice((0, 1, 2, 2))),
            local_interval_s=timed.get("local"),
            remote_interval_s=timed.get("remote"),
            parity_group=group,
            one_slot=self.slots == 1,
        )
        self.options = Options("the root", self.settings, self.every, self.slots, False, 0, None, 0)
        self.log(
            nodes,
            "nodes,",
            self.ranks_per_node,
            "ranks each,",
            self.slots,
            "slots",
            self.every,
            self.settings,
            group and f"parity_group={group}",
        )

    def log(self, *words):
        if self._log:
            self._log(f"{self.clock.now:6}", *words)

    def run(self):
        self.clock.start("supervisor", self, self._supervise())
        self.clock.run()
        if not self._done:
            states = [(t.state, t.session.granted, t.session.blocker) for t in self.launch.trainers]
            raise Violation(f"the job is stuck: {states}")

    def has_step(self, launch, step):
        """Whether the job saves this step. The first rank to get there decides for all."""
        if step > launch.highest_step and launch.last_step is None:
            launch.highest_step = step
            self.log("step", step, "of", launch.job.term)
            if "guests" in self.features and self.rng.random() < 0.6:
                self.clock.start("guest", self, visit(self))
            if launch is not self.launch or launch.stays:
                if self.rng.random() < 0.4:
                    launch.last_step = step
            elif self._incidents:
                self._steps_to_incident -= 1
                if self._steps_to_incident <= 0 and not self._busy:
                    self._busy = True
                    self.clock.start("incident", self, self._strike())
            elif not self._busy:
                self._final_steps -= 1
                if self._final_steps <= 0:
                    launch.last_step = step
        return launch.last_step is None or step <= launch.last_step

    # The supervisor.

    def _supervise(self):
        yield from self._restart()
        while True:
            states = {trainer.state for trainer in self.launch.trainers}
            if self._restarting:
                yield (self.changed,)
            elif states & {"killed", "fenced"}:
                yield from self._restart()
            elif states != {"closed"}:
                yield (self.changed,)
            else:
                break
        yield (self.clock.idle,)
        yield from self._check_end()
        self._done = True

    def _check_end(self):
        """Once the faults have stopped, everything that is owed gets done."""
        newest = self.referee.newest.get("memory")
        for machine in self.machines.values():
            ledger = machine.running_agent().agent.ledger
            if owing := [piece.receipt for piece in ledger.pieces.values() if ledger.owed(piece)]:
                raise Violation(f"{machine.name} never wrote {owing[0]}")
            gone = [p.receipt for p in ledger.pieces.values() if not p.slot and p.snapshot != newest]
            replaced = self.slots > 1 or (newest and self.launch.job.wrote(newest))
            if gone and replaced and ledger.job and ledger.job.secret == self.launch.job.secret:
                raise Violation(f"{machine.name} never forgets {gone[0]}")
            if any(slot.leases for slot in ledger.pool.slots.values()):
                raise Violation(f"{machine.name} has a lease that nobody holds")
            self.referee.check_parts(machine.process)
        if newest and self.launch.job.wrote(newest) and newest not in self.root.commits:
            raise Violation(f"close() left {newest} out of the root")
        for snapshot in self.referee.pinned:
            self.referee.check_pin(snapshot)
        if self.marks:
            self.marks.check_end()
        yield from self._restore()

    def _restart(self, *, kill=True, rollback=False, in_place=False, owed=None):
        self._restarting, old = True, self.launch
        for trainer in list(old.trainers) if old and kill else ():
            if self.rng.random() < 0.5:
                yield 30 * self.rng.random()
            trainer.kill()
        choice, self.claim, inherited = yield from self._restore(rollback, in_place, owed)
        machines = list(self.machines.values())
        if in_place:
            machines = [trainer.machine for trainer in old.trainers]
        else:
            if self.rng.random() < 0.3:
                self.rng.shuffle(machines)
            machines = [machine for machine in machines for _ in range(self.ranks_per_node)]
        job = JobSpec(self.claim, 0, (), "", self.settings, inherited)
        self._launch(
            job, machines, choice.snapshot.step + 1 if choice else 1, old.trainers if in_place else ()
        )
        if choice and self.launch.job.peers and self.slots > 1:
            self.clock.start("repair", self, self._repair(choice, self.launch.job))
        self._restarting = False
        self.changed.notify_all()

    def _launch(self, job, machines, first_step, trainers):
        """Start a rank on each of `machines`; in the processes of `trainers`, if given."""
        self.launches += 1
        ranks = {machine.name: [] for machine in machines}
        for rank, machine in enumerate(machines):
            ranks[machine.name].append(rank)
        nodes = tuple(
            Node(name, self._racks.get(name, ""), ranks=tuple(own), ability=ABILITY)
            for name, own in ranks.items()
        )
        job = replace(job, nodes=nodes, secret=str(self.launches))
        self.machines_of[job.secret] = {machine.name: machine for machine in machines}
        old, self.launch = self.launch, Launch(job, first_step, list(trainers))
        self.log("launch", job.term, "from", job.claim.resumed_from, "on", ranks, "keeping", job.inherited)
        if trainers:
            old.next = self.launch
            for trainer in old.trainers:
                trainer.session.changed.notify_all()
        else:
            for rank, machine in enumerate(machines):
                Trainer(self, machine, rank, self.launch)

    def _survey(self):
        local_dirs = [self.settings.local_dir] if self.settings.local_dir else []
        return SerialCatalog.survey(
            SourcesDouble(self.root, local_dirs=local_dirs, others=dict(self.machines))
        )

    def _restore(self, rollback=False, in_place=False, owed=None):
        self.claim, tries = None, 0
        while True:
            promised, rollbacks = self.referee.owed_to_restore(), list(self.referee.rollbacks)
            losses = self.referee.count_losses()
            live = bool(self.trainers)  # A running job may replace a step between the survey and the read.
            try:
                catalog = self._survey()
                try:
                    candidates, asked = catalog.candidates(None, None), False
                except StepNotFound:  # A rollback has lost its step. Its user takes it back, as advised.
                    candidates, rollbacks, asked = catalog.snapshots()[::-1], [], True
                    self.referee.restored(None, promised, [])
                    self.seen["rollback taken back"] += 1
                if rollback and len(candidates) > 1:
                    asked = True
                    candidates, promised = (
                        candidates[self.rng.randrange(1, len(candidates)) :] + candidates,
                        {},
                    )
                    self.seen["older step restored"] += 1
                choice = next(filter(None, (self._read(catalog, snapshot) for snapshot in candidates)), None)
                snapshot = choice and choice.snapshot
                claim = catalog.next_claim(f"{self.launches:032x}", snapshot, asked=asked)
                inherited = catalog.inherited(snapshot) if choice else ()
            except StorageError:
                yield BACK_OFF_TICKS
                continue
            if candidates and (not choice or choice.snapshot != candidates[0]) and self._has_newer(catalog):
                continue  # As `Restorer` does, after a read that failed.
            if candidates and not choice and live and not in_place and self.trainers:
                if (tries := tries + 1) > 50:  # That job is stuck without a node, and would time out.
                    for trainer in list(self.trainers):
                        trainer.kill()
                yield BACK_OFF_TICKS
                continue
            if live and not in_place:
                self.referee.restored_beside_a_writer()
                promised = {}
            self.referee.restored(snapshot, promised | (owed or {}), rollbacks)
            self.referee.chose(snapshot, claim, losses)
            if asked and choice:
                self.referee.meant_as_rollback.add(claim)
            self.seen["restore" if choice else "new run"] += 1
            return choice, claim, inherited

    def try_restore(self, snapshot):
        """Beside the job, and with no effect on it: what a restore would give if it crashed now."""
        tiers = (self.root, *(machine.disk for machine in self.machines.values()))
        if self.referee.rests_on_parity(snapshot) and not any(tier.outages for tier in tiers):
            with self.clock.standing_still():
                catalog = self._survey()
                if not any(self._read(catalog, s) for s in catalog.snapshots() if s >= snapshot):
                    raise Violation(f"{snapshot} was complete in the peer tier, and cannot be restored")
            self.seen["restorable after its slot was reused"] += 1
        yield

    def _has_newer(self, catalog):
        with suppress(StorageError):
            return self._survey().restorable()[:1] > catalog.restorable()[:1]
        return True

    def _read(self, catalog, snapshot):
        with suppress(Damaged), closing(Pieces(catalog.sources, catalog.choose(snapshot))) as pieces:
            for receipt in pieces.choice.receipts:
                for reader, where in pieces.open(receipt.rank):
                    self.clock.pause(0.3 if self.trainers else None)
                    with suppress(Damaged):
                        check_content(reader, receipt)
                        if where == SerialParityTier.where:
                            self.seen["restored from parity"] += 1
                            self.referee.left_in_parity.add(snapshot)
                        break
                else:
                    return None
            if pieces.choice.receipts[0].run in self.referee.gone_runs:
                raise Violation(f"{snapshot} of a deleted run is restored")
            return pieces.choice
        return None

    def _repair(self, choice, job):
        machines = self.machines_of[job.secret]
        holders = {
            rank: [name for tier, name in held if tier == "memory" and name in machines]
            for rank, held in enumerate(choice.holders)
        }
        if job.has_parity:
            return (yield from self._rebuild(choice, job, holders))
        for rank, name, node in repairs(job.nodes, holders, job.peers):
            sender, receiver = machines[name].process, machines[node.name].process
            piece = sender and sender.agent.ledger.pieces.get((choice.snapshot, rank))
            if piece and piece.slot and receiver:
                self.seen["repair"] += 1
                with suppress(CheckpointError):
                    yield from sender.copy(piece, receiver, repair=True)

    def _rebuild(self, choice, job, holders):
        machines, running, ended = self.machines_of[job.secret], [], ConditionDouble(self.clock)
        referee, first = self.referee, choice.receipts[0]

        def rebuild(process, order):
            yield from process.rebuild(order)
            running.pop()
            ended.notify_all()

        for group, position, name, helpers in rebuilds(job.nodes, holders, choice.keepers):
            order = Rebuild(first.run, first.snapshot, group, position, helpers, job.secret, None)
            if process := name in machines and machines[name].process:
                running.append(order)
                self.log("rebuilding ranks", group.ranks[position], "of", first.snapshot, "on", name)
                self.clock.start("rebuild", self, rebuild(process, order))
        while running:
            yield (ended,)
        referee.rebuilt(first.snapshot, job)

    # Incidents.

    def _strike(self):
        """At times the next incident follows before the job has saved another step."""
        while True:
            yield 80 * self.rng.random() ** 2
            while self._restarting:
                yield (self.changed,)
            incident, machine = self._incidents.pop(), self.rng.choice(list(self.machines.values()))
            self.seen[incident] += 1
            self.log(incident, "at", machine.name)
            yield from getattr(self, f"_{incident}")(machine) or ()
            if not self._incidents or self.rng.random() < 0.6:
                break
        self._busy, self._steps_to_incident = False, self.rng.randint(1, 2)

    def _agent_crash(self, machine):
        machine.kill_agent()

    def _agent_sigterm(self, machine):
        if process := machine.process:
            with process.agent.change() as ledger:
                process.agent.set_leaving(True)
                ledger.rescue(everything=True)
            while process.alive and ledger.rescuing():
                yield (process.agent.changed, machine.turned)
            if process.alive:
                machine.kill_agent()

    def _cut_link(self, machine):
        for machine in self.machines.values():
            for wires in machine.process.links if machine.process else ():
                for wire in wires:
                    wire.cut()

    def _outage(self, machine):
        def outage(tier):
            tier.outages += 1
            yield 700 * self.rng.random()
            tier.outages -= 1

        tier = machine.disk if self.rng.choice(self.durable) == "local" else self.root
        self._final_steps += self.rng.choice((0, 3))
        self.clock.start("outage", self, outage(tier))

    def _full_disk(self, machine):
        """For good, with room for up to two and a half steps."""
        machine.disk.room = self.rng.randint(0, 2 * self.ranks_per_node + 1)
        self._final_steps += self.rng.choice((1, 4))

    def _stop_signal(self, machine):
        """The job ends as after `should_stop`, at times with a backlog for the root."""
        self.hurries = True
        self._outage(machine)

    def _failed_copy(self, machine):
        self.drops_next_copy = True

    def _growth(self, machine):
        self.launch.grows_at = (
            self.launch.grows_at or max(self.launch.highest_step, self.launch.first_step) + 1
        )

    def _pin(self, machine):
        def pin(name):
            yield 150 * self.rng.random()
            with suppress(CheckpointError):
                catalog = self._survey()
                if line := catalog.restorable():
                    snapshot = self.rng.choice((*line, line[-1]))  # The oldest is the next to expire.
                    self.log("pinning", snapshot)
                    yield 100 * self.rng.random() ** 2
                    pinning.pin(catalog, snapshot, name, clock=self.clock)
                    self.referee.check_pin(snapshot)
                    self.seen["pinned"] += 1
            self.pinning -= 1

        self.pinning += 1
        self._final_steps += 1
        self.clock.start("pin", self, pin(f"pin-{self.clock.now}"))

    def _trainer_crash(self, machine):
        self.rng.choice(self.launch.trainers).kill()

    def _gpu_crash(self, machine):
        """From now on a new trainer adopts the slots at hand, as it does after a restore to a GPU."""
        self.adopts = True
        self._trainer_crash(machine)

    def _node_loss(self, machine):
        machine.kill_agent()
        for trainer in [trainer for trainer in self.trainers if trainer.machine is machine]:
            trainer.kill()
        if self.rng.random() < 0.7:  # Otherwise it reboots, with its disk.
            self._replace(machine)

    def _group_loss(self, machine):
        """As many nodes at once as a group may lose."""
        for machine in self.rng.sample(list(self.machines.values()), self.launch.job.peers):
            self._node_loss(machine)

    def _loss_and_preemption(self, machine):
        """So the root gets what the lost nodes had only if the others rebuild it."""
        self._group_loss(machine)
        yield from self._preemption(machine)

    def _loss_before_upload(self, machine):
        """The root takes no piece of a node's ranks for a while, and meanwhile that node is lost."""
        root = self.root
        root.refused = {trainer.rank for trainer in self.launch.trainers if trainer.machine is machine}
        yield 600 * self.rng.random()
        if not self._restarting:
            self._node_loss(machine)
        yield 1000 * self.rng.random()
        root.refused = set()

    def _encoding_loss(self, machine):
        self._strikes_encoding = True

    def encoding(self, machine):
        """A node has begun to sum its parity."""

        def strike():
            if not self._restarting and self.launch.last_step is None:
                lost = self.rng.choice(list(self.machines.values()))
                self.log("a loss at", lost.name, "while", machine.name, "encodes")
                self.rng.choice((self._node_loss, self._agent_crash))(lost)
            yield

        if self._strikes_encoding:
            self._strikes_encoding = False
            self.clock.start("incident", self, strike())

    def _preemption(self, machine):
        """The trainers die, the agents have time to push what they hold, and then all machines go."""
        self._restarting = True
        for trainer in list(self.trainers):
            trainer.kill()
        yield (self.clock.idle,)
        owed = self.referee.owed_to_restore()
        owed.pop("local", None)
        if self.settings.parity_group and self.slots == 1 and self.seen["failed local call"]:
            owed.pop("peer", None)  # A rebuild may have met a disk that was away: a gap in the fault model.
        for machine in list(self.machines.values()):
            machine.kill_agent()
            self._replace(machine)
        yield from self._restart(owed=owed)

    def _deleted_root(self, machine):
        """A new run starts at the same address, with the same step numbers, among the old one's agents."""
        self._restarting = True
        for trainer in list(self.trainers):
            trainer.kill()
        yield (self.clock.idle,)
        self.root, self.referee = (
            RootDouble(self),
            Referee(self, gone_runs={*self.referee.gone_runs, self.claim.run}),
        )
        for machine in self.machines.values():
            machine.disk = TierDouble(self, machine.disk.where)  # Each run has its own folder.
        yield from self._restart()

    def _takeover(self, machine):
        """A second job starts while the first runs on, on some of the same machines or on none."""
        for machine in list(self.machines.values()):
            if self.rng.random() < 0.5:
                self._replace(machine)
        yield from self._restart(kill=False)

    def _rollback(self, machine):
        launch, in_place = self.launch, self.rng.random() < 0.5
        if in_place:
            launch.stays = True
            while {trainer.state for trainer in launch.trainers} == {"training", "drained"} or all(
                trainer.state == "training" for trainer in launch.trainers
            ):
                yield (self.changed,)
            if self._restarting or any(trainer.state != "drained" for trainer in launch.trainers):
                return
        yield from self._restart(kill=not in_place, rollback=True, in_place=in_place)

    def _lost_rollback(self, machine):
        """A job goes back, and all machines are lost soon after its first save."""
        yield from self._restart(rollback=True)
        yield 100 * self.rng.random()
        for machine in list(self.machines.values()):
            machine.kill_agent()
            self._replace(machine)
        for trainer in list(self.trainers):
            trainer.kill()

    def _rollback_command(self, machine):
        """Beside the running job and its retention. The job is then started again, or left to be fenced."""
        self.pinning += 1
        with suppress(CheckpointError):
            catalog = self._survey()
            if line := catalog.restorable():
                snapshot = self.rng.choice((*line, line[-1]))
                self.log("rolling back to", snapshot)
                yield 100 * self.rng.random() ** 2
                roll_back(catalog, snapshot, clock=self.clock)
                self.seen["rolled back by command"] += 1
        self.pinning -= 1
        if self.rng.random() < 0.5:
            self._trainer_crash(machine)

    def _crash_loop(self, machine):
        self._incidents += ["trainer_crash"] * 3

    def _generation(self, machine):
        """The same processes go on in the same epoch, at times without those of one machine."""
        launch = self.launch
        if any(trainer.state != "training" for trainer in launch.trainers):
            return
        stays = self.rng.random() < 0.5
        trainers = [t for t in launch.trainers if stays or t.machine is not machine] or launch.trainers
        job = replace(launch.job, generation=launch.job.generation + 1)
        first_step = max(launch.first_step, launch.highest_step + self.rng.randint(0, 1))
        self._launch(job, [trainer.machine for trainer in trainers], first_step, trainers)

    def _replace(self, machine):
        self.referee.lost_memory(machine, and_disk=True)
        self.machines[machine.name] = Machine(self, machine.name)


if __name__ == "__main__":
    import sys

    seed, *words = sys.argv[1:]
    features = [word for word in words if word in FEATURES]
    print(dict(simulate(int(seed), print, FIRST_INCIDENTS if "rare" in words else None, features)))
