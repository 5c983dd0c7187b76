"""The real rules, driven by model ranks under a seeded scheduler.

A model rank follows the same procedure as ReplicaGroup and yields wherever the real one talks to the store,
so any other rank can run, crash, be cut off or be falsely accused in between. Its "weights" are the history
of the all-reduces that it has applied. Every view goes through its stored form, to readers that skip some.
"""

import random
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

from msgspec.structs import replace

from mithril_ckpt.recovery.rules import ballots, membership, record, silence
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import GroupFault, GroupPolicy, Rehearsal, Spare, Stage

SLOW_FROM = 2 * ballots.WINDOW_STEPS  # No straggler is replaced sooner.


class Gone(Exception):
    """The model rank was fenced, or the group has ended."""


class StoreDouble:
    """Holds the record and its bases, as `GroupKeys` writes them."""

    def __init__(self, dice):
        self.dice, self.bases, self.standing = dice, {}, None
        self.processes = [record.Records() for _ in range(3)]

    def write(self, view):
        view = replace(view, version=self.standing[1].version + 1 if self.standing else 0)
        records = self.dice.choice(self.processes)
        data, base = records.encode(view, self.standing, self.bases.__getitem__)
        if base is not None:
            self.bases[base] = record.encode_whole(self.standing[1])
        read, _ = self.dice.choice(self.processes).decode(data, self.bases.__getitem__)
        assert read == view, "a view changed on its way through the store"
        self.standing = data, read
        return read


class World:
    def __init__(self, seed, **broken):
        self.rules = SimpleNamespace(**{**vars(membership), **vars(silence), **vars(ballots), **broken})
        self.random = dice = random.Random(seed)
        replicas = dice.randint(1, 5)
        minimum = dice.choice([replicas, dice.randint(1, replicas)])
        self.policy = GroupPolicy(replicas, minimum, dice.choice([1, 1, 2]), dice.choice([1, 3]), 1, 2)
        self.total = dice.choice([4, 4, 9, 9, 9] if dice.random() < 0.93 else [SLOW_FROM + 2])
        self.store = StoreDouble(dice)
        self.view = self.store.write(self.rules.begin(None, self.policy))
        self.saved_step = dice.choice([None, None, 2])
        self.are_made_alike = dice.random() < 0.5
        self.votes = defaultdict(list)
        self.snapshots = {}
        self.savers = {}
        self.gradients = defaultdict(set)
        self.history = {}
        self.collectives = defaultdict(list)
        self.ranks, self.tasks = {}, {}
        self.asleep = {}
        self.dead = set()
        self.fenced = set()
        self.took_part = set()
        self.cut = set()  # These reach each other and the store, but not the rest.
        self.not_finite = set()  # Ranks whose next gradient is.
        self.passing_faults = Counter()  # By step.
        self.has_flipped = False
        self.seen = Counter()
        self.launched = 0
        for wants in [*range(replicas), *[None] * dice.randint(0, 2)]:
            self.launch(wants)
        self.straggler = f"n{dice.randint(1, replicas)}"

    def launch(self, wants):
        self.launched += 1
        name = f"n{self.launched}"
        for rank in range(self.policy.ranks):
            self.ranks[name, rank] = Rank(self, name, rank, wants)
            self.tasks[name, rank] = self.ranks[name, rank].run()

    def apply(self, rule, *args):
        old, new = self.view, rule(self.view, *args)
        if new == old:
            return
        self.view = new = self.store.write(new)
        assert old.stage is not Stage.ENDED, "a view changed after the end"
        self.fenced |= set(old.names) - set(new.names)
        assert not self.fenced & set(new.names), "a fenced incarnation came back"
        assert len(set(new.members)) == len(new.seats), "two incarnations hold one seat"
        assert len(set(new.names)) == len(new.names), "one incarnation holds two places"
        if old.step and old.step != new.step:
            assert new.step == old.step + 1, "a committed step was undone or skipped"
            assert len(old.donors) >= self.policy.minimum, "a step was committed by too few replicas"
            assert old.donors == old.members or old.catching_up, (
                "a replica trained without the committed step"
            )
        if new.found_in != old.found_in:
            self.seen.update(finding.kind for finding in new.findings)
        if old.evicting and old.evicting.name in self.fenced and not new.evicting:
            assert old.evicting.name == self.straggler, "a replica was replaced for another's slowness"
            self.seen["evicted"] += 1

    def accuse(self, accuser, name):
        before = self.view
        self.apply(self.rules.fence, accuser, GroupFault(name, 0, "simulated"))
        assert accuser not in self.fenced - {name} or self.view == before, "a zombie fenced someone"

    def reaches(self, name, other):
        return other not in self.dead and (name in self.cut) == (other in self.cut)

    def disturb(self):
        names = sorted({name for name, _ in self.ranks})
        victim, choice = self.random.choice(names), self.random.random()
        if choice < 0.25:
            self.dead.add(victim)
            self.tasks = {key: task for key, task in self.tasks.items() if key[0] != victim}
            self.ranks = {key: rank for key, rank in self.ranks.items() if key[0] != victim}
            self.seen["crash"] += 1
        elif choice < 0.4:  # It is accused while alive, and wakes up later as a zombie.
            self.accuse(self.random.choice(names), victim)
            self.asleep[victim] = self.random.randint(0, 200)
        elif choice < 0.55:
            self.cut = self.cut or set(self.random.sample(names, self.random.randint(1, len(names))))
            self.seen["cut"] += 1
        elif choice < 0.7:
            self.flip(self.random.choice(list(self.ranks.values())))
        elif choice < 0.8:
            self.not_finite.add(self.random.choice(list(self.ranks)))
        elif choice < 0.87 and self.fenced:
            self.accuse(self.random.choice(sorted(self.fenced)), victim)
        else:
            rule = self.rules.retry if choice < 0.97 else self.rules.halt
            self.apply(rule, self.view.generation - self.random.randint(0, 1), "simulated")
        if self.random.random() < 0.7:
            self.launch(self.random.choice([None, self.random.randrange(self.policy.replicas)]))

    def flip(self, rank):
        """Once, and when the replicas have been seen to agree. A fence may leave nobody to compare with."""
        if not self.has_flipped and self.view.compared_at != self.view.began_at:
            rank.flips = self.has_flipped = True

    def detect(self):
        """A death is known for sure or shows as silence; a cut only ever shows as silence."""
        alive = [name for name in self.view.names if name not in self.dead]
        pairs = [(one, other) for one in alive for other in self.view.names if not self.reaches(one, other)]
        if pairs:
            accuser, name = self.random.choice(pairs)
            if name in self.dead and self.random.random() < 0.7:
                self.accuse(accuser, name)
            else:
                fault = GroupFault(name, 0, "silent", self.random.random())
                self.apply(self.rules.open_inquiry, accuser, fault)
                for inquiry in self.view.inquiries:
                    if inquiry.fault == fault:
                        self.tasks[accuser, fault] = self.inquire(inquiry)

    def inquire(self, inquiry):
        accuser, accused, answers = inquiry.accuser, inquiry.fault.name, []
        for juror in self.random.sample(inquiry.jury, len(inquiry.jury)):
            yield
            if juror not in self.dead:
                answers.append(
                    silence.Answer(juror, self.reaches(juror, accuser), self.reaches(juror, accused))
                )
            if self.rules.has_heard_enough(self.view, inquiry, answers):
                break
        before = self.view
        self.apply(self.rules.close_inquiry, inquiry, answers)
        for loser in set(before.names) - set(self.view.names) - self.dead:
            self.check_verdict(before, inquiry, loser)
        raise Gone

    def check_verdict(self, view, inquiry, loser):
        self.seen["inquiry"] += 1
        assert not self.reaches(inquiry.accuser, inquiry.fault.name), "one was fenced though all was well"
        if (
            set(view.names) <= set(inquiry.jury)
            and not self.dead & set(inquiry.jury)
            and view.step is not None
        ):
            own = [name for name in view.names if self.reaches(loser, name)]
            able = [
                len(side) >= self.policy.minimum and any(s.synced and s.name in side for s in view.seats)
                for side in (own, set(view.names) - set(own))
            ]
            assert able != [True, False], "the only side that could go on has lost"

    def run(self):
        horizon = 15 * self.total * len(self.ranks)
        faults = {self.random.randrange(horizon) for _ in range(self.random.randint(0, 4))}
        for tick in range(60_000):
            if not self.ranks or (self.view.names and self.dead >= set(self.view.names)):
                return self.check()
            if tick in faults:
                self.disturb()
            elif self.random.random() < 0.05:
                self.detect()
            elif self.random.random() < 0.002:
                self.apply(self.rules.expire, self.view.round)
            else:
                self.schedule(self.random.choice(list(self.tasks)))
        raise AssertionError(f"the group hangs: {self.view}")

    def schedule(self, key):
        if self.asleep.get(key[0], 0) > 0:
            self.asleep[key[0]] -= 1
            return
        self.seen["zombie"] += key[0] in self.fenced
        try:
            next(self.tasks[key])
        except Gone:
            del self.tasks[key]
            self.ranks.pop(key, None)

    def check(self):
        view = self.view
        if view.stage is Stage.ENDED and not view.failure:
            assert view.saved and view.step == self.total, "the job ended early without saying why"
        for name in filter(partial(self.rules.belongs_to_next_attempt, view), view.names):
            assert name not in self.took_part, "one whose state the group has changed would start it again"
        for name in set(view.names) - self.dead:
            calls = [self.collectives[name, rank] for rank in range(self.policy.ranks)]
            shortest = min(map(len, calls)) if self.ranks else None
            assert calls[-1][:shortest] == calls[0][:shortest], "the ranks of one replica parted ways"
        self.seen["failed" if view.failure else "finished"] += 1
        return self.seen


class Rank:
    def __init__(self, world, name, rank, wants):
        self.world, self.name, self.rank, self.wants = world, name, rank, wants
        self.weights = ("alike",) if world.are_made_alike else (name,)
        self.flips = False  # A bit of its weights is about to.
        self.view = world.view
        self.joined = 0
        self.rehearsed = -1

    def run(self):
        world, rules = self.world, self.world.rules
        yield
        if self.rank == 0:
            world.apply(rules.arrive, [Spare(self.name, self.wants)])
        while self.name not in world.fenced and self.name not in world.view.names:
            if world.view.stage is Stage.ENDED:
                raise Gone
            yield
        while True:
            opening = yield from self.settle()
            is_in_step = isinstance(opening, Rehearsal)
            if is_in_step:
                opening = yield from self.rehearse(opening)
            if opening and (yield from self.train(opening, is_in_step)):
                yield
                world.apply(rules.finish, self.name)

    def train(self, opening, is_in_step):
        """True once the last step is committed."""
        world, step = self.world, opening.step
        self.adding = opening.donors if opening.catching_up else opening.members
        while step < world.total:
            if not is_in_step:
                self.collective("step", step + 1)
            outcome, is_in_step = (yield from self.take_step(opening, step + 1)), False
            if outcome == "aborted":
                return False
            self.adding = opening.members
            if outcome == "committed":
                step += 1
                if world.rules.must_meet(self.view, opening.generation, self.round - 1):
                    return False
                if step % world.policy.save_every == 0 and len(opening.seats) > 1:
                    if not (yield from self.vote(opening, self.ballot(opening, only_compares=True))):
                        return False
                    self.check_sound()
        return True

    def collective(self, *what):
        self.world.collectives[self.name, self.rank].append(what)

    def look(self):
        yield
        self.view = self.world.view
        if self.name not in self.view.names:
            raise Gone

    def settle(self):
        while True:
            yield from self.look()
            opening = self.view
            if (rehearsal := opening.rehearsal_of(self.name)) and rehearsal.step != self.rehearsed:
                self.rehearsed = rehearsal.step
                return rehearsal
            if opening.stage is Stage.ENDED:
                raise Gone
            if opening.seat_of(self.name) and opening.stage is Stage.MEET and (yield from self.open(opening)):
                if not opening.catching_up or opening.seat_of(self.name).synced:
                    return opening
                assert opening.step == self.world.total, "a spare missed the step that it was seated for"

    def open(self, opening):
        seat, self.round = opening.seat_of(self.name), opening.round
        for stage in self.world.rules.agenda(opening):
            if stage is Stage.RUN:
                if opening.catching_up and seat.synced:
                    self.join(opening.generation, opening.seats)
                return True
            if not (yield from self.vote(opening, self.act(stage, opening, seat))):
                break
        return False

    def rehearse(self, rehearsal):
        world, takes_it = self.world, rehearsal.step <= self.world.total
        if takes_it:
            self.collective("step", rehearsal.step)
        yield
        (done := world.votes[self.name, rehearsal.step]).append(self.rank)
        if len(done) == world.policy.ranks:
            yield
            world.apply(world.rules.rehearsed, self.name)
        while takes_it:
            yield from self.look()
            opening, standing = self.view, self.view.rehearsal_of(self.name)
            if standing and standing.step == rehearsal.step and opening.stage is not Stage.ENDED:
                continue
            is_ours = opening.catching_up and opening.stage is Stage.MEET and opening.seat_of(self.name)
            if is_ours and (yield from self.open(opening)):
                assert (opening.step + 1, is_ours.replica) == (rehearsal.step, rehearsal.replica)
                self.act(Stage.FETCH, opening, is_ours)
                world.seen["caught up"] += 1
                return opening
            break
        return None

    def act(self, stage, opening, seat):
        world = self.world
        if stage is Stage.FETCH or (stage is Stage.MEET and opening.step is None):
            self.join(opening.generation, opening.seats)
        elif stage is Stage.MEET and seat.synced:
            self.join(opening.donors_generation, [seat for seat in opening.seats if seat.synced])
            if opening.closing or opening.donors != opening.members:
                return self.ballot(opening)
        if stage is not Stage.MEET:
            world.took_part.add(self.name)
            self.collective(stage, opening.generation)
        if stage is Stage.RESUME:
            if world.saved_step is None:
                return self.ballot(opening, found=(None,))
            # A damaged piece sends some replicas back a step.
            found = opening.resume_at or world.saved_step - (seat.replica == 2)
            self.weights = ("checkpoint", found)
            return Ballot(seat.replica, (found,))
        if stage in (Stage.OFFER, Stage.CLOSE) and len(opening.donors) > 1 and seat.synced:
            self.check_sound()
        if stage is Stage.OFFER and seat.synced:
            offered = world.snapshots.setdefault((opening.generation, self.rank), self.weights)
            assert offered == self.weights, "donors hold different weights"
        if stage is Stage.FETCH and not seat.synced:
            assert (opening.generation, self.rank) in world.snapshots, "nothing was offered"
            self.weights = world.snapshots[opening.generation, self.rank]
        return Ballot(seat.replica)

    def check_sound(self):
        assert "flipped" not in self.weights or self.world.seen["last alive"], "a flipped bit got through"

    def ballot(self, opening, **fields):
        if "flipped" in self.weights and len(opening.donors) == 1:  # There is nobody to compare with.
            self.world.seen["last alive"] += 1
        checksum = self.world.history.setdefault(self.weights, len(self.world.history)) << 20 * self.rank
        return Ballot(opening.seat_of(self.name).replica, checksum=checksum, **fields)

    def join(self, generation, seats):
        """What `Checkpointer.join` requires."""
        assert generation > self.joined, "a rank joined a generation that was not newer"
        names = [seat.name for seat in seats]
        assert self.world.savers.setdefault(generation, names) == names, "one generation had two memberships"
        self.joined = generation

    def take_step(self, opening, step):
        world, replica = self.world, opening.seat_of(self.name).replica
        adds, reduction = replica in self.adding, (opening.generation, self.round, self.rank)
        if self.flips and adds:
            self.weights, self.flips = (*self.weights, "flipped"), False
        ballot = self.ballot(opening) if adds else Ballot(replica)
        if adds and (self.name, self.rank) in world.not_finite:
            world.not_finite.remove((self.name, self.rank))
            world.passing_faults[step] += 1
            ballot = replace(ballot, finite=False)
        if step % ballots.WINDOW_STEPS == 0:
            ballot = replace(ballot, busy_s=5.0 if self.name == world.straggler else 1.0)
        world.gradients[reduction].add(self.name)
        while not all(s.name in world.gradients[reduction] and self.hears(s.name) for s in opening.seats):
            yield from self.look()
            if self.view.generation != opening.generation:
                return "aborted"
        if world.dead & {seat.name for seat in opening.seats} and world.random.random() < 0.3:
            while self.view.generation == opening.generation:  # This rank's all-reduce broke; others' held.
                yield from self.look()
            world.seen["split all-reduce"] += 1
            return "aborted"
        if not (yield from self.vote(opening, ballot)):
            return "aborted"
        if self.view.step != step:
            return "again"
        assert ballot.finite or world.passing_faults[step] > 1, "a passing NaN was committed"
        self.check_sound()
        self.weights = (*self.weights, (opening.generation, step))
        agreed = world.history.setdefault((step, self.rank), self.weights)
        assert agreed == self.weights or world.seen["last alive"], "replicas diverged"
        return "committed"

    def hears(self, name):
        return (self.name in self.world.cut) == (name in self.world.cut)

    def vote(self, opening, ballot):
        world, round = self.world, (opening.generation, self.round)
        yield
        (own := world.votes[self.name, *round]).append(ballot)
        if len(own) == world.policy.ranks:
            yield
            (cast := world.votes[round]).append(ballots.merge(own, ballot.replica))
            if len(cast) == len(opening.seats):
                yield
                world.apply(world.rules.decide, *round, cast)
        while True:
            yield
            self.view = world.view
            if (passed := world.rules.verdict(self.view, self.name, *round)) is not None:
                assert not (passed and self.name in world.fenced), "a zombie was told to commit"
                self.round += passed
                return passed
