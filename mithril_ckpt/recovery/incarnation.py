"""This rank's part in one launch of a replica: its connections, its way into the group, and its pulse."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.recovery import store
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.hub import HubKeys
from mithril_ckpt.recovery.last_meeting import LastMeeting
from mithril_ckpt.recovery.log_records import report
from mithril_ckpt.recovery.monitor import Monitor
from mithril_ckpt.recovery.neighbours import Neighbours
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupFault, Spare, Stage, View
from mithril_ckpt.recovery.rules.progress import Activity, Pulse
from mithril_ckpt.recovery.rules.record import Records
from mithril_ckpt.recovery.settings import GroupSettings
from mithril_ckpt.wire.messages import SCALES
from mithril_ckpt.world.roster import listen_host

_LINE_BYTES = 512
# An arrival waits to be let in with others: the longer, the more have come before it.
_QUEUE_S_EACH, _LONGEST_QUEUE_S = 0.001, 0.5
_ADMITTER_PATIENCE_S = 5.0


class Incarnation:
    """Owns this rank's name in the group, its connections, and the pulse that shows that it is at work.

    The methods of `Observer` run on the monitor's threads, `mark` on any, and the rest on the training one.
    """

    def __init__(self, ckpt: Checkpointer, settings: GroupSettings, device: torch.device) -> None:
        self._ckpt, self._settings, self._device = ckpt, settings, device
        self._marks, self._activity = 0, Activity.WORKING
        self.timeout_s = max(settings.stuck_after_s, store.LEAST_SILENCE_S)
        self._records, self._attempt = Records(), 0
        self._fallback: bytes | None = None  # The hub at which the survivors of the store would meet.
        self._for_links: GroupKeys | None = None
        self.last_meeting: LastMeeting | None = None
        self.warm = False
        self.keys = self._connect()
        hub = self._meet_own_ranks()
        self.me = (self.name, settings.rank)
        view = hub.read() if hub else self.keys.own(self.keys.read())
        if view.policy != settings.policy:
            raise InvalidArgument(
                f"This process has {settings.policy}, but the group at {settings.store} has {view.policy}. "
                "Give all replicas and spares the same options and ranks, and each job its own store."
            )
        self._own = self._connect()
        self.ckpt_store = self._own.scope("ckpt")
        self.join(None, range(settings.policy.replicas), 0)
        if (node := world_of(ckpt).joined("join").node).ability < SCALES:
            raise InvalidArgument(
                f"A replica group needs a newer agent than the one that an earlier release left running on "
                f"node {node.name}. Send it SIGTERM (see `mithril agents`), so that it stores what it holds, "
                "and start again."
            )
        self.monitor = Monitor(self.me, view, self, settings, self.keys, hub)
        self._neighbours = Neighbours(ckpt, self.me, self.monitor, self.keys, settings.lease_s)
        self.monitor.start(self._connect_to_hub() if settings.rank else self._connect())

    def enrol(self) -> None:
        """Offer this incarnation to the group. Call it when this rank is ready to be restored into."""
        monitor = self.monitor

        def introduce(keys: GroupKeys) -> None:
            keys.publish(self.me, "watch", self._neighbours.address)
            keys.find(self.me, "watch")  # Writes are not acknowledged; a read shows that they have landed.

        if self._settings.rank:
            monitor.beat()
        monitor.call(introduce)
        _broadcast_after_all(b"")
        if self._settings.rank == 0:
            monitor.beat()
            self._sit_out_quarantine()
            self._queue_up()
        monitor.wait(lambda: self._is_in(monitor.view))

    def obey(self, should_stop: Callable[[], bool], objection: Callable[[], str]) -> None:
        """Have the Checkpointer ask the group, and not the store."""
        world = world_of(self._ckpt)

        def is_fenced() -> bool:
            # A rank that wakes from a freeze may save before its monitor has caught up. No step is whole
            # without rank 0's piece, so it alone asks the store.
            view = self.monitor.view
            if self._settings.rank == 0 and not self.monitor.error:
                with self.monitor.unless_store_lost():
                    if world.joined("save").has_recorded_fence():
                        return True
                    view = self._own.own(self._own.read())
            return membership.has_gone_on_without(view, self.name)

        world.obey(is_fenced, should_stop, objection)

    def has_rolled_back(self) -> bool:
        """Whether an earlier attempt of this job has left a step. All ranks of the replica call it."""
        line = b""
        if self._settings.rank == 0:
            epoch = max((step.epoch for step in self._ckpt.steps()), default=0)
            line = b"yes" * (epoch > self.monitor.call(lambda keys: keys.origin(epoch)))
        return bool(_broadcast_after_all(line))

    def open_store(self, scope: str, *, reuse: bool) -> store.GroupStore:
        """For a link, which may block its connection for good. So `reuse` only once the last has ended."""
        self._for_links = keys = (reuse and self._for_links) or self._connect()
        return keys.scope(scope)

    def join(self, replica: int | None, members: Sequence[int], generation: int) -> None:
        # The Checkpointer keeps a store's own timeout and errors, so its calls end as the group's do.
        self._ckpt.join(
            cast(dist.Store, self.ckpt_store), replica=replica, members=members, generation=generation
        )

    def note_first_step(self) -> None:
        if not self.warm:
            self.warm = True
            self.monitor.beat()

    def mark(self) -> None:
        self._marks += 1

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        self._await_device()
        before, self._marks, self._activity = self._activity, self._marks + 1, activity
        try:
            yield
        finally:
            self._marks, self._activity = self._marks + 1, before

    def leave(self, cause: str) -> None:
        """Say so rather than be found out, unless the group has ended or has already noticed."""
        if self.monitor.view.stage is not Stage.ENDED:
            told = self.monitor.accuse(*self.me, cause)
            if not self.ckpt_store.caller.silent:  # One timeout is enough.
                with suppress(CheckpointError):
                    self.monitor.wait_for(told)
        self._neighbours.close()
        self.monitor.close()
        for keys in (self.keys, self._own):
            keys.close()
        if self.last_meeting:
            self.last_meeting.close()

    def pulse(self, beats: int) -> Pulse:
        world = dist.group.WORLD
        collectives = world._get_sequence_number_for_group() if world is not None else 0  # type: ignore[attr-defined]
        return Pulse(beats, self._marks, self._activity, collectives, self.warm)

    def changed(self, old: View, new: View) -> None:
        if old.seats != new.seats and (seat := new.seat_of(self.name)):
            names = set(new.names)
            notifies = self._settings.rank == 0 and self.name == (new.first_donor or new.seats[0].name)
            for gone in old.seats if old.seat_of(self.name) else ():
                if gone.name not in names:
                    world_of(self._ckpt).fence(gone.replica, record=False, notify=notifies)
            if (
                seat.synced
                and (first := new.first_donor)
                and (first != old.first_donor or not self._fallback)
            ):
                self._fallback = self.keys.find((first, 0), "hub")
        self._neighbours.changed(old, new)

    def fenced(self, fault: GroupFault, view: View) -> None:
        who = "an idle spare" if fault.replica is None else f"replica {fault.replica}"
        fields: dict[str, Any] = {"replica": fault.replica, "incarnation": fault.name, "step": view.step}
        message = f"Rank {fault.rank} of {who} {fault.cause}."
        report("detected", message, at=fault.detected_at, rank=fault.rank, cause=fault.cause, **fields)
        report("fenced", f"Fenced {who} ({fault.name}); step {view.step or 0} stands.", **fields)
        if fault.replica is not None:
            self._ckpt.log_fault(
                fault.replica, f"rank {fault.rank} {fault.cause}", at=fault.detected_at or None
            )

    def store_lost(self, view: View) -> View:
        if self._fallback and view.step and (seat := view.seat_of(self.name)) and seat.synced:
            meeting = LastMeeting(self.me, 2 * self.timeout_s, lambda: self.monitor.is_closed)
            with suppress(CheckpointError):
                view = meeting.attend(self._fallback.decode(), view, self._neighbours.address)
                self.last_meeting = meeting
        return view

    def _is_in(self, view: View) -> bool:
        return self.name in view.names or view.stage is Stage.ENDED

    def _queue_up(self) -> None:
        """One of those who wait lets all of them in. It may die first, so in the end anyone may."""
        monitor = self.monitor
        place = monitor.call(lambda keys: keys.queue_up(Spare(self.name, self._settings.wants)))
        pause_s = min(_LONGEST_QUEUE_S, place * _QUEUE_S_EACH)
        overdue_s = time.monotonic() + _ADMITTER_PATIENCE_S + place * _QUEUE_S_EACH
        while True:
            monitor.wait(lambda: self._is_in(monitor.view), pause_s)
            if self._is_in(view := monitor.view):
                return
            if time.monotonic() > overdue_s or monitor.call(partial(GroupKeys.may_admit, view=view)):
                monitor.propose(monitor.call(GroupKeys.admission))
            pause_s = min(_LONGEST_QUEUE_S, 2 * pause_s)

    def _sit_out_quarantine(self) -> None:
        """A group that waits for a replica loses nothing by trying this one."""
        monitor, node = self.monitor, membership.node_of(self.name)
        wait_s = membership.quarantine_s(monitor.view, self.name, time.time())
        if wait_s and monitor.view.stage not in (Stage.GATHER, Stage.ENDED):
            message = f"Node {node} keeps failing, so it stays out for {wait_s:.0f} s unless it is needed."
            report("quarantined", message, node=node, seconds=wait_s)
            monitor.wait(lambda: monitor.view.stage in (Stage.GATHER, Stage.ENDED), wait_s)

    def _await_device(self) -> None:
        """The host runs ahead of a GPU. If that has hung, this rank must be seen stuck, and not waiting."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _connect(self) -> GroupKeys:
        connection = store.connect(self._settings.store, self._settings.spare_timeout_s)
        return GroupKeys(connection, self._attempt, self.timeout_s, self._records)

    def _connect_to_hub(self) -> HubKeys:
        connection = store.connect(self._hub_address, self.timeout_s)
        return HubKeys(connection, self._settings.policy.ranks, self.timeout_s, self._records)

    def _meet_own_ranks(self) -> HubKeys | None:
        """Rank 0 names the incarnation, joins an attempt, and serves the hub with the view in it."""
        keys, ranks, line, hub = self.keys, self._settings.policy.ranks, b"", None
        if self._settings.rank == 0:
            node = (os.environ.get("MITHRIL_NODE") or socket.gethostname())[:100]
            name, view = f"{node}:{os.getpid()}:{secrets.token_hex(4)}", keys.begin(self._settings.policy)
            self._hub_server = store.serve(listen_host(keys.store.raw, one_machine=False))
            address = store.address_of(self._hub_server)
            keys.publish((name, 0), "hub", address.encode())
            line = f"{view.attempt} {address} {name}".encode()
            if ranks > 1 and keys.last:
                hub = HubKeys(self._hub_server, ranks, self.timeout_s, self._records)
                hub.pass_on(keys.last[0], keys.last[2], view.version - 1, view.version)
                hub.read()
                hub.beat(0, self.pulse(0))
        attempt, self._hub_address, self.name = _broadcast_after_all(line).decode().split(" ", 2)
        self._attempt = keys.attempt = int(attempt)
        return self._connect_to_hub() if self._settings.rank else hub


def _broadcast_after_all(line: bytes) -> bytes:
    """Rank 0's line, once every rank of the replica has called this. The others give an empty one."""
    if not dist.is_initialized():
        return line
    device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
    padded = torch.tensor(list(line.ljust(_LINE_BYTES, b"\0")), dtype=torch.uint8, device=device)
    dist.all_reduce(padded)
    return bytes(padded.tolist()).rstrip(b"\0")
