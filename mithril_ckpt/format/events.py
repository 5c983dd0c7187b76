"""The event log's records. A page is what one agent saw of one trainer in one epoch.

A page is rewritten whole, and only by its agent. Times are seconds since 1970 on that node's clock.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from mithril_ckpt.format.pieces import Count, RunId, SnapshotId

MAX_SECONDS = 1e11
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
# A page with no ending belongs to a job that still runs, or to a node that was lost.
Cause = Literal["closed", "rollback", "exception", "kill", "preemption", "node loss"]

_RECENT_MARKS = 64
_OLD_MARKS = 256


class Start(Struct, frozen=True):
    """Training began at `at_s`, after `restore_s` in `restore`."""

    at_s: Seconds
    restore_s: Seconds = 0.0
    resumed_from: SnapshotId | None = None


class Mark(Struct, frozen=True, array_like=True):
    """The save of `step` returned at `at_s`. Since the mark before, training stood still for `stalled_s`."""

    step: Count
    at_s: Seconds
    stalled_s: Seconds


class Ending(Struct, frozen=True):
    cause: Cause
    at_s: Seconds
    detail: str = ""
    stalled_s: Seconds = 0.0  # Since the last mark; mostly in `close`.


class ReplicaFault(Struct, frozen=True):
    replica: Count
    at_s: Seconds
    detail: str


class Recovery(Struct, frozen=True, array_like=True):
    """From `at_s` on, `share` of the job's replicas were training."""

    at_s: Seconds
    share: Annotated[float, Meta(gt=0, le=1)]


class Straggler(Struct, frozen=True):
    """Up to `at_s`, a replica's steps took `factor` times the others', which cost the job `lost_s`."""

    replica: Count
    node: str
    at_s: Seconds
    factor: Annotated[float, Meta(ge=1)]
    lost_s: Seconds


class StragglerTotal(Struct, frozen=True):
    """All of a page's `Straggler` reports on one replica on one node. `factor` is the last one's."""

    replica: Count
    node: str
    since_s: Seconds
    last_s: Seconds
    slow_until_s: Seconds  # Unless another report comes. 0 if the replica or its job has gone.
    factor: Annotated[float, Meta(ge=1)]
    lost_s: Seconds


class Saved(Struct, frozen=True):
    snapshot: SnapshotId
    at_s: Seconds | None  # None if it was saved before the agent started.


class Trouble(Struct, frozen=True):
    at_s: Seconds
    node: str
    tier: str
    message: str
    ongoing: bool = False


class Vitals(Struct, frozen=True):
    """The job's tiers as one agent knew them at `at_s`."""

    at_s: Seconds
    writers: int = 0
    latest: Saved | None = None
    newest: dict[str, Saved] = {}  # Complete, by tier.
    backlog_steps: dict[str, int] = {}  # For each tier that the job uses.
    last_error: Trouble | None = None
    local_dir: str | None = None


class Page(Struct, frozen=True):
    run: RunId
    epoch: Count
    token: str  # With the epoch, its name.
    node: str
    start: Start
    seen_s: Seconds  # The trainer was attached until at least then.
    interval_s: Seconds  # How often the page is rewritten while it is.
    marks: list[Mark] = []
    faults: list[ReplicaFault] = []
    recoveries: list[Recovery] = []
    ending: Ending | None = None
    terminated_s: Seconds | None = None  # When the agent got SIGTERM.
    vitals: Vitals | None = None
    stragglers: list[StragglerTotal] = []


class Trail:
    """Any number of marks in bounded space: the newest all, the others evenly thinned. No stall is lost."""

    def __init__(self) -> None:
        self._old: list[Mark] = []
        self._recent: list[Mark] = []
        self._stride = 1  # Marks that one old mark stands for.
        self._gathered = 0  # Those that the last old mark stands for so far.

    def add(self, mark: Mark) -> None:
        self._recent.append(mark)
        if len(self._recent) <= _RECENT_MARKS:
            return
        aged = self._recent.pop(0)
        if self._gathered == self._stride and len(self._old) == _OLD_MARKS:
            self._old = [_joined(a, b) for a, b in zip(self._old[::2], self._old[1::2], strict=True)]
            self._stride = self._gathered = 2 * self._stride
        if 0 < self._gathered < self._stride:
            self._old[-1], self._gathered = _joined(self._old[-1], aged), self._gathered + 1
        else:
            self._old.append(aged)
            self._gathered = 1

    def marks(self) -> list[Mark]:
        return [Mark(m.step, round(m.at_s, 4), round(m.stalled_s, 6)) for m in (*self._old, *self._recent)]


def _joined(earlier: Mark, later: Mark) -> Mark:
    return Mark(later.step, later.at_s, earlier.stalled_s + later.stalled_s)
