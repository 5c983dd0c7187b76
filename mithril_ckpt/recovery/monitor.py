"""One rank's link to the group: it keeps the view current, and carries votes.

Two threads do that. The listener blocks until the view changes: rank 0's at the group's store, and the other
ranks' at their replica's hub (hub.py). The worker runs the tasks that other threads post. While a round drags
on it also runs the watchdog (watchdog.py) and reads the view, so a healthy step costs none of that.
"""

import faulthandler
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol, TypeVar

from mithril_ckpt.errors import CheckpointError, Fenced, GroupStopped
from mithril_ckpt.recovery import store
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.hub import HubKeys, HubLost
from mithril_ckpt.recovery.rules import ballots, membership, record
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import GroupFault, Stage, View
from mithril_ckpt.recovery.rules.progress import Pulse, RankId
from mithril_ckpt.recovery.settings import GroupSettings
from mithril_ckpt.recovery.view_keys import ViewKeys
from mithril_ckpt.recovery.watchdog import Watchdog
from mithril_ckpt.threads import background
from mithril_ckpt.world import sigterm

logger = logging.getLogger(__name__)

_NAP_S = 0.1
_TICKS = 10  # In `stuck_after`.
_QUIET_TICKS = 2  # Before a round counts as dragging on.
_T = TypeVar("_T")
Rule = Callable[[View], View]


class Observer(Protocol):
    """Called on the monitor's threads."""

    def pulse(self, beats: int) -> Pulse: ...

    def changed(self, old: View, new: View) -> None:
        """Runs before the training thread can see `new`."""

    def fenced(self, fault: GroupFault, view: View) -> None:
        """It was this rank that wrote the fence."""

    def store_lost(self, view: View) -> View:
        """Returns the last view that any survivor saw."""


class Monitor:
    """Owns this rank's copy of the view. Only its two threads replace `view`; any may read it, or wait.

    Once the store is lost, a vote or a wait within a generation just fails, so that all of a replica's ranks
    come to the same place. `wait` and `call` raise the `error`.
    """

    def __init__(
        self,
        me: RankId,
        view: View,
        observer: Observer,
        settings: GroupSettings,
        keys: GroupKeys,
        hub: HubKeys | None,
    ) -> None:
        """`keys` become the worker's. A replica of one rank needs no `hub`."""
        self.view = view
        self.error: CheckpointError | None = None
        self.is_out = False  # The group has gone on without this incarnation.
        self._me, self._observer, self._settings, self._keys, self._hub = me, observer, settings, keys, hub
        self._tick_s = settings.stuck_after_s / _TICKS
        self._changed = threading.Condition()
        self._adopting, self._failing = threading.Lock(), threading.Lock()
        self._tasks: queue.SimpleQueue[tuple[Callable[[GroupKeys], Any], Future[Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._last_read = keys.last
        self._moved_at_s = time.monotonic()
        self._awaited = 0
        self._watchdog = Watchdog(me, observer.pulse, settings.stuck_after_s, keys, hub)
        self._hub_lost_at_s: float | None = None
        self._admitted = self._frozen = False
        self._closed = threading.Event()

    def start(self, listener: ViewKeys) -> None:
        self._threads.append(background("mithril-group", self._guard, self._work, self._keys))
        self._threads.append(background("mithril-group", self._guard, self._listen, listener))

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def has_left(self, generation: int) -> bool:
        """Whether that generation is over, or the store is lost, so that no news of its end could come."""
        return self.view.generation != generation or self.error is not None

    def wait(self, ready: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Block until `ready`. Raises if this rank is fenced or the store is lost."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        dragging = False
        with self._changed:
            while True:
                if self.is_out:
                    raise self._expulsion()
                if ready():
                    return True
                if self.error is not None:
                    raise self.error
                nap_s = _NAP_S if deadline is None else min(_NAP_S, deadline - time.monotonic())
                if nap_s <= 0:
                    return False
                with sigterm.noting() if dragging else nullcontext():  # It cuts the worker's patience short.
                    dragging |= not self._changed.wait(nap_s)

    def wait_for(self, future: Future[Any], generation: int | None = None) -> bool:
        """Block until `future` is done; false if `generation` is left first."""
        future.add_done_callback(lambda _: self._wake())
        self.wait(lambda: future.done() or (generation is not None and self.has_left(generation)))
        return future.done()

    def post(self, task: Callable[[GroupKeys], _T]) -> Future[_T]:
        """Run a task on the worker, after those posted before it."""
        future: Future[_T] = Future()
        self._tasks.put((task, future))
        return future

    def call(self, task: Callable[[GroupKeys], _T]) -> _T:
        future = self.post(task)
        self.wait_for(future)
        return future.result()

    def propose(self, rule: Rule) -> None:
        future = self.post(lambda _: self._change(rule))
        future.add_done_callback(lambda _: self._wake())
        self.wait(lambda: future.done() or self.error)

    def propose_together(self, what: str, rule: Rule) -> None:
        """Once every rank of the replica has called this. It does not wait."""
        self.post(lambda _: self._when_all(what, Ballot(), lambda _: self._change(rule)))

    def vote(self, opening: View, round: int, ballot: Ballot) -> bool:
        """Vote in a round of the generation that `opening` opened, and obey the outcome."""
        generation = opening.generation

        def cast(ballot: Ballot) -> None:
            self._keys.last = self._last_read  # That spares the last voter a read.
            self._keys.vote(generation, round, len(opening.seats), ballot, self._change)

        def verdict() -> bool | None:
            return membership.verdict(self.view, self._me[0], generation, round)

        self.post(lambda _: self._when_all(f"{generation}/{round}", ballot, cast))
        self.wait(lambda: verdict() is not None or self.error)
        return bool(verdict())

    def accuse(self, name: str, rank: int, cause: str) -> Future[None]:
        """Fence an incarnation. Any thread may call this."""
        fault = GroupFault(name, rank, cause, time.time())
        return self.post(lambda _: self._change(lambda view: membership.fence(view, self._me[0], fault)))

    def beat(self) -> Future[None]:
        """Send a pulse now. Rank 0 sends those of all the ranks, so they must have sent one before."""
        return self.post(lambda _: self._beat())

    @contextmanager
    def unless_store_lost(self) -> Iterator[None]:
        """For work on another connection that can be left undone. The next vote then fails."""
        try:
            yield
        except GroupStopped as error:
            if not store.is_loss(error):
                raise
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Give up. If the store is lost, this first waits for the other survivors' last word."""
        with self._failing:
            self.error = self.error or self._last_word(error)
        self._wake()

    def close(self) -> None:
        """The listener ends by itself once the group has ended or this incarnation has left it."""
        self._closed.set()
        self._tasks.put(None)
        for thread in self._threads:
            # A daemon thread that comes back from torch while the interpreter exits aborts the process.
            thread.join(1.0)
        if self._hub:
            if self._me[1] == 0:
                self._hub.await_leaving()
            self._hub.close()

    def _when_all(self, what: str, ballot: Ballot, then: Callable[[Ballot], object]) -> None:
        """The last rank of the replica to come here goes on with all their ballots."""
        if self._hub is None:
            then(ballot)
            return
        with self._minding_the_hub():
            if (cast := self._hub.count(f"votes/{what}", self._settings.policy.ranks, ballot)) is not None:
                then(ballots.merge(cast, ballot.replica))
                if not (self.is_out or self._over()):  # Or the hub may be gone.
                    self._hub.clear(f"votes/{what}", cast)

    def _change(self, rule: Rule, *, afresh: bool = True) -> None:
        added: list[GroupFault] = []

        def noting(old: View) -> View:
            new = rule(old)
            added[:] = [fault for fault in new.faults if fault not in old.faults]
            return new

        view = self._keys.update(noting, afresh=afresh)
        self._adopt(self._keys)
        for fault in added:
            if fault in view.faults:
                self._observer.fenced(fault, view)

    def _adopt(self, source: ViewKeys) -> None:
        """Take the view that `source` has just read, if it is news."""
        assert source.last is not None
        data, view, base = last = source.last
        if view.attempt != self._keys.attempt:
            view = self._keys.own(view)
            data, base = record.encode_whole(view), None
        with self._adopting:
            if view.version > self.view.version and not self._frozen:
                if self._hub and self._me[1] == 0:
                    self._hub.pass_on(data, base, self.view.version, view.version)
                self._last_read = last
                self._observer.changed(self.view, view)
                self._show(view)

    def _show(self, view: View) -> None:
        name, old = self._me[0], self.view
        if (view.generation, view.round) != (old.generation, old.round):
            self._moved_at_s = time.monotonic()
        with self._changed:
            if (view.seats, view.spares, view.faults) != (old.seats, old.spares, old.faults):
                is_in = name in view.names
                self._admitted |= is_in or any(fault.name == name for fault in view.faults)
                self.is_out = self._admitted and not is_in
            self.view = view
            self._changed.notify_all()

    def _guard(self, work: Callable[[Any], None], keys: ViewKeys) -> None:
        try:
            work(keys)
        except Exception as error:
            self.fail(error)
        if keys is not self._keys:
            with self._minding_the_hub():
                if isinstance(keys, HubKeys) and self._hub_lost_at_s is None:
                    keys.leave()
            keys.close()
        elif not self._closed.wait(self._settings.stuck_after_s) and self.is_out:
            self._quit()

    def _last_word(self, error: Exception) -> CheckpointError:
        if not isinstance(error, CheckpointError):
            logger.exception("The replica group's monitor failed")
            return GroupStopped(f"The group's monitor failed with {error!r}. Restart the job.")
        if store.is_loss(error) and not (self.is_out or self._over()):
            with self._adopting:
                self._frozen = True  # What this rank tells the other survivors must stay its last word.
            if self._hub and self._me[1] == 0:
                with suppress(HubLost):
                    self._hub.report_loss(str(error), self.view.version)
            self._show(self._observer.store_lost(self.view))
        return error

    def _listen(self, keys: ViewKeys) -> None:
        with self._minding_the_hub():
            while not (self.is_out or self.is_closed or self._frozen or self._over()):
                self._awaited = awaited = self.view.version + 1
                keys.await_version(awaited)
                is_stale = keys.read().version < awaited
                self._adopt(keys)
                if is_stale and isinstance(keys, HubKeys) and (loss := keys.store.peek("lost")):
                    raise GroupStopped(loss.decode())

    def _over(self) -> bool:
        return self.view.stage is Stage.ENDED

    def _work(self, keys: GroupKeys) -> None:
        ticked_at_s = time.monotonic()

        def due_s() -> float:
            if self._hub_lost_at_s is not None:
                return ticked_at_s + min(self._tick_s, 1.0)
            return max(ticked_at_s + self._tick_s, self._moved_at_s + _QUIET_TICKS * self._tick_s)

        while not self.is_out:
            with suppress(queue.Empty):
                if (item := self._tasks.get(timeout=min(1.0, max(0.0, due_s() - time.monotonic())))) is None:
                    break
                item[1].set_result(item[0](keys))
            if cause := self._watchdog.hang_in_rehearsal(self.view):
                self.accuse(*self._me, cause)
                self.is_out = self.is_out or self._over()
            if (now_s := time.monotonic()) < due_s():
                continue
            elapsed_s, ticked_at_s = now_s - ticked_at_s, now_s
            if self._over() or self._frozen:
                continue
            self._tick()
            if rule := self._watchdog.judge(self.view, min(elapsed_s, 2 * self._tick_s)):
                self._change(rule)
        if self.is_out:
            self._free_listener()

    def _tick(self) -> None:
        """Also makes up for a bell that was never rung, or was cleared away while this rank was paused."""
        hub, (name, rank) = self._hub, self._me
        if self._hub_lost_at_s is None and self._admitted:
            self._beat()
        source: ViewKeys = self._keys
        if hub and rank and self._hub_lost_at_s is None:
            with self._minding_the_hub():
                # A rank 0 that hangs passes nothing on, not even that it has been fenced.
                source = source if self._watchdog.first_rank_is_still() else hub
        with self._minding_the_hub():
            source.read()
            self._adopt(source)
        self._free_listener()
        if self._hub_lost_at_s and time.monotonic() - self._hub_lost_at_s > self._settings.lease_s:
            self.accuse(name, 0, f"does not answer its rank {rank}")

    def _free_listener(self) -> None:
        if self._hub_lost_at_s is None and self._awaited <= self.view.version and self._threads[1].is_alive():
            with self._minding_the_hub():
                (self._hub if self._hub and self._me[1] else self._keys).ring([self._awaited])

    def _beat(self) -> None:
        with self._minding_the_hub():
            self._watchdog.beat(self._settings.policy.ranks)

    @contextmanager
    def _minding_the_hub(self) -> Iterator[None]:
        """Without it this replica cannot vote. Most likely rank 0 has died, and others will say so."""
        try:
            yield
        except HubLost:
            self._hub_lost_at_s = self._hub_lost_at_s or time.monotonic()
            self.post(lambda _: None)

    def _quit(self) -> None:
        """A fenced rank that never comes back would hold its node for ever. Show where it is, and go."""
        logger.error("%s The training thread has not returned, so the process ends here.", self._expulsion())
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        os._exit(1)

    def _expulsion(self) -> Fenced:
        fault = next((fault for fault in self.view.faults if fault.name == self._me[0]), None)
        why = f": its rank {fault.rank} {fault.cause}" if fault else ""
        who = f"Replica {fault.replica}" if fault and fault.replica is not None else "This incarnation"
        return Fenced(f"{who} was fenced{why}. Start it again to rejoin the group.")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
