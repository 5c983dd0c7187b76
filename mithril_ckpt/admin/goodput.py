"""From the event log's pages to where every second of a run went. Pure.

An epoch is one attempt at training, and a mark is the time of one of its saves. Between two marks, steps
are taken to be evenly spaced. `account` finds when and why each attempt ended, follows the resumes back from
the last attempt to learn which steps were kept, and then cuts the run's time into spans:

    Kind              From                                   To
    training          the end of a restore                   the save that the run went on from
    replay            that save                              the attempt's end
    replica_recovery  a replica's fault                      the group's next step
    restart           an attempt's end                       the next restore
    paused            the same, if it ended with `close`     the next restore
    restore           the call of `restore`                  its return

Stalls for saving, waits for stragglers and the share of absent replicas are spread thinly over those spans,
so they have none of their own: they are deducted from the totals. An attempt whose pages record no ending is
still running if it is the last and a page is fresh. Otherwise its node was lost.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from operator import attrgetter
from typing import Literal, get_args

from mithril_ckpt.format.events import Ending, Mark, Page, Recovery, ReplicaFault, Start, StragglerTotal

Kind = Literal["training", "replay", "restore", "restart", "replica_recovery", "paused"]
KINDS: tuple[Kind, ...] = get_args(Kind)
DEDUCTIONS = ("stalls", "absent_replicas", "stragglers")
_PLANNED = ("closed", "rollback")
_MISSED_WRITES = 3
_CLOCK_SLACK_S = 5.0
# SIGTERM to an agent explains an ending if it came this long before (a grace period) or after (the same
# stroke). One that came later is only the scheduler clearing up after a crash.
_SIGTERM_WINDOWS_S = {"kill": (120.0, 0.2), "node loss": (120.0, 0.2), "exception": (5.0, 0.0)}
_time_of = attrgetter("at_s")


@dataclass(frozen=True)
class Span:
    kind: Kind
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Interruption:
    at_s: float
    cause: str
    detail: str
    epoch: int
    step: int | None  # The last one known to have been saved before it.
    resumed_step: int | None  # None after a replica's fault, or if training has not gone on.
    lost_s: float  # Replay, restart and restore; or the time that the other replicas stood still.


@dataclass(frozen=True)
class SlowReplica:
    replica: int
    node: str
    since_s: float
    last_s: float  # When it was last found slow.
    factor: float  # Its time for a step then, over the others'.
    lost_s: float  # Also in steps that were replayed.
    still_slow: bool


@dataclass(frozen=True)
class GoodputAccount:
    start_s: float
    end_s: float
    running: bool
    interrupted: bool  # The last of the interruptions ended the last epoch.
    seconds: dict[str, float]  # By kind and by deduction. They add up to the whole.
    replayed_steps: int  # Up to each epoch's last save. Of those after it, only the time is known.
    interruptions: list[Interruption]
    spans: list[Span]
    curves: list[list[tuple[float, int]]]  # For each epoch, (time, step) in order.
    stragglers: list[SlowReplica]  # The costliest first.

    @property
    def wall_s(self) -> float:
        """The time between a clean close and the next start is nobody's loss."""
        return self.end_s - self.start_s - self.seconds["paused"]

    def share(self, name: str) -> float | None:
        return self.seconds[name] / self.wall_s if self.wall_s > 0 and name != "paused" else None

    @property
    def goodput(self) -> float | None:
        return self.share("training")

    @property
    def mtbi_s(self) -> float | None:
        return self.wall_s / len(self.interruptions) if self.interruptions else None


@dataclass
class _Attempt:
    """One epoch. The `_find_*` functions fill in the fields that have defaults."""

    epoch: int
    start: Start
    marks: list[Mark]
    faults: list[ReplicaFault]
    recoveries: list[Recovery]
    pages: list[Page]
    start_s: float = 0.0
    end_s: float = 0.0
    cause: str | None = None  # None while it runs.
    detail: str = ""
    closing_s: float = 0.0
    kept_step: float = math.inf
    pauses: list[tuple[ReplicaFault, float]] = field(default_factory=list)  # Each fault, and its end.

    @property
    def base_step(self) -> int:
        return self.start.resumed_from.step if self.start.resumed_from else 0


def account(pages: Iterable[Page], now_s: float) -> GoodputAccount | None:
    """None if there are no pages."""
    attempts = _attempts(pages)
    if not attempts:
        return None
    step_s = _typical_step_s(attempts)
    start_s = clock_s = attempts[0].start.at_s - attempts[0].start.restore_s
    for attempt, follower in zip_longest(attempts, attempts[1:]):
        attempt.start_s = max(clock_s, attempt.start.at_s)
        _find_end(attempt, follower, now_s, step_s)
        _find_pauses(attempt)
        clock_s = attempt.end_s
    _find_kept(attempts)

    spans = [Span("restore", start_s, attempts[0].start_s)]
    seconds = dict.fromkeys((*KINDS, *DEDUCTIONS), 0.0) | {"restore": attempts[0].start_s - start_s}
    found: list[Interruption] = []
    replayed = 0
    for attempt, follower in zip_longest(attempts, attempts[1:]):
        own, stalls = _cut_into_spans(attempt, is_last=follower is None)
        own += _between(attempt, follower) if follower else []
        spent = {kind: sum(s.end_s - s.start_s for s in own if s.kind == kind) for kind in KINDS}
        for kind in KINDS:
            stalled_s = min(spent[kind], stalls.get(kind, 0.0))
            spent[kind] -= stalled_s
            seconds[kind] += spent[kind]
            seconds["stalls"] += stalled_s
        straggled_s = min(spent["training"], _straggled_s(attempt, own))
        absent_s = (spent["training"] - straggled_s) * _absent_share(attempt, own)
        seconds["training"] = max(0.0, seconds["training"] - straggled_s - absent_s)
        seconds["stragglers"] += straggled_s
        seconds["absent_replicas"] += absent_s
        spans += own
        lost_s = spent["replay"] + spent["restart"] + spent["restore"]
        found += _interruptions(attempt, follower, lost_s)
        if attempt.marks:
            replayed += int(max(0, attempt.marks[-1].step - max(attempt.kept_step, attempt.base_step)))
    running, interrupted = attempts[-1].cause is None, attempts[-1].cause not in (None, *_PLANNED)
    spans = [span for span in spans if span.end_s > span.start_s]
    curves = [[(a.start_s, a.base_step), *((mark.at_s, mark.step) for mark in a.marks)] for a in attempts]
    slow = _slow_replicas(attempts)
    return GoodputAccount(
        start_s, clock_s, running, interrupted, seconds, replayed, found, spans, curves, slow
    )


def _attempts(pages: Iterable[Page]) -> list[_Attempt]:
    """An epoch has several pages if an agent was replaced, or its first rank moved to another replica."""
    by_epoch = defaultdict(list)
    for page in pages:
        by_epoch[page.epoch].append(page)
    return [
        _Attempt(
            epoch,
            min(own, key=lambda page: (not page.marks, page.start.at_s)).start,
            sorted((mark for page in own for mark in page.marks), key=lambda mark: (mark.step, mark.at_s)),
            sorted({fault for page in own for fault in page.faults}, key=_time_of),
            sorted((each for page in own for each in page.recoveries), key=_time_of),
            own,
        )
        for epoch, own in sorted(by_epoch.items())
    ]


def _typical_step_s(attempts: Sequence[_Attempt]) -> float:
    stretches = [(attempt.marks[0], attempt.marks[-1]) for attempt in attempts if attempt.marks]
    steps = sum(last.step - first.step for first, last in stretches)
    return max(0.0, sum(last.at_s - first.at_s for first, last in stretches) / steps) if steps else 0.0


def _find_end(attempt: _Attempt, follower: _Attempt | None, now_s: float, step_s: float) -> None:
    pages = attempt.pages
    worked_s = max([attempt.start.at_s, *map(_time_of, attempt.marks), *map(_time_of, attempt.recoveries)])
    unended = [page for page in pages if page.ending is None]
    seen_s = max([worked_s, *(page.seen_s for page in unended)])
    # A trainer that went while others worked on was one replica of a group. Marks are rounded.
    endings = [page.ending for page in pages if page.ending and page.ending.at_s >= worked_s - 1e-3]
    endings = [e for e in endings if e.cause in _PLANNED] or [e for e in endings if e.at_s >= seen_s - 1e-3]
    ending = min(endings, key=_time_of, default=None)
    is_fresh = any(now_s - p.seen_s <= _MISSED_WRITES * p.interval_s + _CLOCK_SLACK_S for p in unended)
    if ending is None and follower is None and is_fresh:
        attempt.end_s = max(attempt.start_s, seen_s)
    else:
        last = max(pages, key=lambda page: page.seen_s)
        ending = ending or Ending("node loss", seen_s, f"node {last.node} fell silent")
        attempt.cause, attempt.detail, attempt.closing_s = ending.cause, ending.detail, ending.stalled_s
        attempt.end_s = max(attempt.start_s, ending.at_s)
        before_s, after_s = _SIGTERM_WINDOWS_S.get(ending.cause, (-math.inf, -math.inf))
        for page in pages:
            if page.terminated_s and -before_s <= page.terminated_s - ending.at_s <= after_s:
                attempt.cause, attempt.detail = "preemption", f"SIGTERM on node {page.node}"
        if follower and not endings:
            _extend_to_resumed_step(attempt, follower, step_s, last.interval_s)
    if follower and attempt.end_s > (limit_s := follower.start.at_s):
        if attempt.end_s > limit_s + _CLOCK_SLACK_S or attempt.detail.startswith("Fenced"):
            attempt.cause, attempt.detail = "takeover", f"epoch {follower.epoch} began while it ran"
        attempt.end_s, attempt.closing_s = max(attempt.start_s, limit_s), 0.0
        attempt.marks = [mark for mark in attempt.marks if mark.at_s <= limit_s]
    clock_s = attempt.start_s
    for index, mark in enumerate(attempt.marks):  # Clocks can step back, and differ between nodes.
        clock_s = min(max(clock_s, mark.at_s), attempt.end_s)
        attempt.marks[index] = Mark(mark.step, clock_s, mark.stalled_s)


def _extend_to_resumed_step(attempt: _Attempt, follower: _Attempt, step_s: float, interval_s: float) -> None:
    """A lost node's last marks went with it, but the next page says how far it had come.

    An epoch in between may have left a step and no page. Its few steps are credited here too.
    """
    resumed = follower.start.resumed_from
    last = attempt.marks[-1] if attempt.marks else Mark(attempt.base_step, attempt.start_s, 0.0)
    if resumed and resumed.epoch >= attempt.epoch and resumed.step > last.step:
        latest_s = min(attempt.end_s + interval_s, follower.start.at_s - follower.start.restore_s)
        reached_s = last.at_s + (resumed.step - last.step) * step_s
        attempt.end_s = max(attempt.end_s, min(reached_s, latest_s))
        attempt.marks.append(Mark(resumed.step, attempt.end_s, 0.0))


def _find_pauses(attempt: _Attempt) -> None:
    for fault in attempt.faults:
        index = bisect_left(attempt.recoveries, fault.at_s, key=_time_of)
        later = attempt.marks[bisect_left(attempt.marks, fault.at_s, key=_time_of) :][:8]
        if index < len(attempt.recoveries):
            attempt.pauses.append((fault, min(attempt.recoveries[index].at_s, attempt.end_s)))
        elif len({mark.step for mark in later}) > 2:  # They went on, and the record of that was lost.
            attempt.pauses.append((fault, fault.at_s))
        elif attempt.cause in (None, "closed") or attempt.detail.startswith("GroupStopped"):
            attempt.pauses.append((fault, attempt.end_s))
        # Otherwise the whole job was going down, and this replica happened to be first.


def _find_kept(attempts: Sequence[_Attempt]) -> None:
    """Follow the resumes back from the last epoch. An epoch that they pass over was all lost."""
    parent = attempts[-1].start.resumed_from
    for attempt in reversed(attempts[:-1]):
        if parent is None or attempt.epoch > parent.epoch:
            attempt.kept_step = -1
        else:
            attempt.kept_step, parent = parent.step, attempt.start.resumed_from


def _cut_into_spans(attempt: _Attempt, *, is_last: bool) -> tuple[list[Span], dict[str, float]]:
    """An epoch's spans, and the stalls that fell in each kind."""
    pauses = _merge_overlapping((max(fault.at_s, attempt.start_s), end_s) for fault, end_s in attempt.pauses)
    starts_s = [start_s for start_s, _ in pauses]

    def is_paused(at_s: float) -> bool:
        index = bisect_left(starts_s, at_s)
        return index > 0 and at_s <= pauses[index - 1][1]

    cut_s, kept_stalls_s, stalls_s = attempt.start_s, 0.0, 0.0
    for before, mark in pairwise([Mark(attempt.base_step, attempt.start_s, 0.0), *attempt.marks]):
        stalled_s = 0.0 if is_paused(mark.at_s) else mark.stalled_s
        stalls_s += stalled_s
        if mark.step <= attempt.kept_step:
            cut_s, kept_stalls_s = mark.at_s, stalls_s
        elif before.step < attempt.kept_step:
            share = (attempt.kept_step - before.step) / (mark.step - before.step)
            cut_s = before.at_s + share * (mark.at_s - before.at_s)
            kept_stalls_s += share * stalled_s
    stalls_s += attempt.closing_s
    last_is_kept = not attempt.marks or attempt.marks[-1].step <= attempt.kept_step
    if (attempt.cause == "closed" and last_is_kept) or (is_last and attempt.cause in (None, *_PLANNED)):
        cut_s, kept_stalls_s = attempt.end_s, stalls_s

    edges = sorted({attempt.start_s, cut_s, attempt.end_s, *(edge for pause in pauses for edge in pause)})
    spans = [
        Span("replica_recovery" if is_paused(b) else "training" if b <= cut_s else "replay", a, b)
        for a, b in pairwise(edges)
    ]
    return spans, {"training": kept_stalls_s, "replay": stalls_s - kept_stalls_s}


def _absent_share(attempt: _Attempt, spans: Sequence[Span]) -> float:
    """The share of the replicas that was missing, averaged over an epoch's useful training."""
    recoveries, absent_s, training_s = attempt.recoveries, 0.0, 0.0
    for span in (span for span in spans if span.kind == "training"):
        first, last = (bisect_right(recoveries, at_s, key=_time_of) for at_s in (span.start_s, span.end_s))
        opening = Recovery(span.start_s, recoveries[first - 1].share if first else 1.0)
        for before, after in pairwise([opening, *recoveries[first:last], Recovery(span.end_s, 1.0)]):
            absent_s += (1 - before.share) * (after.at_s - before.at_s)
        training_s += span.end_s - span.start_s
    return absent_s / training_s if training_s else 0.0


def _straggled_s(attempt: _Attempt, spans: Sequence[Span]) -> float:
    """What stragglers took from an epoch's useful training. Each is taken to have been evenly slow."""

    def within_s(kind: Kind, total: StragglerTotal) -> float:
        own = (span for span in spans if span.kind == kind)
        return sum(max(0.0, min(s.end_s, total.last_s) - max(s.start_s, total.since_s)) for s in own)

    lost_s = 0.0
    for total in (total for page in attempt.pages for total in page.stragglers):
        if kept_s := within_s("training", total):
            lost_s += total.lost_s * kept_s / (kept_s + within_s("replay", total))
    return lost_s


def _slow_replicas(attempts: Sequence[_Attempt]) -> list[SlowReplica]:
    totals = defaultdict(list)
    for total in (total for attempt in attempts for page in attempt.pages for total in page.stragglers):
        totals[total.replica, total.node].append(total)
    now, found = attempts[-1], []
    present = {total for page in now.pages for total in page.stragglers} if now.cause is None else set()
    for (replica, node), own in totals.items():
        last = max(own, key=lambda total: total.last_s)
        since_s, lost_s = min(total.since_s for total in own), sum(total.lost_s for total in own)
        still_slow = last in present and last.slow_until_s > now.end_s
        found.append(SlowReplica(replica, node, since_s, last.last_s, last.factor, lost_s, still_slow))
    return sorted(found, key=lambda slow: (-slow.lost_s, slow.replica, slow.node))


def _merge_overlapping(intervals: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    united: list[tuple[float, float]] = []
    for start_s, end_s in sorted(intervals):
        if united and start_s <= united[-1][1]:
            united[-1] = united[-1][0], max(united[-1][1], end_s)
        elif end_s > start_s:
            united.append((start_s, end_s))
    return united


def _between(attempt: _Attempt, follower: _Attempt) -> list[Span]:
    restoring_s = max(attempt.end_s, follower.start_s - follower.start.restore_s)
    return [
        Span("paused" if attempt.cause == "closed" else "restart", attempt.end_s, restoring_s),
        Span("restore", restoring_s, follower.start_s),
    ]


def _interruptions(attempt: _Attempt, follower: _Attempt | None, lost_s: float) -> list[Interruption]:
    def step_at(at_s: float) -> int | None:
        index = bisect_right(attempt.marks, at_s, key=_time_of)
        return attempt.marks[index - 1].step if index else None

    found, counted_s = [], attempt.start_s
    for fault, end_s in attempt.pauses:
        # Faults that share a pause share its cost.
        paused_s, counted_s = max(0.0, end_s - max(fault.at_s, counted_s)), max(counted_s, end_s)
        detail = f"replica {fault.replica}: {fault.detail}"
        step = step_at(end_s)  # The survivors save the last committed step before they go on.
        found.append(Interruption(fault.at_s, "fenced replica", detail, attempt.epoch, step, None, paused_s))
    if attempt.cause is None or attempt.cause in _PLANNED:
        return found
    at_s, cause, detail = attempt.end_s, attempt.cause, attempt.detail
    if found and detail.startswith("GroupStopped") and attempt.pauses[-1][1] == attempt.end_s:
        last = found.pop()
        at_s, cause, detail = last.at_s, last.cause, f"{last.detail}; the group stopped"
        lost_s += last.lost_s
    resumed = follower.base_step if follower else None
    return [*found, Interruption(at_s, cause, detail, attempt.epoch, step_at(attempt.end_s), resumed, lost_s)]
