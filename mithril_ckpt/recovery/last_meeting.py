"""Where the replicas that hold the committed step meet to save it, once the group's store is lost.

That is the first one's hub. Nothing happens unless every rank of all of them comes, so a replica that alone
is cut off from the store cannot save behind the backs of those that train on.

They meet twice. Their monitors come at once and take the newest view that any has seen, so that a step whose
commit reached only some counts for all. Their training threads come when they have applied that step.
"""

import time
from collections.abc import Callable
from typing import cast

import torch.distributed as dist

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import CheckpointError, Timeout
from mithril_ckpt.format.tree import digest
from mithril_ckpt.recovery import store
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.rules import record
from mithril_ckpt.recovery.rules.membership import View
from mithril_ckpt.recovery.rules.progress import RankId
from mithril_ckpt.world import sigterm

_CONNECT_S = 2.0
_AFTER_SIGTERM_S = 5.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.5


class LastMeeting:
    """Owns the connection to that hub. A monitor's thread calls `attend`, then the training one `save`."""

    def __init__(self, me: RankId, patience_s: float, given_up: Callable[[], bool]) -> None:
        self._me, self._patience_s, self._given_up = me, patience_s, given_up

    def attend(self, address: str, view: View, watch_address: bytes) -> View:
        self.keys = GroupKeys(store.connect(address, _CONNECT_S), view.attempt)
        self.keys.publish(self._me, "watch", watch_address)
        donors = [seat.name for seat in view.seats if seat.synced]
        # Those who differ on who holds the step do not meet.
        room = self._room = self.keys.scope(f"last/{digest(repr(donors).encode())}")
        self._ranks = len(donors) * view.policy.ranks
        newest = room.peek("version") or b""
        while not newest or int(newest) < view.version:
            room.set(f"view/{view.version}", record.encode_whole(view))
            newest = room.compare_set("version", newest, str(view.version))
        self._await_all("came", self._patience_s)
        if (version := int(room.get("version"))) != view.version:
            view = record.decode_whole(room.get(f"view/{version}"))
        self.view = view
        return view

    def save(self, ckpt: Checkpointer, state: State, step: int, checksum: int | None, wait_s: float) -> None:
        """Make `step` durable, if all hold it alike."""
        view, room, seat = self.view, self._room, self.view.seat_of(self._me[0])
        own = f"{step} {checksum}".encode()
        if step != view.step or room.compare_set(f"held/{self._me[1]}", "", own) != own:
            room.set("differ", "")
        self._await_all("ready", max(wait_s, self._patience_s))
        if seat is None or room.check(["differ"]):
            raise CheckpointError("the replicas' parameters or optimizer state differ")
        given = cast(dist.Store, self.keys.scope("ckpt"))
        claim = (world := world_of(ckpt)).replicas_claim()
        ckpt.join(given, replica=seat.replica, members=view.donors, generation=view.generation + 1)
        world.go_on_under(claim)
        world.note_ending(early=True)
        ckpt.save(step, state, durable=True).wait("remote")

    def close(self) -> None:
        self.keys.close()

    def _await_all(self, key: str, patience_s: float) -> None:
        here, waited_s, pause_s = self._room.add(key, 1), 0.0, _FIRST_PAUSE_S
        while here < self._ranks:
            if waited_s > (_AFTER_SIGTERM_S if sigterm.received() else patience_s) or self._given_up():
                raise Timeout(f"only {here} of {self._ranks} ranks came to save it")
            time.sleep(pause_s)
            waited_s, pause_s = waited_s + pause_s, min(_LONGEST_PAUSE_S, 1.5 * pause_s)
            here = self._room.add(key, 0)
