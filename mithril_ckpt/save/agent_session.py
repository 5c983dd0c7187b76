"""A trainer's session with its agent. If the agent dies, this starts another and hands everything back."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import Self, TypeVar

from mithril_ckpt.errors import CheckpointError, Fenced, OutOfMemory, SnapshotDropped, Timeout
from mithril_ckpt.format.marks import fault_of
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.save.interrupts import interruptible_condition, uninterrupted
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.shared_memory import Region, map_once
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.agent_start import await_sidecar, connect_or_start
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.local_agents import (
    Address,
    await_exit,
    linger_s,
    metrics_address,
    trainers_start_agents,
)
from mithril_ckpt.wire.snapshot_status import StatusTable, merge

M = TypeVar("M", bound=m.Message)
_START_ATTEMPTS = 5
_START_TIMEOUT_S = 60.0
_EXIT_TIMEOUT_S = 30.0
_DEATHS_IN_A_ROW = 8
_LONG_LIFE_S = 300.0


class Tracked:
    """One saved step. Its handle keeps this, so its status stays known after the session forgets it."""

    def __init__(self, status: m.SnapshotStatus, abandoned: str) -> None:
        self.status = status
        self.held: m.HeldPiece | None = None
        self.base: Region | None = None  # With its declared part, while it is in its slot.
        self.abandoned = abandoned  # Why this process no longer expects to hear of it.
        # For `Alerts` alone: it has been counted as complete or dropped; its loss was warned of, or raised.
        self.counted = self.warned = self.raised = False

    @property
    def awaited(self) -> m.Tiers:
        """The tiers from which news of it is still to come."""
        return frozenset() if self.abandoned else self.status.pending


class AgentSession:
    """Owns the connection, the mapped slots, and all that the agent has said of this trainer's steps.

    Only its own methods and its listening thread change it. Any thread may read what the agent has said
    under `changed`, which is notified of each change.
    """

    def __init__(
        self,
        address: Address,
        local_dir: str | None,
        timeout_s: float,
        changed: threading.Condition,
        new_lock: Callable[[], AbstractContextManager[object]] = threading.Lock,
        member: m.Member | None = None,
    ) -> None:
        """Use `open`. The simulation calls this, with locks of its own and no thread."""
        self.address, self._local_dir, self._timeout_s = address, local_dir, timeout_s
        self._starts_agents, self._member = trainers_start_agents(), member
        self._agent_adopts, self.ability = False, 1
        self.changed = changed
        self.regions: dict[int, Region] = {}
        self.prepared: dict[int, Region] = {}  # Mapped ahead of need. None of them is ours yet.
        self.reserved = False  # Whether `regions` are the slots that this job last asked for.
        self.granted: int | None = None  # The slot to write next.
        self.blocker: tuple[SnapshotId, m.TierName] | None = None  # Why none is granted.
        self.health = m.JobHealth()
        self.steps: dict[SnapshotId, Tracked] = {}  # In a slot, or still on the way to some tier.
        self.error: CheckpointError | None = None
        self.restarts = 0
        self.detached = False  # No more news will come.
        self._abandoned = ""  # Why none of this job's steps can be completed.
        self._statuses = StatusTable()
        # What a new agent must be told again.
        self._listens: list[m.Listen] = []
        self._begin: tuple[m.JobSpec, int] | None = None
        self._last: m.StatusChanged | None = None  # The step at which the job stops.
        self._kept: list[SnapshotId] | None = None  # None while the slots are not this job's.
        self._wants_slot = False
        self._bases: list[Region] = []  # They came with the last reply.
        self._reply: m.Message | None = None
        self._asked: tuple[m.Message, int] | None = None  # The last request, and `restarts` at the time.
        self._ended = False  # If the connection breaks now, no other agent is started.
        self._dead = False  # No reply will come.
        self._deaths = 0  # In a row, of agents that were all `_stuck_at` the same work.
        self._stuck_at: object = None
        self._attached_s, self._log_bytes, self._deaths_log_bytes = 0.0, 0, 0
        # Held while sending and while replaying, so a message goes to the new agent or is in the replay.
        self._sending = new_lock()
        self._calling = new_lock()
        self._channel: Channel
        self._pid: int
        self._listener: threading.Thread

    @classmethod
    def open(
        cls, address: Address, local_dir: str | None, timeout_s: float, member: m.Member | None = None
    ) -> Self:
        linger_s(), metrics_address()  # The agent could only log a bad value.
        session = cls(address, local_dir, timeout_s, interruptible_condition(), member=member)
        session._attach()
        session._listener = background("mithril session", session._listen_for_news)
        return session

    # Requests.

    def listen(self, host: str, secret: str, *, for_readers: bool = False) -> int:
        while True:
            restarts = self.restarts
            port = self._call(m.Listen(host, 0, secret, for_readers), m.Listening).port
            with self._sending:
                if restarts == self.restarts:
                    if (again := m.Listen(host, port, secret, for_readers)) not in self._listens:
                        self._listens.append(again)
                    return port

    def ping(self) -> None:
        """Returns once a running agent has handled everything sent so far."""
        self._call(m.Ping(), m.Done)

    def begin(self, job: m.JobSpec, rank: int) -> None:
        with self.changed:
            if self._begin and self._begin[0].claim.run != job.claim.run:
                self._statuses = StatusTable()
                self.steps.clear()
            self._begin, self.blocker, self.health = (job, rank), None, m.JobHealth()
            self._kept, self._last, self.reserved = None, None, False
        self._call(m.Begin(job, rank), m.Done)
        with self.changed:
            if not self._dead:
                self.error = None

    def end_job(self, reason: str) -> None:
        """The next save starts another job. The agents still store what this one owes."""
        self.abandon(reason)
        self._abandoned = ""

    def abandon(self, reason: str) -> None:
        """From any thread: this job's unfinished steps will never be acknowledged, so stop waiting."""
        with self.changed:
            self._abandoned = reason
            for tracked in self.steps.values():
                tracked.abandoned = tracked.abandoned or reason
            self.changed.notify_all()

    def check_not_abandoned(self) -> bool:
        """Raises, or returns False, so that it can stand in the condition of a wait."""
        if self._abandoned:
            raise SnapshotDropped(f"no step can be completed: {self._abandoned}. Join a new generation.")
        return False

    def reserve(self, count: int, nbytes: int, numa_node: int | None, *, hurried: bool = False) -> None:
        """If `hurried`, some may be missing. Then `reserved` stays false, and the next save asks again."""
        self.reserved = False
        self._call(m.Reserve(count, nbytes, numa_node, grows=True, hurried=hurried), m.Slots)
        self.reserved = len(self.regions) >= count

    def prepare(self, count: int, nbytes: int, numa_node: int | None) -> None:
        """Have the agent find or make slots, and map them when they come. It waits for neither."""
        if self.ability >= m.PREPARES:
            self.tell(m.Prepare(m.Reserve(count, nbytes, numa_node)))

    def adopt(self, count: int, nbytes: int, numa_node: int | None) -> None:
        """Map slots that an earlier trainer left, if there are any. Only `reserve` makes them ours."""
        if self._agent_adopts:
            self._call(m.Adopt(m.Reserve(count, nbytes, numa_node)), m.Slots)

    def unmap_prepared(self) -> None:
        self.prepared = {}

    def unmap_slots(self) -> None:
        with self.changed:
            self.regions, self.reserved = {}, False

    def want_slot(self) -> None:
        """The agent holds a slot back until then if it is the only one, or if guests are reading it."""
        with uninterrupted(), self._sending:
            self._wants_slot = True
            self._send(m.WantSlot())

    def bases(self, nbytes: int, *, fresh: bool, numa_node: int | None = None) -> list[Region]:
        """One new region for a declared part, or the agent's parts of that size, which must only be read."""
        count = self._call(m.WantBase(nbytes, fresh, numa_node), m.Bases).count
        regions, self._bases = self._bases, []
        if len(regions) != count:
            raise CheckpointError("memory from the agent was lost on the way here: raise `ulimit -n`")
        return regions

    def track(self, status: m.SnapshotStatus) -> Tracked:
        with self.changed:
            known = merge(status, self._statuses[status.snapshot])
            tracked = self.steps[status.snapshot] = Tracked(known, self._abandoned)
        return tracked

    def latest(self, complete_in: m.TierName | None = None) -> Tracked | None:
        with self.changed:
            steps = [s for s, t in self.steps.items() if not complete_in or complete_in in t.status.complete]
            return self.steps[max(steps)] if steps else None

    def forget_settled(self) -> None:
        """Forget the steps that are in no slot, and on the way to no tier.

        Not the newest complete one: the next may bind it for the root, so a new agent must hear of it.
        """
        with self.changed:
            newest = self.latest("memory")
            for snapshot, tracked in list(self.steps.items()):
                may_be_bound = tracked is newest and not tracked.abandoned
                if not (tracked.awaited or may_be_bound or (tracked.held and tracked.held.slot)):
                    del self.steps[snapshot]

    def fill(
        self, tracked: Tracked, held: m.HeldPiece | None, dropped: str = "", base: Region | None = None
    ) -> None:
        """Hand the granted slot back, with the step in it or with the reason why not."""
        with self._sending:
            with self.changed:
                failed, fault = frozenset(m.TIERS if dropped else ()), fault_of(held.receipt) if held else ""
                news = m.SnapshotStatus(
                    tracked.status.snapshot, failed=failed, reason=dropped, not_finite=fault
                )
                self._learn(merge(tracked.status, news) if dropped or fault else tracked.status)
                tracked.held, tracked.base, self.granted, self._wants_slot = held, base, None, False
                self.changed.notify_all()
            self._send(m.Filled(tracked.status, held), [base.fd] if base else [])

    def learn(self, status: m.SnapshotStatus) -> None:
        with uninterrupted(), self._sending:
            with self.changed:
                self._learn(status)
            self._send(m.StatusChanged(status))

    def hurry(self, step: int) -> None:
        """The job stops at this step, and may not have long: store the newest steps first."""
        with uninterrupted(), self._sending:
            if self._begin and not self._last:
                self._last = m.StatusChanged(
                    m.SnapshotStatus(SnapshotId(*self._begin[0].term, step)), last=True
                )
                self._send(self._last)

    def tell(self, message: m.Message) -> None:
        with uninterrupted(), self._sending:
            self._send(message)

    def leave(self, *, rescue: bool) -> None:
        """Close cleanly. If this was the agent's last trainer, it is gone on return."""
        try:
            if self._call(m.Leave(rescue), m.Left).exiting:
                with suppress(OSError):
                    await_exit(self._pid, timeout_s=_EXIT_TIMEOUT_S)
        finally:
            self.detach()

    def detach(self) -> None:
        """Leave the agent as a crash would, and end all waits for its news."""
        try:
            with self._sending:
                self._ended = True
                self._channel.interrupt()
            self._listener.join()
            self._channel.close()
        finally:
            with self.changed:
                self.regions, self.prepared, self.detached = {}, {}, True
                for tracked in self.steps.values():
                    tracked.base = None
                self.changed.notify_all()

    @property
    def _patience_s(self) -> float:
        return max(self._timeout_s, _START_TIMEOUT_S)

    def _send(self, message: m.Message, descriptors: Sequence[int] = ()) -> None:
        try:
            self._channel.send(message, descriptors)
        except OSError:
            self._channel.interrupt()  # Half a frame may have gone out. The listener reconnects.

    def _call(self, request: m.Message, kind: type[M]) -> M:
        with self._calling:
            if self._asked:  # Ctrl-C cut the last call short. Its reply must not be taken for this one's.
                self._await_reply(*self._asked)
            reply = None
            while reply is None:
                with uninterrupted(), self._sending:
                    self._reply, self._asked = None, (request, self.restarts)
                    self._send(request)
                reply = self._await_reply(*self._asked)
        if isinstance(reply, m.Failure):
            raise reply.error()
        assert isinstance(reply, kind)
        return reply

    def _await_reply(self, request: m.Message, restarts: int) -> m.Message | None:
        """None if the agent was replaced first."""
        patience_s = self._patience_s
        with self.changed:
            while self._reply is None and self.restarts == restarts:
                if self._dead:
                    raise self.error or CheckpointError("the checkpointer is closed")
                if not self.changed.wait(patience_s):
                    # A late reply would be taken for the next request's.
                    self._ended, self._dead = True, True
                    self.error = Timeout(
                        f"the agent (pid {self._pid}) did not answer {type(request).__name__} in "
                        f"{patience_s:g} s. Check that it is not stopped, then open a new Checkpointer."
                    )
                    self._channel.interrupt()
            return self._reply

    # The listening thread.

    def _listen_for_news(self) -> None:
        try:
            while not self._ended:
                try:
                    self._channel.readable(None)  # The socket's timeout is for sends only.
                    self._hear(self._channel.receive())
                except OSError:
                    if not self._ended:
                        self._replace_agent()
        except CheckpointError as error:
            self.error = error
        finally:
            with self.changed:
                self._dead = True
                self.changed.notify_all()

    def _hear(self, message: m.Message) -> None:
        if isinstance(message, m.Bases):  # Not faulted in: most turn out to differ in their first bytes.
            self._bases = list(map(Region, self._channel.take_descriptors()))
        if isinstance(message, m.Prepared):
            with suppress(OutOfMemory):  # They may never be needed.
                self.prepared = self.prepared | {
                    r.id: r for r in map(self._map, self._channel.take_descriptors())
                }
            return
        regions = [self._map(descriptor) for descriptor in self._channel.take_descriptors()]
        with self.changed:
            if isinstance(message, m.Update):
                self._update(message)
            else:
                if isinstance(message, m.Slots):
                    if len(regions) != len(message.slots):
                        raise CheckpointError("slots were lost on the way here: raise `ulimit -n`")
                    self.regions, self.granted = dict(zip(message.slots, regions, strict=True)), None
                    self._kept, self.prepared = message.kept, {}
                    self._forget_slots({*self.regions})
                self._ended = self._ended or isinstance(message, m.Left)
                self._reply = message
            self.changed.notify_all()

    def _map(self, descriptor: int) -> Region:
        return map_once(descriptor, self.prepared | self.regions, populate=True)

    def _update(self, update: m.Update) -> None:
        for status in update.statuses:
            self._learn(status)
        if update.granted is not None:
            self.granted = update.granted
            self._forget_slots(self.regions.keys() - {update.granted})
        if update.fenced:
            self._forget_slots(set())  # Another trainer may have them by now.
        self.health, self.blocker = update.health, update.blocker
        self.error = Fenced(update.fenced) if update.fenced else None

    def _learn(self, status: m.SnapshotStatus) -> None:
        known = self._statuses.merge(status)
        if tracked := self.steps.get(status.snapshot):
            tracked.status = merge(tracked.status, known)

    def _forget_slots(self, intact: set[int]) -> None:
        for tracked in self.steps.values():
            if tracked.held and tracked.held.slot not in intact:
                tracked.held, tracked.base = m.HeldPiece(tracked.held.receipt, b"", None), None

    def _attach(self, *, restart: bool = False) -> None:
        """Connect to an agent, and bring it up to date."""
        for attempt in range(_START_ATTEMPTS):
            self._attached_s, self._log_bytes = time.monotonic(), self.address.log_bytes()
            try:
                with ExitStack() as failing:
                    channel = failing.enter_context(closing(self._connect()))
                    with self._sending:
                        self._pid, self._channel = self._replay(channel), channel
                        with self.changed:
                            self.restarts += restart
                            self.changed.notify_all()
                    failing.pop_all()
                return
            except CheckpointError:
                raise
            except OSError as error:
                cause = self.address.log_tail(self._log_bytes) or error
            time.sleep(0.01 * 3**attempt)
        raise CheckpointError(f"the agent of node {self.address.node} does not start: {cause}")

    def _connect(self) -> Channel:
        if self._starts_agents:
            return connect_or_start(self.address, self._patience_s)
        return await_sidecar(self.address, self._patience_s, self._timeout_s, lambda: self._ended)

    def _replay(self, channel: Channel) -> int:
        attached = channel.call(m.Attach(self._local_dir, self._starts_agents, self._member), m.Attached)
        self._agent_adopts, self.ability, self.prepared = attached.adopts, attached.ability, {}
        for listen in self._listens:
            channel.call(listen, m.Listening)
        if self._begin and not isinstance(self.error, Fenced):
            with self.changed:
                steps = self.steps.values()
                statuses = [*self._statuses, *(tracked.status for tracked in steps if tracked.held)]
                held = [tracked.held for tracked in steps if tracked.held]
                ours = {self.granted, *(piece.slot for piece in held)} if self._kept is None else self.regions
                regions = [region for slot, region in self.regions.items() if slot in ours]
                regions += {tracked.base for tracked in steps if tracked.base}
                begin = m.Begin(*self._begin, statuses, held, self.granted, self._kept)
            channel.send(begin, [region.fd for region in regions])
            try:
                channel.expect(m.Done)
            except Fenced as error:
                self.error = error
            if self._last:
                channel.send(self._last)
            if self._wants_slot:
                channel.send(m.WantSlot())
        elif self._member:
            channel.call(m.Ping(), m.Done)  # News may come from here on.
        return attached.pid

    def _replace_agent(self) -> None:
        with self._sending:
            self._channel.close()
        self._count_death()
        self._attach(restart=True)

    def _count_death(self) -> None:
        """An agent that keeps dying at the same piece of work would hold its trainer up for ever."""
        with self.changed:
            statuses = [tracked.status for tracked in self.steps.values() if not tracked.abandoned]
            unfinished = [(status.snapshot, sorted(status.pending)) for status in statuses if status.pending]
            work = min(unfinished, default=None) or max(
                (status.snapshot for status in statuses), default=None
            )
        in_vain = work == self._stuck_at and time.monotonic() - self._attached_s < _LONG_LIFE_S
        self._deaths, self._stuck_at = self._deaths + 1 if in_vain else 1, work
        if not in_vain:  # Since the first of them, for the last may not have written its error yet.
            self._deaths_log_bytes = self._log_bytes
        if self._deaths >= _DEATHS_IN_A_ROW:
            cause = self.address.log_tail(self._deaths_log_bytes) or (
                "it left no error, so it was killed. Look for the OOM killer in the kernel's log."
            )
            raise CheckpointError(
                f"the agent of node {self.address.node} has died {self._deaths} times in a row without "
                f"getting further. Steps that were stored are intact. The cause: {cause}"
            )
