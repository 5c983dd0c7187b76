"""Keeping private state: our own, to rewind to, and that of absent replicas, for their successors.

A rank sends what has changed to its keepers (keepers.py) twice a step. It votes only once they have the first
copy, so a committed step never lacks one. The second, at the step's end, adds what changed after the commit.

When a replica is lost, the first of the survivors gets its state from the keepers and puts it in snapshots.
It also leaves a copy in the store, for whoever is the first after it.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import msgpack

from mithril_ckpt.errors import CheckpointError, StorageError, warn
from mithril_ckpt.recovery import keepers, private_state
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.private_state import State, Units
from mithril_ckpt.recovery.rules.membership import Rehearsal, Seat, Stage, View
from mithril_ckpt.recovery.rules.progress import RankId
from mithril_ckpt.recovery.worker import Worker
from mithril_ckpt.wire.messages import KeptPrivate, Node
from mithril_ckpt.world.watch import node_at

# Stored in checkpoints, with what `to_save` puts under it: every later release must read it
# (docs/reference/format.md).
ABSENT_KEY = "mithril.absent"
_HEAVY_BYTES = 8 << 20
_PROMPT_BYTES = 1 << 20
_NO_UNITS = msgpack.encode({})
_POLL_S = 0.005


class PrivateBackups:
    """Owns the copies of private state in this process. It belongs to the training thread."""

    def __init__(self, state: State, incarnation: Incarnation, secret: str, timeout_s: float) -> None:
        self._state, self._monitor, self._me = state, incarnation.monitor, incarnation.me
        self._keys, self._secret, self._timeout_s = incarnation.keys, secret, timeout_s
        self._capturer = private_state.Capturer(state)
        self._keepers = keepers.Keepers(self._me, secret, timeout_s)
        self._kept_by: dict[str, Node] = {}
        self._generation = 0
        self._sending: Future[str | None] | None = None
        self._proposed: Units = {}
        # Our state at the vote and at the end of the last committed step.
        self._voted: Units = {}
        self._ended: Units = {}
        self.step = 0  # That step.
        self._absent: dict[int, Units] = {}
        self._anyone, self._prompted = ("any", self._me[1]), set[int]()
        self._warned = False

    def meet(self, opening: View, seat: Seat) -> None:
        """Choose keepers in a new generation, and give them the committed step's state if we hold that."""
        names = [one.name for one in keepers.keepers_of(seat.replica, opening.seats, opening.policy.replicas)]
        if names != list(self._kept_by):
            ranks = [(name, self._me[1]) for name in names]
            addresses = self._monitor.call(lambda keys: keys.collect(ranks, "watch"))
            self._kept_by = dict(zip(names, map(node_at, addresses), strict=True))
        self._generation, self._sending = opening.generation, None
        self._keepers.choose(self._kept_by)
        if seat.synced and opening.step is not None:
            self._send(opening.step, self._ended, ended=True)

    def propose(self, step: int) -> None:
        """Call before voting for `step`, and `confirm` in between."""
        self._proposed = self._capturer.capture()
        self._warn_if_heavy(private_state.changes(self._proposed, self._ended))
        self._send(step, self._proposed, ended=False)

    def conclude(self, step: int) -> None:
        """Call once the committed `step` has been applied."""
        self._voted, self._ended, self.step = self._proposed, self._capturer.capture(), step
        self._warn_if_heavy(private_state.changes(self._ended, self._voted))
        self._send(step, self._ended, ended=True)
        with suppress(StorageError):  # The next `confirm` raises it.
            self.confirm()  # It must have left this process before the next step can kill it.

    def confirm(self) -> None:
        """Wait until the keepers have all that was sent, or the generation is over."""
        sending = self._sending
        if sending and self._monitor.wait_for(sending, self._generation) and (failure := sending.result()):
            nodes = [node.name for node in self._kept_by.values()]
            raise StorageError(f"the agents of nodes {nodes} did not take a rank's private state: {failure}")

    def mark(self) -> None:
        """Make the state as it is now the one to rewind to."""
        self._proposed = self._voted = self._ended = self._capturer.capture()

    def rewind(self) -> None:
        self._capturer.apply(self._ended)

    def close(self) -> None:
        self._keepers.close()

    # For a replica that catches up. Its loop may make a loader's iterator in the rehearsal and keep it, so it
    # needs its private state before that. And it misses what the body changes before `commit`.

    def prompt(self, view: View) -> None:
        """On the first donor, between steps."""
        steps = {one.step for spare in view.spares if (one := spare.rehearsal) and not one.done}
        for step in steps - self._prompted:
            small = {name: unit for name, unit in self._ended.items() if len(unit) <= _PROMPT_BYTES}
            marked = private_state.own_part(small, small)
            data = msgpack.encode({name: unit for name, unit in small.items() if name not in marked})
            self._monitor.post(
                partial(GroupKeys.deposit, rank=self._anyone, what=f"prompt/{step}", data=data)
            )
        self._prompted = steps

    def begin_rehearsal(self, rehearsal: Rehearsal) -> None:
        """Take the values that the replica would have if it came back now, as far as they can be had."""
        monitor, generation = self._monitor, self._monitor.view.generation
        with monitor.unless_store_lost():
            common = self._await(self._anyone, f"prompt/{rehearsal.step}", generation)
            own = monitor.call(self._at_store(GroupKeys.withdraw, rehearsal.replica))
            self._capturer.apply(_decode(common or _NO_UNITS) | _decode(own or _NO_UNITS))
        self.mark()

    def lead(self) -> None:
        """On the first donor, after `propose`."""
        moved = private_state.changes(self._proposed, self._ended)
        data = msgpack.encode(({name: self._ended.get(name) for name in moved}, moved))
        self._monitor.post(lambda keys: keys.deposit(self._me, f"lead/{self._generation}", data))

    def follow(self, first_donor: str) -> None:
        """Change the values that we had in common with it as it has, unless the generation ends first."""
        data = self._await((first_donor, self._me[1]), f"lead/{self._generation}", self._generation)
        if data is None:
            return
        before, after = msgpack.decode(data, type=tuple[dict[str, bytes | None], Units])
        common = {name: unit for name, unit in before.items() if unit is not None}
        own = private_state.own_part(self._ended, common)
        self._capturer.apply({name: unit for name, unit in after.items() if name not in own})

    # For the replicas that are absent.

    def take_in(self, opening: View) -> None:
        """On the first donor: hold the state of each replica that lacks the step. On the others: of none."""
        if opening.first_donor != self._me[0]:
            self._absent = {}
            return
        found: dict[Seat, KeptPrivate] = {}
        if opening.vacated:
            worker, insist = Worker("mithril-keepers"), not opening.closing
            asking = worker.submit(
                lambda: found.update(self._ask_keepers(opening, self._keys, insist=insist))
            )
            worker.end()
            if not self._monitor.wait_for(asking, opening.generation):
                return
            if failure := asking.result():
                raise StorageError(f"a lost replica's private state cannot be read: {failure}")
        self._hold(opening, found)
        self.hand_down([seat.replica for seat in found])
        for replica in set(range(opening.policy.replicas)) - set(opening.donors) - self._absent.keys():
            if data := self._monitor.call(self._at_store(GroupKeys.withdraw, replica)):
                self._absent[replica] = _decode(data)

    def take_in_at_last(self, view: View, keys: GroupKeys) -> None:
        """The same, once the store is lost. Only the donors are at `keys`."""
        if view.first_donor == self._me[0]:
            self._hold(view, self._ask_keepers(view, keys, insist=False))

    def keep_restored(self, replica: int, absent: Any, *, has_piece: bool) -> None:
        """Keep the state that was just restored for `replica`, and go back to our own."""
        if replica in (absent or {}):
            self._absent[replica] = _decode(absent[replica])
        elif has_piece:
            self._absent[replica] = private_state.own_part(self._capturer.capture(), self._ended)
        self.rewind()

    def hand_down(self, replicas: list[int]) -> None:
        for replica in replicas:
            data = msgpack.encode(self._absent[replica]) if replica in self._absent else b""
            self._monitor.call(self._at_store(GroupKeys.deposit, replica, data))

    def holds(self, replica: int) -> bool:
        return replica in self._absent

    def release(self, opening: View, present: list[int]) -> None:
        first = next(seat.name for seat in opening.seats if seat.replica in present)
        kept = self._absent.keys() - present if first == self._me[0] else ()
        self._absent = {replica: self._absent[replica] for replica in kept}

    def to_save(self) -> State:
        if not self._absent:
            return self._state
        return {
            **self._state,
            ABSENT_KEY: {r: msgpack.encode(units) for r, units in sorted(self._absent.items())},
        }

    def inherit(self, replica: int, step: int, absent: Any) -> None:
        """Call after a restore of `step`, with what it held under `ABSENT_KEY`."""
        self._absent = {other: _decode(data) for other, data in (absent or {}).items()}
        self._capturer.apply(self._absent.pop(replica, {}))
        self.mark()
        self.step = step
        self._send(step, self._ended, ended=True)

    def _send(self, step: int, units: Units, *, ended: bool) -> None:
        self._sending = (
            self._keepers.send(self._generation, step, units, ended=ended) if self._kept_by else None
        )

    def _await(self, owner: RankId, what: str, generation: int) -> bytes | None:
        """What another rank is about to deposit, unless the generation ends or stands still first."""
        monitor, pause_s = self._monitor, _POLL_S

        def is_over() -> bool:
            return monitor.has_left(generation) or monitor.view.stage in (Stage.GATHER, Stage.ENDED)

        while (data := monitor.call(lambda keys: keys.withdraw(owner, what))) is None:
            if monitor.wait(is_over, pause_s):
                break
            pause_s = min(2 * pause_s, 0.5)
        return data

    def _at_store(self, method: Callable[..., Any], replica: int, *args: bytes) -> Callable[[GroupKeys], Any]:
        return lambda keys: method(keys, (f"absent/{replica}", self._me[1]), "state", *args)

    def _ask_keepers(self, view: View, keys: GroupKeys, *, insist: bool) -> dict[Seat, KeptPrivate]:
        """A keeper that was lost too is asked last: its agent may live on, but its node may never answer."""
        donors, rank, found = [seat for seat in view.seats if seat.synced], self._me[1], {}
        for seat in view.vacated:
            chosen = keepers.keepers_of(seat.replica, [*donors, *view.vacated], view.policy.replicas)
            # With these, one that was chosen while other seats were filled is found too.
            chosen += keepers.keepers_of(seat.replica, view.seats, view.policy.replicas)
            answers, failure = [KeptPrivate()], None
            for keeper in sorted(dict.fromkeys(chosen), key=lambda one: one in view.vacated):
                is_lost = keeper in view.vacated
                if answers[-1].ended or (is_lost and any(answer.units for answer in answers)):
                    break
                try:
                    if address := keys.find((keeper.name, rank), "watch"):
                        request = (seat.name, rank), view.step or 0, self._timeout_s
                        answers.append(keepers.ask(node_at(address), self._secret, *request))
                except (OSError, CheckpointError) as error:
                    failure = failure if is_lost else error
            if failure and insist and not any(answer.units for answer in answers):
                raise failure
            found[seat] = max(answers, key=lambda answer: (answer.ended, answer.generation))
        return found

    def _hold(self, view: View, found: dict[Seat, KeptPrivate]) -> None:
        for seat, kept in found.items():
            if (theirs := kept.units) is None:
                self._absent.pop(seat.replica, None)
                warn(
                    f"Replica {seat.replica} was lost together with the nodes that kept its private state. "
                    "Its successor keeps its own PerRank and RNG values, and takes the rest from the first "
                    "replica."
                )
                continue
            if not kept.ended:
                theirs, unknown = private_state.extrapolate(theirs, self._voted, self._ended)
                if unknown:
                    warn(
                        f"Replica {seat.replica} was lost between the commit and the end of step "
                        f"{view.step}, so its successor gets {unknown[:8]} as they were at the commit. For "
                        "an exact recovery, change private values before commit()."
                    )
            self._absent[seat.replica] = private_state.own_part(theirs, self._ended)

    def _warn_if_heavy(self, changed: Units) -> None:
        if not self._warned and (nbytes := sum(map(len, changed.values()))) > _HEAVY_BYTES:
            self._warned = True
            largest = max(changed, key=lambda name: len(changed[name]))
            warn(
                f"{nbytes >> 20} MiB of private state change in a step and go to other nodes, most of it "
                f"under {largest!r}. If it is equal on all replicas, wrap it in mc.Replicated; put modules "
                "and optimizers directly in the state."
            )


def _decode(data: bytes) -> Units:
    return msgpack.decode(data, type=Units)
