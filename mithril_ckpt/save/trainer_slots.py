"""A trainer's slots: it asks the agent for them, pins them, and waits for its turn at one.

Fresh memory is slow, so as little as possible is allocated while training waits. After a restore the agent
makes the slots during the first step. Failing that, the first save waits for one slot, and the others are
made during the next step. When the state grows, the slots grow in place.
"""

import time
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch.optim import Optimizer

from mithril_ckpt.errors import OutOfMemory
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.alerts import Alerts
from mithril_ckpt.save.waiter import Waiter
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capture
from mithril_ckpt.state.forecast import forecast_bytes
from mithril_ckpt.state.optimizers import parameters_in
from mithril_ckpt.tiers.shared_memory import Region, slot_bytes_for, spare_bytes
from mithril_ckpt.wire.messages import SHARES_PARTS, TierName
from mithril_ckpt.world.world import World

_STALL_WORTH_SAYING_S = 0.02
_MOST_FOR_A_GUESS = 0.5  # Of the free memory. The process may never save, and need that itself.


class TrainerSlots:
    """Owns the slots' pins. It belongs to the training thread."""

    def __init__(
        self, session: AgentSession, world: World, copier: Copier, count: int, waiter: Waiter, alerts: Alerts
    ) -> None:
        self._session, self._world, self._copier, self._count = session, world, copier, count
        self._waiter, self._alerts = waiter, alerts
        self.wait_s = 0.0
        self._pinned: dict[Region, memoryview] = {}
        self._devices: set[torch.device] = set()  # All that the slots have been pinned for.
        self._has_reserved = False  # Until then, any slots are a guess.
        self._has_had_all = False

    def anticipate(self, restored: Sequence[Receipt], optimizers: Sequence[Optimizer]) -> None:
        """After a restore, have slots found or made while the first step runs. A reader has no optimizer."""
        session, place, copier = self._session, self._world.place, self._copier
        if self._has_reserved or session.regions:
            return
        if len(restored) == place.world:
            image_bytes = restored[place.rank].slot_bytes
            if gpus := copier.gpus_in_use():  # Those that the last trainer left can be pinned meanwhile too.
                session.adopt(self._count, slot_bytes_for(image_bytes), copier.numa_node(gpus))
                self._pin(gpus)
        else:
            image_bytes = forecast_bytes(optimizers, place.world)
        if optimizers and image_bytes and not session.regions:
            nbytes, devices = slot_bytes_for(image_bytes), {one.device for one in parameters_in(optimizers)}
            if self._world.ranks_here * self._count * nbytes <= _MOST_FOR_A_GUESS * spare_bytes():
                session.prepare(self._count, nbytes, copier.numa_node(devices))

    def reserve(self, capture: Capture, *, ahead: bool = False) -> None:
        """Have slots that fit this layout, and begin to pin them. `ahead` of need, insist on spare room."""
        session, place, image_bytes = self._session, self._world.place, capture.slot_bytes
        # Room for this rank's share when a replica is lost.
        room_bytes = capture.shared_bytes // (place.replicas - 1) if place.replicas > 1 else 0
        held_bytes = min(
            (region.nbytes for region in (session.regions or session.prepared).values()), default=0
        )
        fits = held_bytes >= max(1, image_bytes + room_bytes * ahead)
        if not (session.reserved and fits):
            is_first, nbytes = not self._has_reserved, slot_bytes_for(image_bytes + room_bytes)
            if fits:
                nbytes = min(nbytes, held_bytes) if is_first else held_bytes
            else:
                session.unmap_prepared()  # The agent may replace them.
            node = self._copier.numa_node(capture.devices)
            hurried = not (ahead or self._has_had_all)
            reserve = partial(session.reserve, self._count, nbytes, node, hurried=hurried)
            try:
                reserve()
            except OutOfMemory:
                if not (session.prepared or (is_first and session.regions)):
                    raise
                session.unmap_prepared()  # They are of the wrong size, or the agent has let go of them.
                if is_first:
                    session.unmap_slots()
                    self._pin(())
                reserve()
            self._has_reserved, self._has_had_all = True, self._has_had_all or session.reserved
            self._pin(capture.devices)
        elif not capture.devices <= self._devices:
            self._pin(capture.devices)

    def take(self) -> int:
        """Wait for the slot to write next."""
        session, started_s = self._session, time.perf_counter()
        session.check_not_abandoned()
        if session.granted is None:
            causes: dict[TierName, bool] = {}  # With whether a step off the schedule was in the way.
            if session.ability >= SHARES_PARTS:
                session.want_slot()

            def blocker() -> tuple[SnapshotId, TierName] | None:
                if session.blocker and session.blocker[1] not in causes:
                    snapshot, tier = session.blocker
                    step = session.steps.get(snapshot)
                    causes[tier] = bool(step and not step.abandoned and tier not in step.status.scheduled)
                return session.blocker

            self._waiter.until(lambda: session.check_not_abandoned() or session.granted is not None, blocker)
            waited_s = time.perf_counter() - started_s
            self.wait_s += waited_s
            for tier in causes if waited_s > _STALL_WORTH_SAYING_S and self._count > 1 else ():
                self._alerts.slow_tier(tier, waited_s, unscheduled=causes[tier])
        assert session.granted is not None
        # If pinning it failed before, that may work by now.
        self._copier.pin(session.regions[session.granted].view, self._devices)
        return session.granted

    def unpin(self) -> None:
        while self._pinned:
            self._copier.unpin(self._pinned.popitem()[1])

    def _pin(self, devices: Iterable[torch.device]) -> None:
        regions = list(self._session.regions.values())
        self._devices.update(devices)
        for region in self._pinned.keys() - regions:
            self._copier.unpin(self._pinned.pop(region))
        for region in regions:
            self._copier.pin(self._pinned.setdefault(region, region.view), self._devices)
