"""Watching other incarnations, and serving on the jury when one has gone silent (rules/silence.py)."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.monitor import Monitor
from mithril_ckpt.recovery.rules import silence
from mithril_ckpt.recovery.rules.membership import GroupFault, Inquiry, Stage, View
from mithril_ckpt.recovery.rules.progress import RankId
from mithril_ckpt.threads import background
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Node
from mithril_ckpt.world.watch import Silence, node_at

# Each rank watches the same rank of the next two incarnations in a ring, so the cost is flat in the job's
# size. When more than two neighbours fail together, the ring closes over each and reaches the next.
_NEIGHBOURS = 2
_LEAST_PROBE_S = 1.0
_POLL_S = 0.05


class Neighbours:
    """Owns this rank's watch. `changed` runs on the monitor's threads, and all else on threads of its own."""

    def __init__(self, ckpt: Checkpointer, me: RankId, monitor: Monitor, keys: GroupKeys, lease_s: float):
        self._me, self._monitor, self._keys, self._lease_s = me, monitor, keys, lease_s
        self._secret = world_of(ckpt).secret
        self._probe_s = max(_LEAST_PROBE_S, lease_s / 3)
        self._followed: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._watch = ckpt.watch(self._lost, lease=lease_s)
        self.address = self._watch.address

    def changed(self, old: View, new: View) -> None:
        name, rank = self._me
        if (old.seats, old.spares, old.stage) != (new.seats, new.spares, new.stage):
            names, following = new.names, []
            if name in names and new.stage is not Stage.ENDED:
                at = names.index(name)
                following = (names[at + 1 :] + names[:at])[:_NEIGHBOURS]
            if following != list(self._followed):
                fresh = [other for other in following if other not in self._followed]
                addresses = self._keys.collect([(other, rank) for other in fresh], "watch")
                known = self._followed | dict(zip(fresh, addresses, strict=True))
                with self._lock:
                    self._followed = {other: known[other] for other in following}
                    self._watch.follow(self._followed)
        for inquiry in new.inquiries:
            if inquiry not in old.inquiries and name in inquiry.jury and inquiry.fault.rank == rank:
                background("mithril-jury", self._testify, inquiry)

    def close(self) -> None:
        with self._lock:
            self._followed = {}
            self._watch.close()

    def _lost(self, name: str, cause: str) -> None:
        if not isinstance(cause, Silence):
            self._monitor.accuse(name, self._me[1], cause)
            return
        with suppress(CheckpointError):
            self._inquire(GroupFault(name, self._me[1], str(cause), time.time()))
            with self._lock:  # If both are still in, it gets a new lease.
                self._watch.follow({other: at for other, at in self._followed.items() if other != name})
                self._watch.follow(self._followed)

    def _inquire(self, fault: GroupFault) -> None:
        monitor = self._monitor

        def pending() -> Inquiry | None:
            inquiries = () if monitor.view.stage is Stage.ENDED else monitor.view.inquiries
            return next((one for one in inquiries if one.fault.name == fault.name), None)

        monitor.propose(lambda view: silence.open_inquiry(view, self._me[0], fault))
        if (inquiry := pending()) and inquiry.fault == fault:
            answers: list[silence.Answer] = []
            # Polls are counted, not timed, so that a pause of this process cuts no juror short.
            for _ in range(int((self._probe_s + max(self._probe_s, self._lease_s)) / _POLL_S)):
                answers = monitor.call(lambda keys: keys.answers(inquiry))
                if silence.has_heard_enough(monitor.view, inquiry, answers):
                    break
                if monitor.wait(lambda: pending() != inquiry, _POLL_S):
                    break
            monitor.propose(lambda view: silence.close_inquiry(view, inquiry, answers))
        monitor.wait(lambda: not pending() or monitor.is_closed)

    def _testify(self, inquiry: Inquiry) -> None:
        parties = [(name, self._me[1]) for name in (inquiry.accuser, inquiry.fault.name)]
        with suppress(CheckpointError), ThreadPoolExecutor(2, "mithril-jury") as probes:
            nodes = map(node_at, self._monitor.call(lambda keys: keys.collect(parties, "watch")))
            answer = silence.Answer(self._me[0], *probes.map(self._reaches, nodes))
            self._monitor.post(lambda keys: keys.answer(inquiry, answer))

    def _reaches(self, node: Node) -> bool:
        try:
            Channel.dial(node, self._secret, self._probe_s).close()
        except (OSError, CheckpointError):
            return False
        return True
