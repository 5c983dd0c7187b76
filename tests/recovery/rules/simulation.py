"""The real membership rules, driven by model ranks under a seeded scheduler.

A model rank follows the same procedure as ReplicaGroup and yields wherever the real one talks to the store,
so any other rank can run, crash or be falsely accused in between. Its "weights" are the history of the
all-reduces that it has applied.
"""

import random
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupFault, GroupPolicy, Stage

TOTAL = 4


class Gone(Exception):
    """The model rank was fenced, or the group has ended."""


class World:
    def __init__(self, seed, **broken):
        self.rules = SimpleNamespace(**{**vars(membership), **broken})
        self.random = random.Random(seed)
        replicas = self.random.randint(1, 4)
        minimum = self.random.choice([replicas, self.random.randint(1, replicas)])
        self.policy = GroupPolicy(replicas, minimum, ranks=self.random.choice([1, 1, 2]), save_every=1)
        self.view = self.rules.begin(None, self.policy)
        self.saved_step = self.random.choice([None, None, 2])
        self.votes = Counter()
        self.found = defaultdict(list)
        self.snapshots = {}
        self.savers = {}
        self.gradients = defaultdict(set)
        self.history = {}
        self.collectives = defaultdict(list)
        self.ranks = {}
        self.asleep = {}
        self.dead = set()
        self.fenced = set()
        self.took_part = set()
        self.seen = Counter()
        self.launched = 0
        for wants in [*range(replicas), *[None] * self.random.randint(0, 2)]:
            self.launch(wants)

    def launch(self, wants):
        self.launched += 1
        name = f"n{self.launched}"
        for rank in range(self.policy.ranks):
            self.ranks[name, rank] = Rank(self, name, rank, wants).run()

    def apply(self, rule, *args):
        old, new = self.view, rule(self.view, *args)
        self.view = new
        assert old.stage is not Stage.ENDED or new == old, "a view changed after the end"
        self.fenced |= set(old.names) - set(new.names)
        assert not self.fenced & set(new.names), "a fenced incarnation came back"
        assert len(set(new.members)) == len(new.seats), "two incarnations hold one seat"
        assert len(set(new.names)) == len(new.names), "one incarnation holds two places"
        if old.step and old.step != new.step:
            assert new.step == old.step + 1, "a committed step was undone or skipped"
            assert len(old.seats) >= self.policy.minimum, "a step was committed by too few replicas"
            assert old.donors == old.members, "a replica trained without the committed step"

    def accuse(self, accuser, name):
        before = self.view
        self.apply(self.rules.fence, accuser, GroupFault(name, 0, "simulated"))
        assert accuser not in self.fenced - {name} or self.view == before, "a zombie fenced someone"

    def disturb(self):
        names = sorted({name for name, _ in self.ranks})
        victim, choice = self.random.choice(names), self.random.random()
        if choice < 0.4:
            self.dead.add(victim)
            self.ranks = {rank: task for rank, task in self.ranks.items() if rank[0] != victim}
            self.seen["crash"] += 1
        elif choice < 0.7:  # It is accused while alive, and wakes up later as a zombie.
            self.accuse(self.random.choice(names), victim)
            self.asleep[victim] = self.random.randint(0, 200)
        elif choice < 0.8 and self.fenced:
            self.accuse(self.random.choice(sorted(self.fenced)), victim)
        else:
            rule = self.rules.retry if choice < 0.96 else self.rules.halt
            self.apply(rule, self.view.generation - self.random.randint(0, 1), "simulated")
        if self.random.random() < 0.7:
            self.launch(self.random.choice([None, self.random.randrange(self.policy.replicas)]))

    def detect(self):
        alive = [name for name in self.view.names if name not in self.dead]
        for name in sorted(self.dead & set(self.view.names)):
            if alive:
                self.accuse(self.random.choice(alive), name)

    def run(self):
        faults = {self.random.randrange(60 * len(self.ranks)) for _ in range(self.random.randint(0, 4))}
        for tick in range(20_000):
            if not self.ranks or (self.view.names and self.dead >= set(self.view.names)):
                return self.check()
            if tick in faults:
                self.disturb()
            elif self.random.random() < 0.05:
                self.detect()
            elif self.random.random() < 0.002:
                self.apply(self.rules.expire, self.view.round)
            else:
                self.schedule(self.random.choice(list(self.ranks)))
        raise AssertionError(f"the group hangs: {self.view}")

    def schedule(self, rank):
        if self.asleep.get(rank[0], 0) > 0:
            self.asleep[rank[0]] -= 1
            return
        self.seen["zombie"] += rank[0] in self.fenced
        try:
            next(self.ranks[rank])
        except Gone:
            del self.ranks[rank]

    def check(self):
        view = self.view
        if view.stage is Stage.ENDED and not view.failure:
            assert view.saved and view.step == TOTAL, "the job ended early without saying why"
        for name in filter(partial(self.rules.belongs_to_next_attempt, view), view.names):
            assert name not in self.took_part, "one whose state the group has changed would start it again"
        for name in view.names:
            calls = sorted((self.collectives[name, rank] for rank in range(self.policy.ranks)), key=len)
            assert calls[-1][: len(calls[0])] == calls[0], "the ranks of one replica parted ways"
        self.seen["failed" if view.failure else "finished"] += 1
        return self.seen


class Rank:
    def __init__(self, world, name, rank, wants):
        self.world, self.name, self.rank, self.wants = world, name, rank, wants
        self.weights = (name,)
        self.view = world.view
        self.joined = 0

    def run(self):
        world, rules = self.world, self.world.rules
        yield
        if self.rank == 0:
            world.apply(rules.arrive, self.name, self.wants)
        while self.name not in world.fenced and self.name not in world.view.names:
            if world.view.stage is Stage.ENDED:
                raise Gone
            yield
        while True:
            opening = yield from self.settle()
            step = opening.step
            while step < TOTAL and (yield from self.take_step(opening, step + 1)):
                step += 1
                if rules.must_meet(self.view, opening.generation, self.round - 1):
                    break
            if step == TOTAL:
                yield
                world.apply(rules.finish, self.name)

    def look(self):
        yield
        self.view = self.world.view
        if self.name not in self.view.names or self.view.stage is Stage.ENDED:
            raise Gone

    def settle(self):
        while True:
            yield from self.look()
            opening, seat = self.view, self.view.seat_of(self.name)
            if seat is None or opening.stage is not Stage.MEET:
                continue
            self.round = opening.round
            for stage in self.world.rules.agenda(opening):
                if stage is Stage.RUN:
                    return opening
                found = self.act(stage, opening, seat)
                if not (yield from self.vote(opening, found)):
                    break

    def act(self, stage, opening, seat):
        world = self.world
        if stage is Stage.FETCH or (stage is Stage.MEET and opening.step is None):
            self.join(opening.generation, opening.seats)
        elif stage is Stage.MEET and seat.synced:
            self.join(opening.donors_generation, [seat for seat in opening.seats if seat.synced])
        if stage is not Stage.MEET:
            world.took_part.add(self.name)
            world.collectives[self.name, self.rank].append((stage, opening.generation))
        if stage is Stage.RESUME and world.saved_step is not None:
            # A damaged piece sends some replicas back a step.
            found = opening.resume_at or world.saved_step - (seat.replica == 2)
            self.weights = ("checkpoint", found)
            return found
        if stage is Stage.OFFER and seat.synced:
            offered = world.snapshots.setdefault((opening.generation, self.rank), self.weights)
            assert offered == self.weights, "donors hold different weights"
        if stage is Stage.FETCH and not seat.synced:
            assert (opening.generation, self.rank) in world.snapshots, "nothing was offered"
            self.weights = world.snapshots[opening.generation, self.rank]
        return None

    def join(self, generation, seats):
        """What `Checkpointer.join` requires."""
        assert generation > self.joined, "a rank joined a generation that was not newer"
        assert self.world.savers.setdefault(generation, seats) == seats, "one generation had two memberships"
        self.joined = generation

    def take_step(self, opening, step):
        world = self.world
        world.collectives[self.name, self.rank].append((step, opening.generation))
        reduction = (opening.generation, step, self.rank)
        world.gradients[reduction].add(self.name)
        while len(world.gradients[reduction]) < len(opening.seats):
            yield from self.look()
            if self.view.generation != opening.generation:
                return False
        if world.dead & {seat.name for seat in opening.seats} and world.random.random() < 0.3:
            while self.view.generation == opening.generation:  # This rank's all-reduce broke; others' held.
                yield from self.look()
            world.seen["split all-reduce"] += 1
            return False
        if not (yield from self.vote(opening)):
            return False
        self.weights = (*self.weights, (opening.generation, step))
        assert world.history.setdefault((step, self.rank), self.weights) == self.weights, "replicas diverged"
        return True

    def vote(self, opening, found=None):
        world, ballot = self.world, (opening.generation, self.round)
        yield
        world.found[ballot].append(found)
        world.votes[ballot] += 1
        if world.votes[ballot] == opening.voters:
            yield
            world.apply(world.rules.advance, *ballot, world.found[ballot])
        while True:
            yield
            self.view = world.view
            if (passed := world.rules.verdict(self.view, self.name, *ballot)) is not None:
                assert not (passed and self.name in world.fenced), "a zombie was told to commit"
                self.round += passed
                return passed
