"""What `save` returns."""

import threading
import time

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.options import Duration, Options, seconds
from mithril_ckpt.save.agent_session import Tracked
from mithril_ckpt.save.alerts import dropped
from mithril_ckpt.save.pending_snapshot import PendingSnapshot
from mithril_ckpt.save.waiter import Waiter
from mithril_ckpt.wire.messages import TIERS, SnapshotStatus, TierName


class Skipped:
    """In place of a `PendingSnapshot`, for a step that is dropped before anything is copied."""

    def __init__(self, snapshot: SnapshotId, reason: str) -> None:
        every = frozenset(TIERS)
        self.tracked = Tracked(SnapshotStatus(snapshot, bound=every, failed=every, reason=reason), "")

    def hand_over(self) -> None:
        """There is nothing to."""

    poll = hand_over


class SaveHandle:
    """One saved step on its way through the tiers `"memory"`, `"peer"`, `"local"` and `"remote"`.

    >>> handle = ckpt.save(step, state, durable=True)
    >>> handle.wait("remote")
    """

    def __init__(self, pending: PendingSnapshot | Skipped, waiter: Waiter, options: Options) -> None:
        self._pending, self._tracked, self._waiter = pending, pending.tracked, waiter
        self._bound_late, self._durable = options.bound_late, options.durable
        self._saver = threading.get_ident()

    @property
    def step(self) -> int:
        return self._tracked.status.snapshot.step

    def wait_copied(self) -> None:
        """Return once this rank's state may change. Only `overlap=True` ever has to wait."""
        started_s = time.perf_counter()
        self._pending.hand_over()
        self._count_wait(started_s)
        if "memory" in self._tracked.status.failed:
            self._waiter.reached(self._tracked, "memory")

    def wait(self, tier: str | None = None, timeout: Duration | None = None) -> None:
        """Return once the step is complete in `tier` for all ranks; by default in every tier it is bound for.

        `timeout` bounds the whole wait. Without it, the Checkpointer's timeout counts time without progress.
        """
        limit_s = None if timeout is None else seconds(timeout, "timeout", zero=True)
        wanted, started_s = self._named(tier), time.perf_counter()
        self._pending.hand_over()
        snapshot = self._tracked.status.snapshot
        self._waiter.until(lambda: self._finished(wanted), lambda: (snapshot, self._awaited(wanted)), limit_s)
        self._count_wait(started_s)

    def done(self, tier: str | None = None) -> bool:
        """Whether `wait(tier)` would return at once. False for a tier that the step is not bound for."""
        wanted = self._named(tier, must_be_bound=False)
        self._pending.poll()
        if wanted is not None and wanted not in self._tracked.status.bound:
            return False
        return self._finished(wanted)

    def _count_wait(self, started_s: float) -> None:
        if threading.get_ident() == self._saver:
            self._waiter.count_handle_wait(time.perf_counter() - started_s)

    def _named(self, tier: str | None, *, must_be_bound: bool = True) -> TierName | None:
        if tier is not None and tier not in TIERS:
            raise InvalidArgument(f"tier must be one of {', '.join(map(repr, TIERS))}, not {tier!r}")
        if tier and must_be_bound:
            self._awaited(tier)
        return tier

    def _awaited(self, wanted: TierName | None) -> TierName:
        """The tier to wait for next. Timed schedules and `keep_best` are heard from as a step completes."""
        status = self._tracked.status
        undecided = "memory" not in status.complete
        if wanted is None:
            return "memory" if undecided and self._bound_late else self._slowest_owed()
        if wanted in status.bound:
            return wanted
        if undecided and wanted in self._bound_late:
            return "memory"
        if wanted in self._durable:
            cure = "see its schedule, or pass durable=True"
        else:
            cure = "this job has one node or peers=0" if wanted == "peer" else "this job has no local_dir"
        raise InvalidArgument(f"step {self.step} is not bound for the {wanted} tier: {cure}")

    def _slowest_owed(self) -> TierName:
        """A faster tier that has passed the step over is not owed: the slowest one holds it."""
        tracked, status = self._tracked, self._tracked.status
        slowest, *faster = (tier for tier in reversed(TIERS) if tier in status.bound)
        owed = (tier for tier in faster if not dropped(tracked, tier))
        return next((tier for tier in (slowest, *owed) if tier not in status.complete), slowest)

    def _finished(self, wanted: TierName | None) -> bool:
        tracked, waiter = self._tracked, self._waiter
        with waiter.changed:  # News between two looks could hide a tier that is still owed.
            return waiter.reached(tracked, "memory") and waiter.reached(tracked, self._awaited(wanted))

    def __repr__(self) -> str:
        complete = [tier for tier in TIERS if tier in self._tracked.status.complete]
        return f"SaveHandle(step={self.step}, complete={complete})"
