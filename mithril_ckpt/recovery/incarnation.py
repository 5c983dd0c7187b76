"""This rank's part in one launch of a replica: enrolling, watching its neighbours, and being watched."""

import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch
import torch.distributed as dist

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import CheckpointError, InvalidArgument
from mithril_ckpt.recovery import store
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.log_records import report
from mithril_ckpt.recovery.monitor import Monitor
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupFault, Stage, View
from mithril_ckpt.recovery.rules.progress import Activity, Pulse
from mithril_ckpt.recovery.settings import GroupSettings

# Each rank watches the same rank of the next two incarnations in a ring, so the cost is flat in the job's
# size. When more than two neighbours fail together, the ring closes over each and reaches the next.
_NEIGHBOURS = 2
_NAME_BYTES = 512


class Incarnation:
    """Owns this rank's name in the group, its connections, and the pulse that shows that it is at work.

    `pulse`, `changed` and `fenced` run on the monitor's threads, `mark` on any, the rest on the training one.
    """

    def __init__(self, ckpt: Checkpointer, settings: GroupSettings, device: torch.device) -> None:
        self._ckpt, self._settings, self._device = ckpt, settings, device
        self._marks, self._activity = 0, Activity.WORKING
        self._following: list[str] = []
        self.warm = False
        keys = self._connect()
        self.name, self._attempt = self._agree_on_name(keys)
        self.me = (self.name, settings.rank)
        keys.close()
        keys = self._connect(self._attempt)
        view = keys.own(keys.read())
        if view.policy != settings.policy:
            raise InvalidArgument(
                f"This process has {settings.policy}, but the group at {settings.store} has {view.policy}. "
                "Give all replicas and spares the same options and ranks, and each job its own store."
            )
        own = self._connect(self._attempt)
        self.ckpt_store = own.scope("ckpt")
        self.join(None, range(settings.policy.replicas), 0)
        # From the store, not the monitor: a rank that wakes from a freeze may save before that has caught up.
        world = world_of(ckpt)
        world.obey(
            lambda: world.joined("save").has_recorded_fence() or own.has_gone_on_without(self.name), None
        )
        self.monitor = Monitor(self.me, view, self, settings.stuck_after_s)
        self._watch = ckpt.watch(self._lost, lease=settings.lease_s)
        self.monitor.start(keys, self._connect(self._attempt))

    def enrol(self) -> None:
        """Offer this incarnation to the group. Call it when this rank is ready to be restored into."""

        def introduce(keys: GroupKeys) -> None:
            keys.publish(self.me, "watch", self._watch.address)
            keys.beat(self.me, self.pulse(0))
            keys.read()  # Writes are not acknowledged; a read shows that they have landed.

        self.monitor.call(introduce)
        _broadcast_after_all(b"")
        if self._settings.rank == 0:
            self.monitor.propose(lambda view: membership.arrive(view, self.name, self._settings.wants))
        self.monitor.wait(lambda: self.name in (view := self.monitor.view).names or view.stage is Stage.ENDED)

    def has_rolled_back(self) -> bool:
        """Whether an earlier attempt of this job has left a step. All ranks of the replica call it."""
        line = b""
        if self._settings.rank == 0:
            epoch = max((step.epoch for step in self._ckpt.steps()), default=0)
            line = b"yes" * (epoch > self.monitor.call(lambda keys: keys.origin(epoch)))
        return bool(_broadcast_after_all(line))

    def open_store(self, scope: str) -> store.GroupStore:
        return self._connect(self._attempt).scope(scope)

    def join(self, replica: int | None, members: Sequence[int], generation: int) -> None:
        # The Checkpointer keeps a store's own timeout and errors, so its calls end as the group's do.
        self._ckpt.join(
            cast(dist.Store, self.ckpt_store), replica=replica, members=members, generation=generation
        )

    def note_first_step(self) -> None:
        self.warm = True

    def mark(self) -> None:
        self._marks += 1

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        self._catch_up()
        self._marks, self._activity = self._marks + 1, activity
        try:
            yield
        finally:
            self._marks, self._activity = self._marks + 1, Activity.WORKING

    def leave(self, cause: str) -> None:
        """Say so rather than be found out, unless the group has ended or has already noticed."""
        if self.monitor.view.stage is not Stage.ENDED:
            told = self.monitor.accuse(*self.me, cause)
            if not self.ckpt_store.caller.silent:  # One timeout is enough.
                with suppress(CheckpointError):
                    self.monitor.wait_for(told)
        self._watch.close()
        self.monitor.close()
        self.ckpt_store.caller.close()

    def pulse(self, beats: int) -> Pulse:
        world = dist.group.WORLD
        collectives = world._get_sequence_number_for_group() if world is not None else 0  # type: ignore[attr-defined]
        return Pulse(beats, self._marks, self._activity, collectives, self.warm)

    def changed(self, old: View, new: View, keys: GroupKeys) -> None:
        if (old.seats, old.spares, old.stage) == (new.seats, new.spares, new.stage):
            return
        names = new.names
        if old.seat_of(self.name) and new.seat_of(self.name):
            for seat in old.seats:
                if seat.name not in names:
                    world_of(self._ckpt).fence(seat.replica, record=False)
        following = []
        if self.name in names and new.stage is not Stage.ENDED:
            at = names.index(self.name)
            following = (names[at + 1 :] + names[:at])[:_NEIGHBOURS]
        if following != self._following:
            addresses = keys.collect([(name, self._settings.rank) for name in following], "watch")
            self._following = following
            self._watch.follow(dict(zip(following, addresses, strict=True)))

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

    def _catch_up(self) -> None:
        """The host runs ahead of a GPU. If that has hung, this rank must be seen stuck, and not waiting."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _lost(self, name: str, cause: str) -> None:
        self.monitor.accuse(name, self._settings.rank, cause)

    def _connect(self, attempt: int = 0) -> GroupKeys:
        settings = self._settings
        connection = store.connect(settings.store, settings.spare_timeout_s)
        return GroupKeys(connection, attempt, max(settings.stuck_after_s, store.LEAST_SILENCE_S))

    def _agree_on_name(self, keys: GroupKeys) -> tuple[str, int]:
        line = b""
        if self._settings.rank == 0:
            node = (os.environ.get("MITHRIL_NODE") or socket.gethostname())[:100]
            attempt = keys.begin(self._settings.policy).attempt
            line = f"{attempt} {node}:{os.getpid()}:{secrets.token_hex(4)}".encode()
        number, name = _broadcast_after_all(line).decode().split(" ", 1)
        return name, int(number)


def _broadcast_after_all(line: bytes) -> bytes:
    """Rank 0's line, once every rank of the replica has called this. The others give an empty one."""
    if not dist.is_initialized():
        return line
    device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
    padded = torch.tensor(list(line.ljust(_NAME_BYTES, b"\0")), dtype=torch.uint8, device=device)
    dist.all_reduce(padded)
    return bytes(padded.tolist()).rstrip(b"\0")
