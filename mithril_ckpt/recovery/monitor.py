"""One rank's link to the group: it keeps the view current, reports a pulse, and carries votes.

Two threads do that, each with its own connection. The listener blocks until the view changes. The worker runs
the tasks that other threads post, and between them sends a pulse and looks for stuck ranks. So it is the one
to find out that the store has gone silent.
"""

import faulthandler
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

from mithril_ckpt.errors import CheckpointError, Fenced, GroupStopped
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupFault, Stage, View
from mithril_ckpt.recovery.rules.progress import Judge, Pulse, RankId
from mithril_ckpt.threads import background
from mithril_ckpt.world import sigterm

logger = logging.getLogger(__name__)

# Two, so that a stuck judge is judged too. More would only load the store.
_JUDGES = 2
_NAP_S = 0.1
_T = TypeVar("_T")


class Observer(Protocol):
    """Called on the monitor's threads."""

    def pulse(self, beats: int) -> Pulse: ...

    def changed(self, old: View, new: View, keys: GroupKeys) -> None:
        """Runs before the training thread can see `new`."""

    def fenced(self, fault: GroupFault, view: View) -> None:
        """This rank's accusation was the one that counted."""


class Monitor:
    """Owns this rank's copy of the view. Only its two threads replace `view`; any may read it, or wait."""

    def __init__(self, me: RankId, view: View, observer: Observer, stuck_after_s: float) -> None:
        self.view = view
        self._me = me
        self._observer = observer
        self._stuck_after_s = stuck_after_s
        self._tick_s = min(1.0, stuck_after_s / 10)
        self._changed = threading.Condition()
        self._adopting = threading.Lock()
        self._tasks: queue.SimpleQueue[tuple[Callable[[GroupKeys], Any], Future[Any]] | None]
        self._tasks = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._error: CheckpointError | None = None
        self._beats = 0
        self._awaited = 0
        self._admitted = False
        self._closed = threading.Event()

    def start(self, worker: GroupKeys, listener: GroupKeys) -> None:
        for work, keys in ((self._work, worker), (self._listen, listener)):
            self._threads.append(background("mithril-group", self._guard, work, keys))

    @property
    def is_out(self) -> bool:
        """Whether the group has gone on without this incarnation."""
        return self._admitted and self._me[0] not in self.view.names

    def has_left(self, generation: int) -> bool:
        """Whether that generation is over, or the store is lost, so that no news of its end could come."""
        return self.view.generation != generation or self._error is not None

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
                if self._error is not None:
                    raise self._error
                nap_s = _NAP_S if deadline is None else min(_NAP_S, deadline - time.monotonic())
                if nap_s <= 0:
                    return False
                with sigterm.noting() if dragging else nullcontext():  # It cuts the worker's patience short.
                    dragging |= not self._changed.wait(nap_s)

    def wait_for(self, future: Future[Any], generation: int | None = None) -> bool:
        """Block until `future` is done; false if `generation` ends first."""
        future.add_done_callback(lambda _: self._wake())
        self.wait(lambda: future.done() or generation not in (None, self.view.generation))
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

    def propose(self, rule: Callable[[View], View]) -> None:
        self.call(lambda keys: self._adopt(keys.update(rule), keys))

    def vote(self, opening: View, round: int, stage: Stage, found: int | None = None) -> bool:
        """Vote in a round of the generation that `opening` opened, and obey the outcome."""

        def cast(keys: GroupKeys) -> None:
            if (view := keys.vote(opening.generation, round, opening.voters, stage, found)) is not None:
                self._adopt(view, keys)

        def verdict() -> bool | None:
            return membership.verdict(self.view, self._me[0], opening.generation, round)

        self.post(cast)
        self.wait(lambda: verdict() is not None)
        return bool(verdict())

    def accuse(self, name: str, rank: int, cause: str) -> Future[None]:
        """Fence an incarnation. Any thread may call this."""
        fault = GroupFault(name, rank, cause, time.time())
        return self.post(lambda keys: self._fence(fault, keys))

    def close(self) -> None:
        """The listener ends by itself once the group has ended or this incarnation has left it."""
        self._closed.set()
        self._tasks.put(None)
        for thread in self._threads:
            # A daemon thread that comes back from torch while the interpreter exits aborts the process.
            thread.join(1.0)

    def _fence(self, fault: GroupFault, keys: GroupKeys) -> None:
        view = keys.update(lambda view: membership.fence(view, self._me[0], fault))
        self._adopt(view, keys)
        for recorded in view.faults:
            if (recorded.name, recorded.detected_at) == (fault.name, fault.detected_at):
                self._observer.fenced(recorded, view)

    def _adopt(self, view: View, keys: GroupKeys) -> None:
        view = keys.own(view)
        with self._adopting:
            if view.version <= self.view.version:
                return
            self._observer.changed(self.view, view, keys)
            name = self._me[0]
            with self._changed:
                self._admitted |= name in view.names or any(fault.name == name for fault in view.faults)
                self.view = view
                self._changed.notify_all()

    def _guard(self, work: Callable[[GroupKeys], None], keys: GroupKeys) -> None:
        try:
            work(keys)
        except Exception as error:
            if not isinstance(error, CheckpointError):
                logger.exception("The replica group's monitor failed")
                error = GroupStopped(f"The group's monitor failed with {error!r}. Restart the job.")
            self._error = self._error or error
            self._wake()
        keys.close()
        if work == self._work and not self._closed.wait(self._stuck_after_s) and self.is_out:
            self._quit()

    def _listen(self, keys: GroupKeys) -> None:
        while not (self.is_out or self._closed.is_set() or self._over()):
            self._awaited = self.view.version + 1
            keys.await_version(self._awaited)
            self._adopt(keys.read(), keys)

    def _over(self) -> bool:
        return self.view.stage is Stage.ENDED

    def _work(self, keys: GroupKeys) -> None:
        judge, judged, ticked_at = Judge(self._stuck_after_s), -1, time.monotonic()
        while not self.is_out:
            try:
                item = self._tasks.get(timeout=max(0.0, ticked_at + self._tick_s - time.monotonic()))
                if item is None:
                    break
                item[1].set_result(item[0](keys))
            except queue.Empty:
                pass
            if (elapsed_s := time.monotonic() - ticked_at) < self._tick_s or self._over():
                ticked_at += self._tick_s * (elapsed_s >= self._tick_s)
                continue
            ticked_at += elapsed_s
            self._beat(keys)
            if judged != self.view.generation:
                judge, judged = Judge(self._stuck_after_s), self.view.generation
            self._judge(judge, keys, min(elapsed_s, 2 * self._tick_s))
        if self.is_out:
            keys.ring(min(self._awaited, self.view.version))

    def _beat(self, keys: GroupKeys) -> None:
        keys.beat(self._me, self._observer.pulse(self._beats + 1))
        self._adopt(keys.read(), keys)
        self._beats += 1
        if self._awaited <= self.view.version:
            keys.ring(self._awaited)  # Its bell was never rung, or was cleared away while we were paused.

    def _judge(self, judge: Judge, keys: GroupKeys, elapsed_s: float) -> None:
        view, (name, rank) = self.view, self._me
        if rank or view.stage is Stage.GATHER or all(seat.name != name for seat in view.seats[:_JUDGES]):
            return
        ranks = [(seat.name, rank) for seat in view.seats for rank in range(view.policy.ranks)]
        judge.observe(keys.pulses(ranks), elapsed_s)
        if (fault := judge.culprit()) is not None:
            self.accuse(fault.name, fault.rank, fault.cause)
        elif judge.deadlocked():
            cause = f"all replicas waited for each other for {self._stuck_after_s:g} s"
            self._adopt(keys.update(lambda new: membership.retry(new, view.generation, cause)), keys)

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
