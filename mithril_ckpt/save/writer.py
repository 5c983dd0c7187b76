"""Takes a state into a slot and hands it to the agent, step after step."""

import time
import weakref
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from mithril_ckpt.errors import CheckpointError, SnapshotDropped, warn
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.options import Options
from mithril_ckpt.save.agent_session import AgentSession, Tracked
from mithril_ckpt.save.handle import SaveHandle, dropped
from mithril_ckpt.save.interrupts import uninterrupted
from mithril_ckpt.save.optimizer_hooks import StepHooks
from mithril_ckpt.save.pending_snapshot import PendingSnapshot
from mithril_ckpt.save.publisher import Publisher
from mithril_ckpt.save.waiter import Subject, Waiter
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capture
from mithril_ckpt.state.place import Place
from mithril_ckpt.tiers.shared_memory import Region, slot_bytes_for
from mithril_ckpt.wire.messages import TIERS, JobSpec, SnapshotStatus, TierName

_STALL_WORTH_SAYING_S = 0.02
_DROPS_IN_A_ROW = 3
_OVERLAP_PATIENCE_S = 10.0


class Writer:
    def __init__(self, session: AgentSession, copier: Copier, options: Options) -> None:
        self._session, self._copier, self._options = session, copier, options
        self.waiter = Waiter(session, options)
        self.counters: Counter[str] = Counter()
        self.seconds: dict[str, float] = {"slot_wait": 0.0, "copy_wait": 0.0}
        self.job: JobSpec | None = None
        self.last_step = -1
        self.stopping = False  # The job ends before its time, so what it stores off schedule is extra.
        self._sign = partial(Receipt)
        self._interruption = ""
        self._reserved = False
        self._pinned: dict[Region, memoryview] = {}
        self._pinned_for: frozenset[Any] = frozenset()
        self._pending: PendingSnapshot | None = None
        self._hooks = StepHooks(self._guard)
        self._publisher: Publisher | None = None
        self._alone = True
        self._stalled: set[TierName] = set()
        self._drops = 0
        # The newest steps that the local tier has lost, and has completed.
        self._passed_local = self._reached_local = SnapshotId(0, 0, 0)

    def begin(self, job: JobSpec, place: Place, members: tuple[int, ...]) -> None:
        self._session.begin(job, place.rank)
        self.job, self._reserved, self._alone = job, False, place.world == 1
        self._sign = partial(Receipt, run=job.claim.run, rank=place.rank, world=place.world, members=members)

    def end_job(self, reason: str) -> None:
        """The next save starts another job. The agents still store what this one owes."""
        self.land()
        self.interrupt(reason)
        self.job, self._interruption = None, ""

    def interrupt(self, reason: str) -> None:
        """From any thread: this job's unfinished steps will never be acknowledged, so stop waiting."""
        with self._session.changed:
            self._interruption = reason
            for tracked in self._session.steps.values():
                tracked.abandoned = tracked.abandoned or reason
            self._session.changed.notify_all()

    def check_interrupted(self) -> bool:
        if self._interruption:
            raise SnapshotDropped(f"no step can be completed: {self._interruption}. Join a new generation.")
        return False

    def reserve(self, capture: Capture, place: Place, *, ahead: bool = False) -> None:
        """Have slots that fit this layout, faulted in and pinned. `ahead` of need, insist on spare room."""
        session, image_bytes = self._session, capture.geometry.image_bytes
        # Room for this rank's share when a replica is lost.
        room_bytes = capture.shared_bytes // (place.replicas - 1) if place.replicas > 1 else 0
        least_bytes = image_bytes + room_bytes * ahead
        fits = session.regions and all(region.nbytes >= least_bytes for region in session.regions.values())
        if not (self._reserved and fits):
            self._reserved = False
            held_bytes = min((region.nbytes for region in session.regions.values()), default=0)
            nbytes = held_bytes if fits else slot_bytes_for(image_bytes + room_bytes)
            session.reserve(self._options.slots, nbytes, self._copier.numa_node(capture.devices))
            self._reserved = True
            self._pin(capture)
        elif not capture.devices <= self._pinned_for:
            self._pin(capture)

    def save(self, step: int, capture: Capture, *, durable: bool) -> SaveHandle:
        job = self.job
        assert job
        snapshot = SnapshotId(*job.term, step)
        in_ram: set[TierName] = {"memory", "peer"} if job.peers else {"memory"}
        scheduled = self._options.bound(step, durable=durable and not self.stopping)
        status = SnapshotStatus(
            snapshot, self._options.bound(step, durable=durable) | in_ram, scheduled=scheduled
        )
        sign = partial(self._sign, snapshot=snapshot)
        slot = self._take_slot()
        with uninterrupted():
            pending = self._pending = PendingSnapshot(
                self._session, self._copier, capture, slot, status, sign
            )
            self.last_step = step  # Here, so that Ctrl-C cannot leave a step open to a second snapshot.
            pending.tracked.abandoned = self._interruption
            if pending.overlaps:
                self._hooks.attach(capture.optimizers)
                if not self._hooks.cover_every_step(pending.on_device):
                    pending.guard()
                elif not self._alone:
                    self._publisher = self._publisher or Publisher(self._session, self._options.timeout_s)
                    self._publisher.follow(pending)
            else:
                pending.land()
        self.counters["saves"] += 1
        self.counters["bytes_saved"] += capture.geometry.image_bytes
        handle = SaveHandle(pending, self.waiter, self._options)
        self.waiter.handles = [*self.waiter.open_handles(), (weakref.ref(handle), pending.tracked)]
        return handle

    def land(self) -> None:
        if self._pending:
            self._pending.land()
            self._pending = None

    def note_quiet(self) -> None:
        if pending := self._pending:
            pending.note_quiet()

    def land_everywhere(self) -> None:
        """`land`, and give the other ranks a moment to do so. It is no error if they do not."""
        self.land()
        if self._publisher and (latest := self.latest()):
            with self._session.changed:
                self._session.changed.wait_for(
                    lambda: latest.abandoned or "memory" not in latest.status.pending,
                    min(_OVERLAP_PATIENCE_S, self._options.timeout_s),
                )

    def review(self) -> None:
        """Say which steps were lost, and forget those that need nothing more."""
        losses = []
        with self._session.changed:
            for snapshot, tracked in list(self._session.steps.items()):
                status = tracked.status
                if not tracked.counted and "memory" in status.complete | status.failed:
                    tracked.counted = True
                    self._drops = 0 if "memory" in status.complete else self._drops + 1
                    self.counters["dropped"] += "memory" not in status.complete
                lost = [tier for tier in TIERS if tier in (status.failed & status.bound) - status.complete]
                unplanned = [tier for tier in lost if tier != "peer" and tier not in self._options.timed]
                if unplanned and not tracked.reported and not tracked.warned:
                    tracked.warned = True
                    # A full disk is passed by step after step, and the first of those speaks for all.
                    if unplanned != ["local"] or self._passed_local <= self._reached_local:
                        losses.append(dropped(tracked, unplanned[0]))
                    if unplanned == ["local"]:
                        self._passed_local = max(self._passed_local, snapshot)
                if "local" in status.complete:
                    self._reached_local = max(self._reached_local, snapshot)
                if (tracked.abandoned or not status.pending) and not (tracked.held and tracked.held.slot):
                    del self._session.steps[snapshot]
        if self._drops >= _DROPS_IN_A_ROW and losses:
            self._drops = 0
            raise SnapshotDropped(f"{_DROPS_IN_A_ROW} steps in a row were lost. The last: {losses[-1]}")
        for loss in losses:
            warn(str(loss))

    def latest(self) -> Tracked | None:
        with self._session.changed:
            return max(
                self._session.steps.values(), key=lambda tracked: tracked.status.snapshot, default=None
            )

    def drain(self, tiers: tuple[TierName, ...] = TIERS) -> None:
        """Wait until every step is in those of these tiers that it is bound for, or never will be."""
        self.land()

        def oldest() -> tuple[SnapshotId, TierName] | None:
            steps = [tracked.status for tracked in self._session.steps.values() if not tracked.abandoned]
            return next(((f.snapshot, tier) for tier in tiers for f in steps if tier in f.pending), None)

        self.waiter.until(lambda: oldest() is None, oldest)

    def make_durable(self, *, closing: bool = False) -> Tracked | None:
        """Send the newest complete step to every tier, and wait. No rank can have freed its slot yet."""
        self.drain(("memory",))
        with self._session.changed:
            complete = [
                tracked for tracked in self._session.steps.values() if "memory" in tracked.status.complete
            ]
        newest = max(complete, key=lambda tracked: tracked.status.snapshot, default=None)
        if newest and not newest.abandoned:
            final = closing and not self.stopping
            self._session.learn(SnapshotStatus(newest.status.snapshot, self._options.durable, final=final))
        self.drain()
        return newest

    def close(self, *, elsewhere: bool = False) -> None:
        """Let go of the state. `elsewhere` is for a thread other than the one that trains."""
        try:
            if elsewhere and self._pending:
                self._pending.land_from_elsewhere(self._options.timeout_s)
            self.land()
            if self._publisher:
                self._publisher.close()
            if elsewhere:
                with suppress(CheckpointError):
                    self._session.ping()  # The next Checkpointer asks on another connection.
        finally:
            if elsewhere:
                self._hooks.abandon()
            self._hooks.attach([])
            while self._pinned:
                self._copier.unpin(self._pinned.popitem()[1])

    def awaited_by_handle(self) -> Subject:
        """A step that some handle could still wait for, and its tier."""
        statuses = (tracked.status for _, tracked in self.waiter.open_handles())
        return next(((f.snapshot, tier) for f in statuses for tier in TIERS if tier in f.pending), None)

    def serve_handles(self) -> None:
        with suppress(CheckpointError):
            self.waiter.until(lambda: not self.awaited_by_handle(), self.awaited_by_handle)

    def hang_up(self) -> None:
        """Leave the agent as a crash would, and end the waits of all handles."""
        try:
            self._session.detach()
        finally:
            with self._session.changed:
                self.waiter.hung_up = True
                self._session.changed.notify_all()

    def _take_slot(self) -> int:
        session, started_s = self._session, time.perf_counter()
        self.check_interrupted()
        if session.granted is None:
            causes: list[TierName] = []

            def blocker() -> tuple[SnapshotId, TierName] | None:
                if session.blocker and session.blocker[1] not in causes:
                    causes.append(session.blocker[1])
                return session.blocker

            self.waiter.until(lambda: self.check_interrupted() or session.granted is not None, blocker)
            waited_s = time.perf_counter() - started_s
            self.seconds["slot_wait"] += waited_s
            for tier in causes:
                if (
                    tier in self._options.every
                    and waited_s > _STALL_WORTH_SAYING_S
                    and tier not in self._stalled
                ):
                    self._stalled.add(tier)
                    warn(
                        f"save() waited {waited_s:.2f} s because the {tier} tier is slower than "
                        f"{tier}_every={self._options.every[tier]} asks. Raise {tier}_every, or make it a "
                        "timedelta, which never stalls training but needs slots=3 or more"
                        f"{' and no keep_every' if tier == 'remote' else ''}. This is said once."
                    )
        assert session.granted is not None
        return session.granted

    def _pin(self, capture: Capture) -> None:
        regions = list(self._session.regions.values())
        new_devices = not capture.devices <= self._pinned_for
        for region in [region for region in self._pinned if new_devices or region not in regions]:
            self._copier.unpin(self._pinned.pop(region))
        self._pinned_for |= frozenset(capture.devices)
        for region in regions:
            if region not in self._pinned:
                self._copier.pin(region.view, self._pinned_for)
                self._pinned[region] = region.view

    def _guard(self) -> None:
        if pending := self._pending:
            started_s = time.perf_counter()
            pending.guard()
            self.seconds["copy_wait"] += time.perf_counter() - started_s
