"""A training process. It makes a `Checkpointer`'s calls on the engine's `AgentSession`, without tensors."""

from dataclasses import dataclass, field
from functools import partial

from mithril_ckpt.agent.trainer_session import TrainerSession
from mithril_ckpt.errors import Fenced, StorageError
from mithril_ckpt.format.pieces import Geometry, Receipt, SnapshotId
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.tiers.shared_memory import slot_bytes_for
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import ProtocolError
from tests.simulation.clock import ConditionDouble, Violation
from tests.simulation.doubles import Sink
from tests.simulation.machines import BACK_OFF_TICKS, Wire

# Later steps take their time, or a job could outrun for ever the incident that would end it.
_QUICK_STEPS = 15
_SMALL, _LARGE = Geometry(4096, 4096, 4096), Geometry(4 << 20, 4096, 4096)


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
        return m.Attached(0, adopts=True, ability=m.ABILITY)

    def send(self, message, descriptors=()):
        if self.is_open:
            return self.up.send(message)
        self._descriptors = descriptors  # A replay, which nothing can overtake.
        self._handle(message)

    def expect(self, kind):
        if isinstance(reply := self._session.news()[0], m.Failure):
            raise reply.error()

    def take_descriptors(self):
        taken, self._descriptors = self._descriptors, []
        return taken

    def close(self):
        self.up.close()

    def flush(self):
        while news := self._session.news():
            self._down.send(news)

    def _handle(self, message):
        if isinstance(message, m.Leave):
            self._clean = True
            return
        try:
            self._session.handle(message)
        except ProtocolError:
            # A fenced trainer tells a new agent nothing, and may yet hand back the slot that it was writing.
            if not isinstance(self._trainer.session.error, Fenced):
                raise
        if isinstance(message, m.Begin):
            self.process.start_job()
            # A fence is taken to be in the socket before the fenced trainer's slots go to another.
            for trainer in self._trainer.cluster.trainers:
                if (other := trainer.session._channel).process is self.process and other is not self:
                    other.flush()
        self._trainer.cluster.referee.observe(self.process)

    def _detach(self):
        with self._agent.change():
            self._agent.detach(self._session, clean=self._clean)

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
        if cluster.adopts and not session.regions:
            session.adopt(cluster.slots, slot_bytes_for(_SMALL.image_bytes), None)
            yield from session.answer()
            cluster.seen["adopted slots"] += bool(session.regions)
            yield 50 * cluster.rng.random()  # Its first step.
        while True:
            try:
                cluster.root.claim(job.claim)
                break
            except StorageError:
                yield BACK_OFF_TICKS
        session.begin(job, self.rank)
        yield from session.answer()
        session.error = None
        step, reserved = launch.first_step, None
        while cluster.has_step(launch, step):
            geometry = _LARGE if launch.grows_at and step >= launch.grows_at else _SMALL
            if geometry is not reserved:
                session.reserve(cluster.slots, slot_bytes_for(geometry.image_bytes), None)
                yield from session.answer()
                reserved = geometry
            if step > launch.first_step + _QUICK_STEPS:
                yield 500
            yield from self._until(lambda: session.granted is not None)
            yield from self._save(job, SnapshotId(*job.term, step), geometry)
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

    def _save(self, job, snapshot, geometry):
        cluster, session = self.cluster, self.session
        session.forget_settled()
        due = frozenset(tier for tier, every in cluster.every.items() if snapshot.step % every == 0)
        tracked = session.track(
            m.SnapshotStatus(snapshot, due.union(m.TIERS[: 1 + bool(job.peers)]), scheduled=due)
        )
        slot, world = session.granted, len(self.launch.trainers)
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
        region.content = Receipt(job.claim.run, snapshot, self.rank, world, geometry, 1, 0, 0, 0)
        cluster.referee.saved(self.machine, region.content, job)
        session.fill(tracked, m.HeldPiece(region.content, b"", slot))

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
