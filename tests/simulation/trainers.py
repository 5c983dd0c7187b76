"""A training process. It makes a `Checkpointer`'s calls on the engine's `AgentSession`, without tensors."""

from dataclasses import dataclass, field
from functools import partial

from mithril_ckpt.agent.trainer_session import TrainerSession
from mithril_ckpt.errors import Fenced, StorageError
from mithril_ckpt.format.pieces import MAX_BLOCK_BYTES, Geometry, Receipt, SharedPart, SnapshotId
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.best_steps import BestSteps
from mithril_ckpt.tiers.shared_memory import slot_bytes_for
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import ProtocolError
from mithril_ckpt.world.roster import Roster
from tests.simulation.clock import ConditionDouble, Violation
from tests.simulation.doubles import Sink, base_of
from tests.simulation.machines import BACK_OFF_TICKS, Wire

# Later steps take their time, or a job could outrun for ever the incident that would end it.
_QUICK_STEPS = 15
_STEPS_PER_BASE = 4
_SMALL, _LARGE = Geometry(4096, 4096, 4096), Geometry(4 << 20, 4096, 4096)
_BASE = SharedPart(MAX_BLOCK_BYTES, MAX_BLOCK_BYTES, declared=True)


@dataclass(eq=False)
class Launch:
    """One generation of one epoch, as its trainers see it."""

    job: m.JobSpec
    first_step: int
    trainers: list = field(default_factory=list)
    highest_step: int = -1
    last_step: int | None = None
    grows_at: int | None = None
    stays: bool = False  # Its processes restore again instead of closing.
    next: "Launch | None" = None


class _Interrupted(Exception):
    """The next generation has begun."""


class _Connection:
    """Both ends of a trainer's socket, and the agent's threads for it."""

    def __init__(self, trainer):
        self._trainer, self.process = trainer, trainer.machine.running_agent()
        self._agent, clock = self.process.agent, trainer.cluster.clock
        self._session = TrainerSession(self._agent, Sink(), self)
        self._descriptors, self._clean, self.is_open = [], False, False
        self._was_refused = False
        self.up = Wire(clock, "trainer", self.process, self._handle, self._detach)
        self._down = Wire(clock, "status", trainer, self._hear, lambda: trainer.session._replace_agent())
        self.process.wires.append(self._down)
        self._agent.attach(self._session)
        self._agent.use_local_dir(trainer.cluster.settings.local_dir)
        clock.start("speaker", self.process, self._speak())

    socket = readable = None

    def has_hung_up(self):
        return self.up.closed

    def call(self, attach, kind):
        self._session.member = m.Member("", 0) if "guests" in self._trainer.cluster.features else None
        return m.Attached(0, adopts=True, ability=m.ABILITY)

    def send(self, message, descriptors=()):
        if self.is_open:
            return self.up.send((message, descriptors))
        self._handle((message, descriptors))  # A replay, which nothing can overtake.

    def expect(self, kind):
        if isinstance(reply := self._session.news()[0], m.Failure):
            self._was_refused = isinstance(reply.error(), Fenced)
            raise reply.error()

    def take_descriptors(self):
        taken, self._descriptors = self._descriptors, []
        return taken

    def close(self):
        self.up.close()

    def flush(self):
        while news := self._session.news():
            self._down.send(news)

    def _handle(self, sent):
        message, self._descriptors = sent
        if isinstance(message, m.Leave):
            self._clean = True
            return
        slots_before = set(self._agent.ledger.pool.slots)
        try:
            self._session.handle(message)
        except ProtocolError:
            # A fenced trainer tells a new agent nothing, and may yet hand back the slot that it was writing.
            if not (self._was_refused or isinstance(self._trainer.session.error, Fenced)):
                raise
        if isinstance(message, m.Begin):
            self.process.start_job()
            # A fence is taken to be in the socket before the fenced trainer's slots go to another.
            for trainer in self._trainer.cluster.trainers:
                if (other := trainer.session._channel).process is self.process and other is not self:
                    other.flush()
        if isinstance(message, m.Prepare | m.Filled) and (coming := self._session._preparing):
            self._trainer.cluster.clock.start("slots", self.process, self._prepare(coming))
        self._trainer.cluster.referee.observe(self.process)
        if isinstance(message, m.Reserve) and not self._agent.ledger.pool.slots.keys() <= slots_before:
            self._trainer.cluster.referee.allocated(self.process)

    def _prepare(self, coming):
        yield 20 * self._trainer.cluster.rng.random()
        slots_before = set(self._agent.ledger.pool.slots)
        self._session.prepare(coming)
        self._trainer.cluster.seen["prepared slots"] += self._agent.ledger.pool.slots.keys() != slots_before

    def _detach(self):
        with self._agent.change():
            self._agent.detach(self._session, clean=self._clean)
        self._session._base = None  # A real session is freed here, and with it its base.

    def _speak(self):
        changed = (self._agent.changed,)
        while not self.up.closed:
            self.flush()
            yield changed

    def _hear(self, news):
        message, self._descriptors = news
        self._trainer.session._hear(message)
        self._descriptors = []
        if isinstance(message, m.Update):
            self._trainer.cluster.referee.heard(self._trainer, message.statuses)


class _SimulatedSession(AgentSession):
    def __init__(self, trainer):
        self._trainer = trainer
        new_lock = partial(ConditionDouble, trainer.cluster.clock)
        super().__init__(Sink(), None, 0, new_lock(), new_lock)
        self._attach()

    def _connect(self):
        return _Connection(self._trainer)

    def _replay(self, connection):
        pid = super()._replay(connection)
        connection.is_open = True
        return pid

    def _map(self, region):
        return region

    def _hear(self, message):
        bases = self._channel.take_descriptors() if isinstance(message, m.Bases) else []
        super()._hear(message)
        self._bases = bases or self._bases

    def _call(self, request, kind):
        """The trainer's thread sends it, and waits, in `answer`."""
        self._request = request

    def answer(self):
        self._reply, restarts = None, None
        while self._reply is None:
            if restarts != self.restarts:
                restarts = self.restarts
                self._send(self._request)
            yield (self.changed,)
        if isinstance(self._reply, m.Failure):
            raise self._reply.error()


class Trainer:
    def __init__(self, cluster, machine, rank, launch):
        self.cluster, self.machine, self.rank, self.launch = cluster, machine, rank, launch
        self.alive, self.state, self._region = True, "training", None
        self._base = None
        self._best = cluster.marks and BestSteps(
            cluster.root, cluster.marks.best, lambda _, read, *a: read(*a)
        )
        self.session = _SimulatedSession(self)
        self._changed = (self.session.changed,)
        launch.trainers.append(self)
        cluster.trainers.append(self)
        cluster.clock.start(f"rank {rank}", self, self._live())

    def kill(self, state="killed"):
        if self.alive:
            self.alive, self.state = False, state
            if self._region:
                self._region.writer = None
            self.session._channel.close()
            self.cluster.trainers.remove(self)
            self.cluster.changed.notify_all()

    def _live(self):
        while True:
            try:
                yield from self._train(self.launch)
            except Fenced:
                self.cluster.seen["fenced"] += 1
                yield 100 * self.cluster.rng.random()
                return self.kill("fenced")
            except _Interrupted:
                for tracked in self.session.steps.values():
                    tracked.abandoned = "a new job began"
                self.launch, self.state = self.launch.next, "training"
                if self not in self.launch.trainers:
                    return self.kill()
                self.rank = self.launch.trainers.index(self)
            else:
                self.session.tell(m.Leave())
                return self.kill("closed")

    def _train(self, launch):
        cluster, session, job = self.cluster, self.session, launch.job
        is_late = "late_slots" in cluster.features  # Without, it asks for slots as an earlier release does.
        if cluster.adopts and not session.regions:
            session.adopt(cluster.slots, slot_bytes_for(_SMALL.image_bytes), None)
            yield from session.answer()
            cluster.seen["adopted slots"] += bool(session.regions)
            yield 50 * cluster.rng.random()  # Its first step.
        if is_late and not session.regions and cluster.rng.random() < 0.5:
            session.prepare(cluster.slots, slot_bytes_for(_SMALL.image_bytes), None)
            yield 50 * cluster.rng.random()
        while True:
            try:
                cluster.root.claim(job.claim)
                break
            except StorageError:
                yield BACK_OFF_TICKS
        whole = Roster(job.nodes, job.secret)
        roster = whole.abridged(job.settings).get(self.machine.name, whole)
        cluster.seen["told only of its neighbours"] += bool(roster.left_out)
        session.begin(roster.job(job.claim, job.generation, job.settings, job.inherited), self.rank)
        yield from session.answer()
        session.error = None
        step, reserved, has_had_all = launch.first_step, None, False
        while cluster.has_step(launch, step):
            geometry = _LARGE if launch.grows_at and step >= launch.grows_at else _SMALL
            if geometry is not reserved or len(session.regions) < cluster.slots:
                nbytes, hurried = slot_bytes_for(geometry.image_bytes), is_late and not has_had_all
                grows = is_late or cluster.slots == 1
                session._call(m.Reserve(cluster.slots, nbytes, grows=grows, hurried=hurried), m.Slots)
                yield from session.answer()
                cluster.seen["began with some of its slots"] += len(session.regions) < cluster.slots
                reserved, has_had_all = geometry, len(session.regions) >= cluster.slots
            if step > launch.first_step + _QUICK_STEPS:
                yield 500
            world, shared = len(launch.trainers), "parts" in cluster.features
            snapshot, outline = SnapshotId(*job.term, step), step // _STEPS_PER_BASE * shared
            receipt = Receipt(
                job.claim.run, snapshot, self.rank, world, geometry, 1, 0, outline, 0, parts=(_BASE,) * shared
            )
            if cluster.marks:
                receipt = cluster.marks.put_on(receipt)
            if shared:
                yield from self._keep_base(base_of(receipt))
            yield from self._take_slot()
            yield from self._save(job, receipt)
            step += 1
        if launch.stays:
            yield from self._drain(m.TIERS)
            self.state = "drained"
            cluster.changed.notify_all()
            yield from self._until(lambda: False)
        if cluster.hurries:
            session.hurry(step - 1)
        yield from self._drain(("memory",))
        if complete := [
            s for s, t in session.steps.items() if "memory" in t.status.complete and not t.abandoned
        ]:
            session.learn(
                m.SnapshotStatus(max(complete), frozenset(cluster.durable), final=not cluster.hurries)
            )
            cluster.referee.closed_at(max(complete), cluster.hurries)
        yield from self._drain(m.TIERS)

    def _keep_base(self, content):
        """Its own, or one that the agent has from an earlier trainer, or else a new one."""
        for fresh in (False, True):
            if self._base and self._base.view == content:
                return
            self.session._call(m.WantBase(_BASE.nbytes, fresh), m.Bases)
            yield from self.session.answer()
            offered, self.session._bases = self.session._bases, []
            if fresh:
                offered[0].view[:] = content
            self._base = next((region for region in offered if region.view == content), None)
            self.cluster.seen["base found again"] += bool(self._base and not fresh)

    def _take_slot(self):
        if (self.cluster.slots == 1 or "guests" in self.cluster.features) and self.session.granted is None:
            self.session.want_slot()
        return self._until(lambda: self.session.granted is not None)

    def _save(self, job, receipt):
        cluster, session, snapshot = self.cluster, self.session, receipt.snapshot
        session.forget_settled()
        bound = cluster.options.bound(snapshot.step, durable=False).union(m.TIERS[: 1 + bool(job.peers)])
        scheduled = cluster.options.scheduled(snapshot.step, durable=False)
        wins = receipt.best and self._best.wins(snapshot, receipt.metrics)
        bound |= {"remote"} if wins else set()
        tracked, slot = session.track(m.SnapshotStatus(snapshot, bound, scheduled=scheduled)), session.granted
        if wins:
            self._best.sent(receipt.metrics, tracked)
        region = self._region = session.regions[slot]
        if region.writer:
            raise Violation(f"rank {self.rank} was granted a slot that another process is writing")
        cluster.referee.overwriting(self.machine, region)
        region.content, region.writer = None, self
        yield
        region.writer = self._region = None
        if cluster.drops_next_copy:
            cluster.drops_next_copy = False
            cluster.referee.dropped.add(snapshot)
            return session.fill(tracked, None, "its copy failed")
        region.content = receipt
        cluster.referee.saved(self.machine, receipt, job)
        session.fill(tracked, m.HeldPiece(receipt, b"", slot, self._base and self._base.id), base=self._base)

    def _drain(self, tiers):
        steps = self.session.steps.values()
        return self._until(lambda: all(t.abandoned or t.status.pending.isdisjoint(tiers) for t in steps))

    def _until(self, ready):
        while True:
            if self.launch.next:
                raise _Interrupted
            if self.session.error and self.state != "drained":
                raise self.session.error
            if ready():
                return
            yield self._changed
