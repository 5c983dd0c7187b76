"""Cleaning up after a Checkpointer that was dropped without `close`.

The collector runs on any thread at any allocation, under whatever locks that thread holds. So the finalizer
only puts an order in a queue, for a thread that has been waiting for it.
"""

import os
import queue
import threading
from collections.abc import Callable

from mithril_ckpt.save.agent_session import AgentSession
from mithril_ckpt.save.waiter import Waiter
from mithril_ckpt.threads import background

_under_way: set[threading.Event] = set()
os.register_at_fork(after_in_child=_under_way.clear)


def await_releases(timeout_s: float) -> None:
    """Return once the agents have the last snapshots of the Checkpointers that were dropped."""
    for released in _under_way.copy():
        released.wait(timeout_s)


class Finalizer:
    """Owns the waiting thread, which holds nothing of its Checkpointer until `start`."""

    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[tuple[Callable[[], None], Waiter, AgentSession] | None] = (
            queue.SimpleQueue()
        )
        self._released = threading.Event()
        self._thread = background("mithril release", self._serve)

    def start(self, let_go: Callable[[], None], waiter: Waiter, session: AgentSession) -> None:
        """Have `let_go` called, and then the session ended. Safe in a finalizer."""
        _under_way.add(self._released)
        self._orders.put((let_go, waiter, session))

    def cancel(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _serve(self) -> None:
        if (order := self._orders.get()) is None:
            return
        let_go, waiter, session = order
        try:
            let_go()
            del order, let_go
            if waiter.awaited_by_handle():  # As in `Checkpointer(root).save(step, state).wait()`.
                self._finish()
                waiter.serve_handles()
        finally:
            try:
                session.detach()
            finally:
                self._finish()

    def _finish(self) -> None:
        _under_way.discard(self._released)
        self._released.set()
